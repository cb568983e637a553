//! `uopc tune`, and the tuning file that the other subcommands read.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use super::runnable::{RunnableArgs, Source};
use super::{Context, Outcome, output};
use crate::error::{Error, ErrorKind, Result};
use crate::frontend::SavedExecutable;
use crate::frontend::files::{io_error, read_text, write_atomically};
use crate::lower::Tuning;

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    runnable: RunnableArgs,
    /// Start no new round after this many seconds
    #[arg(long, value_name = "SECONDS", default_value = "60", value_parser = seconds)]
    budget: Duration,
    /// Add the schedules to this file [default: the one that later commands read unasked]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
}

fn seconds(text: &str) -> Result<Duration, String> {
    text.parse()
        .ok()
        .and_then(|seconds| Duration::try_from_secs_f64(seconds).ok())
        .ok_or("it must be a number of seconds".into())
}

fn named_file() -> Option<PathBuf> {
    std::env::var_os("UOPC_TUNING").filter(|path| !path.is_empty()).map(PathBuf::from)
}

/// `UOPC_TUNING`, or a file in the cache's folder.
pub(super) fn usual_file() -> Option<PathBuf> {
    named_file().or_else(|| Some(crate::exec::cache_dir()?.join("schedules.tuning")))
}

/// An empty file has no schedules.
fn read(path: &Path) -> Result<Tuning> {
    let text = read_text(path)?;
    if text.trim().is_empty() { Ok(Tuning::default()) } else { Tuning::parse(&path.to_string_lossy(), &text) }
}

fn read_if_there(path: &Path) -> Result<Tuning> {
    if path.exists() { read(path) } else { Ok(Tuning::default()) }
}

/// The schedules of these files; with none named, those of the usual one.
pub(super) fn load(files: &[PathBuf]) -> Result<Tuning> {
    let mut all = match (files, named_file(), usual_file()) {
        ([], Some(named), _) => read(&named).map_err(|error| error.context("UOPC_TUNING"))?,
        ([], None, Some(usual)) => read_if_there(&usual)?,
        _ => Tuning::default(),
    };
    files.iter().try_for_each(|path| read(path).map(|tuning| all.extend(tuning))).map(|()| all)
}

pub(super) fn run(mut args: Args, context: &mut Context) -> Outcome {
    // The search starts from no schedules, and the usual file may be the one that it makes.
    if SavedExecutable::is_in(&args.runnable.path) {
        return Err(Error::new(ErrorKind::Invalid, "a saved executable cannot be tuned")
            .in_file(&args.runnable.path)
            .into());
    }
    args.runnable.lowering.no_tuning = true;
    let parts = args.runnable.open_with_random(&context.registry)?;
    let path = args.output.or_else(usual_file);
    let path = path.ok_or_else(|| Error::new(ErrorKind::Io, "there is no cache folder; name a file with -o"))?;
    if let Some(folder) = path.parent() {
        std::fs::create_dir_all(folder).map_err(|error| io_error(error).context(folder.display()))?;
    }
    // Only a tuning file is added to, so no input is lost. Any other file should show before the search.
    read_if_there(&path)?;
    let (budget, mut tried, mut kept) = (args.budget / parts.len() as u32, 0, 0);
    for (runnable, inputs) in &parts {
        let Source::Program(capture) = &runnable.source else { continue };
        let bar = output::bar("tuning", budget.as_secs() as usize);
        let progress = move |spent: Duration| bar.set_position(spent.as_secs());
        let tuned = crate::tune(capture.program(), &runnable.device, &runnable.options, inputs, budget, progress)
            .map_err(runnable.blame())?;

        (tried, kept) = (tried + tuned.tried, kept + tuned.tuning.len());
        let mut all = read_if_there(&path)?;
        all.extend(tuned.tuning);
        write_atomically(&path, |file| write!(file, "{all}"))?;
        for found in tuned.improvements {
            let [before, after] = [found.before, found.after].map(|time| time.as_secs_f64() * 1e6);
            writeln!(context.out, "{:<32} {before:>12.1} us -> {after:>12.1} us", found.name)?;
        }
    }
    writeln!(context.out, "{tried} schedules tried, {kept} kept in {}", path.display())?;
    Ok(ExitCode::SUCCESS)
}
