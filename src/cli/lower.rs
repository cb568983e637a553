//! `uopc lower`.

use std::io::Write;
use std::process::ExitCode;

use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::args::{LowerArgs, ProgramArg};
use super::{Context, Outcome};
use crate::lower::{Stage, listing};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    program: ProgramArg,
    /// The device to lower for, which need not be present
    #[arg(long, short, value_name = "D", default_value = "cpu")]
    device: String,
    /// Stop after this stage
    #[arg(long, value_name = "NAME", default_value = "source", value_parser = stages())]
    stage: Stage,
    /// Use the spellings in rule files, which are code
    #[arg(long)]
    trusted: bool,
    #[command(flatten)]
    lowering: LowerArgs,
}

fn stages() -> impl TypedValueParser<Value = Stage> {
    PossibleValuesParser::new(Stage::ALL.iter().map(|stage| stage.name())).try_map(|name| name.parse::<Stage>())
}

pub(super) fn run(args: Args, context: &mut Context) -> Outcome {
    let (capture, options) = (args.program.load()?, args.lowering.options(args.trusted)?);
    let text = match context.registry.target(&args.device)? {
        Some(target) => listing(capture.program(), &target, &options, args.stage)
            .map_err(|error| error.in_file(&args.program.path))?,
        // Such a device runs kernels as they are.
        None => capture.program().to_string(),
    };
    writeln!(context.out, "{}", text.trim_end())?;
    Ok(ExitCode::SUCCESS)
}
