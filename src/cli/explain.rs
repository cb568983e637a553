//! `uopc explain`.

use std::io::Write;
use std::process::ExitCode;

use super::args::load_parts;
use super::runnable::{Runnable, RunnableArgs, Source};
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

fn explained(args: &RunnableArgs, registry: &Registry) -> Result<Vec<Explanation>> {
    let (parts, name) = (load_parts(&args.path, &args.data, registry)?, args.device.name());
    let options = args.device.options(registry, &args.lowering)?.lower;
    let Some(target) = registry.target(name)? else { bail!(Unsupported, "device {name} lowers nothing") };
    let explain =
        |part: &Capture| Explanation::new(part.program(), &target, &options).map_err(|error| error.in_file(&args.path));
    parts.iter().map(explain).collect()
}

fn measured(args: &RunnableArgs, registry: &Registry) -> Result<Vec<Explanation>> {
    let (parts, _spinner) = (args.open_with_random(registry)?, output::spinner("timing"));
    let measure = |(runnable, inputs): &(Runnable<'_>, _)| {
        let Source::Program(capture) = &runnable.source else {
            bail!(Invalid, "a saved executable has no schedules to explain")
        };
        Explanation::measured(capture.program(), &runnable.device, &runnable.options, inputs).map_err(runnable.blame())
    };
    parts.iter().map(measure).collect()
}

pub(super) fn run(args: Args, context: &mut Context) -> Outcome {
    let explanations = if args.run { measured } else { explained }(&args.runnable, &context.registry)?;
    write!(context.out, "{}", explanations.iter().map(Explanation::to_string).collect::<Vec<_>>().join("\n"))?;
    Ok(ExitCode::SUCCESS)
}
