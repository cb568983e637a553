//! `uopc build`.

use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::args::{self, DeviceArgs, LowerArgs, ProgramArg};
use super::{Context, Outcome};
use crate::error::{Error, ErrorKind, Result};
use crate::exec::Image;
use crate::frontend::SavedExecutable;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    program: ProgramArg,
    /// The file to write
    #[arg(long, short, value_name = "FILE", required_unless_present = "binaries")]
    output: Option<PathBuf>,
    /// Write each kernel's binary, such as an object file, as NAME.bin in this folder
    #[arg(long, value_name = "DIR")]
    binaries: Option<PathBuf>,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    lowering: LowerArgs,
}

pub(super) fn run(args: Args, context: &mut Context) -> Outcome {
    let (capture, options) = (args.program.load()?, args.device.options(&args.lowering)?);
    let build = |options: &_| context.registry.build(capture.program(), args.device.name(), options);
    let image = args::with_progress(capture.program(), &options, build)
        .map_err(|error| error.context(args.program.path.display()))?;
    if let Some(folder) = &args.binaries {
        write_binaries(&image, folder)?;
    }
    let Some(output) = &args.output else { return Ok(ExitCode::SUCCESS) };
    capture
        .weights()
        .cloned()
        .into_iter()
        .fold(SavedExecutable::new(image), SavedExecutable::with_weights)
        .save(output)?;
    Ok(ExitCode::SUCCESS)
}

fn write_binaries(image: &Image, folder: &Path) -> Result<()> {
    let failed = |error| Error::new(ErrorKind::Io, format!("cannot write to {}: {error}", folder.display()));
    std::fs::create_dir_all(folder).map_err(failed)?;
    let write = |(name, binary)| std::fs::write(folder.join(format!("{name}.bin")), binary);
    image.binaries().try_for_each(write).map_err(failed)
}
