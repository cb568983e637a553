//! Loads a kernel from a shared library.
#![allow(unsafe_code)]

use std::ffi::OsStr;
use std::path::Path;

use libloading::Library;

use super::library::loader_message;
use crate::error::{Error, ErrorKind, Result};
use crate::exec::scratch::Scratch;
use crate::exec::{Kernel, cache_dir};

/// The function of this name in a shared library for the host, as a kernel whose handle is its address.
///
/// It loads a private copy, so that nothing which happens to the cache reaches running code.
///
/// # Safety
///
/// The binary is code, and loading may run some of it.
pub unsafe fn load_shared_object(name: &str, binary: &[u8]) -> Result<Box<dyn Kernel>> {
    let keep = std::env::var_os("UOPC_KEEP_DIR").filter(|folder| !folder.is_empty());
    let first = keep.as_ref().map_or_else(std::env::temp_dir, Into::into);
    // SAFETY: the caller vouches for the binary.
    let load_in = |folder: &Path| unsafe { load_copy(folder, name, binary, keep.is_some()) };
    // The first may be mounted `noexec`.
    let loaded = load_in(&first).or_else(|error| cache_dir().and_then(|folder| load_in(&folder).ok()).ok_or(error));
    Ok(Box::new(loaded.map_err(|cause| Error::new(ErrorKind::Compile, format!("cannot load it: {cause}")))?))
}

struct Loaded {
    entry: unsafe extern "C" fn(),
    _library: Library,
}

impl Kernel for Loaded {
    fn handle(&self) -> u64 {
        self.entry as usize as u64
    }
}

unsafe fn load_copy(folder: &Path, name: &str, binary: &[u8], keep: bool) -> Result<Loaded, String> {
    let in_folder = |error: std::io::Error| format!("{}: {error}", folder.display());
    std::fs::create_dir_all(folder).map_err(in_folder)?;
    // The loader knows libraries by path, so no path may ever come twice.
    let mut builder = tempfile::Builder::new();
    builder.prefix("uopc-").suffix(".so").rand_bytes(16).disable_cleanup(keep);
    let create = || builder.tempfile_in(folder).map(tempfile::NamedTempFile::into_temp_path);
    let path = Scratch::new(create).map_err(in_folder)?;
    std::fs::write(&*path, binary).map_err(in_folder)?;
    // SAFETY: the caller vouches for the binary, and only the entry point's address is taken.
    unsafe {
        let library = Library::new(OsStr::new(&*path)).map_err(loader_message)?;
        Ok(Loaded { entry: *library.get(name).map_err(loader_message)?, _library: library })
    }
}
