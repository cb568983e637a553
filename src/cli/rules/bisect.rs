//! `uopc bisect`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use crate::cli::args::{DeviceArgs, LowerArgs, ProgramArg, require_trust};
use crate::cli::{Context, Outcome, output};
use crate::debug::{bisect, bisect_stages};
use crate::frontend::files::write_atomically;

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    program: ProgramArg,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    lowering: LowerArgs,
    /// Write the shrunk program here, instead of printing it
    #[arg(long, short, value_name = "FILE.uop")]
    output: Option<PathBuf>,
    /// The most work for one run of the evaluator, in millions of lanes; larger kernels get shorter loops
    #[arg(long, value_name = "N", default_value = "2")]
    work: u64,
}

pub(super) fn run(args: Args, context: &mut Context) -> Outcome {
    let (capture, options) =
        (args.program.load(&context.registry)?, args.device.options(&context.registry, &args.lowering)?);
    require_trust(capture.program(), &options)?;
    args.output.iter().try_for_each(|output| args.program.protect(&capture, &args.lowering, output))?;
    let (name, work) = (args.device.name(), args.work.saturating_mul(1_000_000));
    let device = context.registry.open(name);
    let target = match &device {
        Ok(_) => None,
        Err(absent) => {
            let target = context.registry.target(name).ok().flatten().ok_or_else(|| absent.clone())?;
            output::note(format_args!("warning: {absent}; only its stages are compared, on the evaluator"));
            Some(target)
        }
    };
    let spinner = output::spinner("comparing");
    let found = match &target {
        Some(target) => bisect_stages(capture.program(), target, &options, work),
        None => bisect(capture.program(), &device?, &options, work),
    };
    drop(spinner);
    let found = found.map_err(|error| error.in_file(&args.program.path))?;
    write!(context.out, "{found}")?;
    let Some(culprit) = found.culprit() else { return Ok(ExitCode::SUCCESS) };
    match &args.output {
        Some(path) => {
            write_atomically(path, |file| write!(file, "{}", culprit.program()))?;
            writeln!(context.out, "{} still shows it", path.display())?;
        }
        None => write!(context.out, "this program still shows it:\n\n{}", culprit.program())?,
    }
    Ok(ExitCode::FAILURE)
}
