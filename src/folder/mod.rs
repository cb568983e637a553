//! A backend that is a folder of text, read at run time. `docs/backends.md` builds one.

mod backend;
mod evaluator;
mod hardware;
mod manifest;
mod packets;
mod printer;
mod recipes;
mod registers;
mod renderer;
mod spelling;
mod target;

use std::path::Path;

pub(crate) use backend::Folder;
#[cfg(feature = "cli")]
pub(crate) use manifest::{FILE as MANIFEST, is_name};

use crate::error::Result;
use crate::exec::Registry;

impl Registry {
    /// Adds the backend that a folder describes, in place of any other of its name, and returns that name.
    ///
    /// Nothing in the folder is run: its devices execute the selected instructions on the evaluator, by their meanings.
    ///
    /// ```
    /// let mut registry = uopc::Registry::new();
    /// let name = registry.load("examples/npu")?;
    /// let report = uopc::conform::Suite::new().with_filter("product/u8").run(&registry.open(&name)?);
    /// assert!(report.conforms(), "{report}");
    /// # Ok::<(), uopc::Error>(())
    /// ```
    pub fn load(&mut self, folder: impl AsRef<Path>) -> Result<String> {
        Ok(Folder::read(folder.as_ref())?.register(self))
    }

    /// Like [`Registry::load`], but the device runs on the library that the folder names, if it names one. Its variant
    /// `NAME:interp` still runs on the evaluator.
    ///
    /// # Safety
    ///
    /// The library is loaded, and called as the folder's queue rules say. They must be all that an implementation of
    /// [`Backend`](crate::exec::Backend) promises.
    #[allow(unsafe_code)]
    pub unsafe fn load_trusted(&mut self, folder: impl AsRef<Path>) -> Result<String> {
        // SAFETY: the caller vouches for the folder.
        Ok(unsafe { Folder::read(folder.as_ref())?.trusted() }.register(self))
    }
}
