//! `uopc run`.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use super::runnable::{Runnable, RunnableArgs};
use super::sources::is_same_file;
use super::{Context, Outcome, output, queues};
use crate::error::{Result, ensure};
use crate::frontend::data::is_safetensors;
use crate::frontend::{save_safetensors, update_safetensors};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    runnable: RunnableArgs,
    /// Write the outputs and state here, rather than printing a summary. A file of --data keeps its other tensors
    #[arg(long, short, value_name = "OUT.safetensors")]
    output: Option<PathBuf>,
    /// Write a Chrome trace of the replay here, and print a table by kernel
    #[arg(long, value_name = "TRACE.json")]
    profile: Option<PathBuf>,
}

impl Args {
    /// Refuses an output that would destroy an input, and says whether `-o` updates a safetensors file of `--data`.
    fn protect(&self, runnable: &Runnable<'_>) -> Result<bool> {
        let data = || self.runnable.data.paths(&runnable.interface);
        let is_updated =
            |path: &Path| self.output.as_ref().is_some_and(|output| is_same_file(path, output)) && is_safetensors(path);
        let sources = self.runnable.sources(runnable).with_tensors(data().filter(|path| !is_updated(path)), "the data");
        self.output.iter().try_for_each(|output| sources.protect(output))?;
        if let Some(profile) = &self.profile {
            sources.protect(profile)?;
            let is_shared = self.output.as_ref().is_some_and(|output| is_same_file(output, profile));
            ensure!(!is_shared, Io, "-o and --profile both name {}", profile.display());
        }
        Ok(data().any(is_updated))
    }
}

pub(super) fn run(args: Args, context: &mut Context) -> Outcome {
    let mut runnable = args.runnable.open(&context.registry)?;
    runnable.options.profile = args.profile.is_some();
    let interface = &runnable.interface;
    let inputs = runnable.inputs(args.runnable.data.inputs(interface)?, output::fetch)?;
    let carries_state = args.protect(&runnable)?;
    if let Some((state, name, tensor)) = inputs.stray_state(interface) {
        let file = tensor.path().display();
        output::note(format_args!(
            "warning: state {state:?} starts as zeros; {file} has {name:?}, which names no buffer"
        ));
    }
    let compiled = runnable.compile()?;

    let spinner = output::spinner("running");
    let mut instance = compiled.instantiate().map_err(runnable.blame())?;
    inputs.bind(interface, &mut instance).and_then(|()| instance.run()).map_err(runnable.blame())?;
    let results = interface.read_results(&instance)?;
    spinner.finish_and_clear();

    if let Some(path) = &args.output {
        if carries_state { update_safetensors(path, &results) } else { save_safetensors(path, &results) }?;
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
