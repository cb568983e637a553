//! `uopc tune`, and the tuning file that the other subcommands read.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::Duration;

use super::runnable::{RunnableArgs, Source};
use super::{Context, Outcome, output};
use crate::error::{Error, ErrorKind, Result};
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

/// `UOPC_TUNING`, or a file in the cache's folder.
fn usual_file() -> Option<PathBuf> {
    std::env::var_os("UOPC_TUNING")
        .map(PathBuf::from)
        .or_else(|| Some(crate::exec::cache_dir()?.join("schedules.tuning")))
}

fn read(path: &Path) -> Result<Tuning> {
    Tuning::parse(&path.to_string_lossy(), &read_text(path)?)
}

fn read_if_there(path: &Path) -> Result<Tuning> {
    if path.exists() { read(path) } else { Ok(Tuning::default()) }
}

/// The schedules of these files; with none named, those of the usual one.
pub(super) fn load(files: &[PathBuf]) -> Result<Tuning> {
    let mut all =
        usual_file().filter(|_| files.is_empty()).map_or(Ok(Tuning::default()), |path| read_if_there(&path))?;
    files.iter().try_for_each(|path| read(path).map(|tuning| all.extend(tuning))).map(|()| all)
}

pub(super) fn run(args: Args, context: &mut Context) -> Outcome {
    let mut runnable = args.runnable.open(&context.registry)?;
    runnable.options.lower = runnable.options.lower.with_tuning(Tuning::default());
    let Source::Program(capture) = &runnable.source else {
        return Err(runnable.blame()(Error::new(ErrorKind::Invalid, "a saved executable cannot be tuned")).into());
    };
    let path = args.output.or_else(usual_file);
    let path = path.ok_or_else(|| Error::new(ErrorKind::Io, "there is no cache folder; name a file with -o"))?;
    // A file that cannot be added to should show before the search, not after it.
    read_if_there(&path)?;
    if let Some(folder) = path.parent() {
        std::fs::create_dir_all(folder).map_err(|error| io_error(error).context(folder.display()))?;
    }
    let inputs = runnable
        .inputs(args.runnable.data.inputs(&runnable.interface)?.with_random(0), |weights| Ok(weights.cached()))?;
    let bar = output::bar("tuning", args.budget.as_secs() as usize);
    let progress = move |spent: Duration| bar.set_position(spent.as_secs());
    let tuned = crate::tune(capture.program(), &runnable.device, &runnable.options, &inputs, args.budget, progress)
        .map_err(runnable.blame())?;

    let (mut all, count) = (read_if_there(&path)?, tuned.tuning.len());
    all.extend(tuned.tuning);
    write_atomically(&path, |file| write!(file, "{all}"))?;
    for found in tuned.improvements {
        let [before, after] = [found.before, found.after].map(|time| time.as_secs_f64() * 1e6);
        writeln!(context.out, "{:<32} {before:>12.1} us -> {after:>12.1} us", found.name)?;
    }
    writeln!(context.out, "{} schedules tried, {count} kept in {}", tuned.tried, path.display())?;
    Ok(ExitCode::SUCCESS)
}
