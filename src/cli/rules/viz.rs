//! `uopc viz`.

use std::path::PathBuf;
use std::process::ExitCode;

use crate::cli::args::{LowerArgs, ProgramArg};
use crate::cli::{Context, Outcome};
use crate::debug::{dot, page_and_failure};
use crate::error::{Error, ErrorKind};
use crate::frontend::files::write_atomically;
use crate::lower::{Stage, lower_to};

#[derive(clap::Args)]
pub(in crate::cli) struct Args {
    #[command(flatten)]
    program: ProgramArg,
    /// The page to write; a name that ends in .dot or .gv gets DOT
    #[arg(long, short, value_name = "FILE")]
    output: PathBuf,
    /// Write DOT, of the graph after this stage [default for a .dot file: input]
    #[arg(long, value_name = "NAME")]
    stage: Option<Stage>,
    /// The device to lower for, which need not be present
    #[arg(long, short, value_name = "D", default_value = "cpu")]
    device: String,
    /// Use the spellings in rule files, which are code
    #[arg(long)]
    trusted: bool,
    #[command(flatten)]
    lowering: LowerArgs,
}

pub(super) fn run(args: Args, context: &mut Context) -> Outcome {
    let (capture, options) =
        (args.program.load(&context.registry)?, args.lowering.options(&context.registry, &args.device, args.trusted)?);
    args.program.protect(&capture, &args.lowering, &args.output)?;
    let no_stages = || {
        Error::new(
            ErrorKind::Unsupported,
            format!("device {} runs kernels as they are, and so has no stages", args.device),
        )
    };
    let target = context.registry.target(&args.device)?.ok_or_else(no_stages)?;
    let is_dot = args.output.extension().is_some_and(|extension| extension == "dot" || extension == "gv");
    let text = match args.stage.or(is_dot.then_some(Stage::Input)) {
        Some(stage) => lower_to(capture.program(), &target, &options.lower, stage)
            .map(|lowered| (dot(lowered.graph(), lowered.root()), None)),
        None => page_and_failure(capture.program(), &target, &options.lower, |lowered, observer| {
            context.registry.encode_observed(lowered, &args.device, &options, observer).map(drop)
        }),
    };
    let (text, failure) = text.map_err(|error| error.in_file(&args.program.path))?;
    write_atomically(&args.output, |file| file.write_all(text.as_bytes()))?;
    failure.map_or(Ok(ExitCode::SUCCESS), |error| Err(error.in_file(&args.program.path).into()))
}
