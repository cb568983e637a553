//! `uopc explain`.

use std::io::Write;
use std::process::ExitCode;

use super::runnable::{RunnableArgs, Source};
use super::{Context, Outcome, output};
use crate::error::{Result, bail};
use crate::frontend::Capture;
use crate::{Explanation, Registry};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    runnable: RunnableArgs,
    /// Time each kernel, and the device's peaks. Data that is not given is random
    #[arg(long)]
    run: bool,
}

fn explained(args: &RunnableArgs, registry: &Registry) -> Result<Explanation> {
    let (capture, options) = (Capture::load_any(&args.path)?, args.device.options(registry, &args.lowering)?.lower);
    let name = args.device.name();
    let Some(target) = registry.target(name)? else { bail!(Unsupported, "device {name} lowers nothing") };
    Explanation::new(capture.program(), &target, &options).map_err(|error| error.in_file(&args.path))
}

fn measured(args: &RunnableArgs, registry: &Registry) -> Result<Explanation> {
    let runnable = args.open(registry)?;
    let Source::Program(capture) = &runnable.source else {
        bail!(Invalid, "a saved executable has no schedules to explain")
    };
    let given = args.data.inputs(&runnable.interface)?.with_random(0);
    let (inputs, _spinner) = (runnable.inputs(given, |weights| Ok(weights.cached()))?, output::spinner("timing"));
    Explanation::measured(capture.program(), &runnable.device, &runnable.options, &inputs).map_err(runnable.blame())
}

pub(super) fn run(args: Args, context: &mut Context) -> Outcome {
    let explanation = if args.run { measured } else { explained }(&args.runnable, &context.registry)?;
    write!(context.out, "{explanation}")?;
    Ok(ExitCode::SUCCESS)
}
