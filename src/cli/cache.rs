//! `uopc cache`.

use std::io::Write;
use std::process::ExitCode;

use indicatif::HumanBytes;

use super::{Context, Outcome, tune};
use crate::exec::{KernelCache, cache_dir};
use crate::{Error, ErrorKind};

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(subcommand)]
    action: Option<Action>,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Remove the compiled kernels. Tuned schedules and downloaded weights stay
    Clear,
}

pub(super) fn run(args: Args, context: &mut Context) -> Outcome {
    let folder =
        cache_dir().ok_or_else(|| Error::new(ErrorKind::Io, "there is no cache folder; set UOPC_CACHE_DIR"))?;
    let cache = KernelCache::open(&folder)?;
    if let Some(Action::Clear) = args.action {
        cache.clear()?;
    }
    let usage = cache.usage()?;
    writeln!(context.out, "folder   {}", folder.display())?;
    writeln!(context.out, "kernels  {}, {} of {}", usage.kernels, HumanBytes(usage.bytes), HumanBytes(cache.bound()))?;
    if let Some(path) = tune::usual_file().filter(|path| path.exists()) {
        writeln!(context.out, "tuning   {}", path.display())?;
    }
    Ok(ExitCode::SUCCESS)
}
