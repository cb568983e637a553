//! `uopc conform`.

use std::io::Write;
use std::process::ExitCode;

use super::args::{DeviceArgs, LowerArgs};
use super::{Context, Outcome, output};
use crate::conform::Suite;
use crate::{Error, ErrorKind};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Run only the cases whose names hold this text, such as f32x4/, /shl or queue/
    #[arg(value_name = "FILTER")]
    filter: Option<String>,
    /// Print the program of each case that does not pass
    #[arg(long)]
    programs: bool,
    #[command(flatten)]
    device: DeviceArgs,
    #[command(flatten)]
    lowering: LowerArgs,
}

pub(super) fn run(args: Args, context: &mut Context) -> Outcome {
    let (device, filter) = (context.registry.open(args.device.name())?, args.filter.unwrap_or_default());
    let bar = output::bar("checking", 0);
    let suite = Suite::new().with_filter(&filter).with_options(args.device.options(&context.registry, &args.lowering)?);
    let progress = move |done: usize, total: usize| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    };
    let report = suite.with_progress(progress).run(&device);
    if report.outcomes().is_empty() {
        return Err(Error::new(ErrorKind::Invalid, format!("no case has {filter:?} in its name")).into());
    }
    for outcome in report.outcomes().iter().filter(|_| args.programs) {
        if let Some(program) = &outcome.program {
            writeln!(context.out, "# {}\n{program}", outcome.name)?;
        }
    }
    writeln!(context.out, "{report}")?;
    Ok(if report.conforms() { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
