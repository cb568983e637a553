//! `uopc run`.

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use super::runnable::RunnableArgs;
use super::{Context, Outcome, output, queues};
use crate::frontend::save_safetensors;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    runnable: RunnableArgs,
    /// Write the outputs and state here, rather than printing a summary
    #[arg(long, short, value_name = "OUT.safetensors")]
    output: Option<PathBuf>,
    /// Write a Chrome trace of the replay here, and print a table by kernel
    #[arg(long, value_name = "TRACE.json")]
    profile: Option<PathBuf>,
}

pub(super) fn run(args: Args, context: &mut Context) -> Outcome {
    let mut runnable = args.runnable.open(&context.registry)?;
    runnable.options.profile = args.profile.is_some();
    let interface = &runnable.interface;
    let inputs = runnable.inputs(args.runnable.data.inputs(interface)?, output::fetch)?;
    let compiled = runnable.compile()?;

    let spinner = output::spinner("running");
    let mut instance = compiled.instantiate().map_err(runnable.blame())?;
    inputs.bind(interface, &mut instance).and_then(|()| instance.run()).map_err(runnable.blame())?;
    let results = interface.read_results(&instance)?;
    spinner.finish_and_clear();

    if let Some(path) = &args.output {
        save_safetensors(path, &results)?;
    } else {
        for name in interface.results().map(|port| &port.decl.name) {
            writeln!(context.out, "{}: {}", output::printable(name), results[name])?;
        }
    }
    if let Some(path) = &args.profile {
        queues::report_profile(&mut instance, path, context)?;
    }
    Ok(ExitCode::SUCCESS)
}
