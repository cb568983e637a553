//! Tests that need an outside tool. Such a test shows as ignored, with the reason, where its tool is missing, and
//! fails instead under `UOPC_REQUIRE_TOOLS=1`.
//!
//! A test binary that uses this has `harness = false`, and its `main` passes its trials to [`run`].

// Each test binary uses a part of this.
#![allow(dead_code)]

use std::path::{Path, PathBuf};
use std::process::ExitCode;

pub mod events;

pub use libtest_mimic::Trial;

/// What a test needs: the thing itself, or why it cannot be had.
pub type Need<T> = Result<T, String>;

/// The corpus is no tool that CI can install, so its absence never fails a test.
const NO_CORPUS: &str = "there is no corpus; set UOPC_CORPUS";

/// Nor is an extension of the processor.
const NO_AVX512: &str = "this processor lacks AVX-512";

/// Runs the trials as the standard harness would.
pub fn run(trials: impl IntoIterator<Item = Trial>) -> ExitCode {
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), trials.into_iter().collect()).exit_code()
}

/// A test that needs nothing. It fails by panicking.
pub fn test(name: impl Into<String>, body: impl FnOnce() + Send + 'static) -> Trial {
    Trial::test(name, || {
        body();
        Ok(())
    })
}

/// A test that is given what it needs.
pub fn test_with<T: Send + 'static>(
    name: impl Into<String>,
    need: Need<T>,
    body: impl FnOnce(T) + Send + 'static,
) -> Trial {
    match need {
        Ok(found) => test(name, || body(found)),
        Err(reason)
            if ![NO_CORPUS, NO_AVX512].contains(&&*reason)
                && std::env::var_os("UOPC_REQUIRE_TOOLS").is_some_and(|value| value == "1") =>
        {
            Trial::test(name, move || Err(format!("{reason}, and UOPC_REQUIRE_TOOLS is 1").into()))
        }
        Err(reason) => Trial::ignorable_test(name, || Ok(libtest_mimic::Completion::ignored_with(reason))),
    }
}

/// The first of these programs that is on the `PATH`.
pub fn program(names: &[&str]) -> Need<PathBuf> {
    let folders: Vec<PathBuf> = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default()).collect();
    let mut candidates = names.iter().flat_map(|name| folders.iter().map(move |folder| folder.join(name)));
    candidates.find(|path| path.is_file()).ok_or_else(|| format!("{} is not installed", names.join(" or ")))
}

/// The folder of captures: `UOPC_CORPUS`, or `shared/corpus` beside the checkout.
pub fn corpus() -> Need<PathBuf> {
    let beside = || Path::new(env!("CARGO_MANIFEST_DIR")).join("../shared/corpus");
    let folder = std::env::var_os("UOPC_CORPUS").map_or_else(beside, PathBuf::from);
    if folder.is_dir() { Ok(folder) } else { Err(NO_CORPUS.into()) }
}

/// A variant of device `x86` whose code this processor runs.
pub fn x86(variant: &str) -> Need<uopc::Device> {
    let open = |name: &str| uopc::Device::open(name).map_err(|error| error.to_string());
    let has_avx512 = open("x86")?.target().is_some_and(|target| target.vector_bytes() == 64);
    if variant == "avx2" || has_avx512 { open(&format!("x86:{variant}")) } else { Err(NO_AVX512.into()) }
}

/// The trials of these functions, each named by its module and its own name.
#[allow(unused_macros)]
macro_rules! tests {
    ($($function:ident),* $(,)?) => {
        vec![$({
            let module = module_path!().split_once("::").map_or("", |(_, module)| module);
            $crate::support::test(format!("{module}::{}", stringify!($function)), $function)
        }),*]
    };
}

#[allow(unused_imports)]
pub(crate) use tests;
