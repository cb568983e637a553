//! `uopc build`.

use std::path::PathBuf;
use std::process::ExitCode;

use super::args::{self, DeviceArgs, LowerArgs, ProgramArg};
use super::{Context, Outcome};
use crate::frontend::SavedExecutable;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    program: ProgramArg,
    /// The file to write
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    lowering: LowerArgs,
}

pub(super) fn run(args: Args, context: &mut Context) -> Outcome {
    if args.program.sizes.vary {
        let cause = "a saved program cannot check what a range of sizes assumes, so `build` does not take --vary";
        return Err(crate::Error::new(crate::ErrorKind::Unsupported, cause).into());
    }
    let (capture, options) =
        (args.program.load(&context.registry)?, args.device.options(&context.registry, &args.lowering)?);
    args.program.protect(&capture, &args.lowering, &args.output)?;
    let build = |options: &_| context.registry.build(capture.program(), args.device.name(), options);
    let image =
        args::with_progress(capture.program(), &options, build).map_err(|error| error.in_file(&args.program.path))?;
    for (device, requirements) in image.requirements() {
        super::output::note(format_args!("built for {device}; it needs {requirements}"));
    }
    if args.program.path.is_model() {
        super::output::note("it holds no weights; `--data MODEL.onnx` gives them");
    }
    capture
        .weights()
        .cloned()
        .into_iter()
        .fold(SavedExecutable::new(image), SavedExecutable::with_weights)
        .save(&args.output)?;
    Ok(ExitCode::SUCCESS)
}
