//! `uopc lower`.

use std::io::Write;
use std::process::ExitCode;

use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::args::{LowerArgs, ProgramArg, rules_up_to};
use super::watch::WatchArgs;
use super::{Context, Outcome};
use crate::lower::{Stage, listing_observed};
use crate::rewrite::Observer;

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
    #[command(flatten)]
    watch: WatchArgs,
}

fn stages() -> impl TypedValueParser<Value = Stage> {
    PossibleValuesParser::new(Stage::ALL.iter().map(|stage| stage.name())).try_map(|name| name.parse::<Stage>())
}

pub(super) fn run(args: Args, context: &mut Context) -> Outcome {
    let (capture, options) = (args.program.load()?, args.lowering.options(args.trusted)?);
    let text = match context.registry.target(&args.device)? {
        Some(target) => {
            let list = |observer: Option<&mut dyn Observer>| {
                listing_observed(capture.program(), &target, &options, args.stage, observer)
                    .map_err(|error| error.in_file(&args.program.path))
            };
            match rules_up_to(&options, args.stage) {
                users if users.is_empty() && !args.watch.is_asked() => list(None)?,
                users => args.watch.watch(&users, &mut context.out, |observer| list(Some(observer)))?,
            }
        }
        // Such a device runs kernels as they are.
        None => capture.program().to_string(),
    };
    writeln!(context.out, "{}", text.trim_end())?;
    Ok(ExitCode::SUCCESS)
}
