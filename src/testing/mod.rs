//! Snapshot tests of rewrites, stages, source and command buffers, on insta. `docs/snapshots.md` is the guide.

pub(crate) mod file_tests;
mod snapshot;

#[doc(hidden)]
pub use file_tests::run_file_tests;
#[doc(hidden)]
pub use insta;
pub use snapshot::Setup;

#[cfg(doctest)]
#[doc = include_str!("../../docs/snapshots.md")]
struct Guide;
