//! `uopc lower`.

use std::io::Write;
use std::process::ExitCode;

use clap::builder::{PossibleValuesParser, TypedValueParser};

use super::args::{LowerArgs, ProgramArg, rules_up_to};
use super::watch::WatchArgs;
use super::{Context, Outcome};
use crate::error::{Error, ErrorKind};
use crate::lower::{Stage, listing_observed};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    program: ProgramArg,
    /// The device or the backend folder to lower for, which need not be present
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
    let (parts, options) = (
        args.program.load_parts(&context.registry)?,
        args.lowering.options(&context.registry, &args.device, args.trusted)?,
    );
    if options.queue_rules.rules().len() > 0 {
        return Err(
            Error::new(ErrorKind::Invalid, "lowering ends before the queue rules; `uopc encode` applies them").into()
        );
    }
    let options = options.lower;
    for capture in parts {
        let text = match context.registry.target(&args.device)? {
            Some(target) => {
                args.watch.watch_if_needed(&rules_up_to(&options, args.stage), &mut context.out, |observer| {
                    listing_observed(capture.program(), &target, &options, args.stage, observer)
                        .map_err(|error| error.in_file(&args.program.path))
                })?
            }
            None if args.watch.is_asked() => {
                let cause = format!("device {} runs kernels as they are, so there are no rules to watch", args.device);
                return Err(Error::new(ErrorKind::Unsupported, cause).into());
            }
            None => capture.program().to_string(),
        };
        writeln!(context.out, "{}", text.trim_end())?;
    }
    Ok(ExitCode::SUCCESS)
}
