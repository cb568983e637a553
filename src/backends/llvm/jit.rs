//! Links an object file into this process.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::ptr::null_mut;

use super::api::{Api, Handle, Text};
use crate::error::Result;
use crate::exec::Kernel;

/// Each kernel has a JIT of its own, so that names never clash and dropping it frees its pages.
pub(super) struct Linked {
    api: &'static Api,
    jit: Handle,
    entry: u64,
}

// SAFETY: once it is made, only `drop` touches the JIT, which belongs to no thread.
unsafe impl Send for Linked {}
// SAFETY: as for `Send`.
unsafe impl Sync for Linked {}

/// In some builds of LLVM 17, the default linker looks for LLVM's own functions among the process's global symbols. They
/// are not there, as the library is opened privately.
unsafe extern "C" fn plain_linker(api: Handle, session: Handle, _: Text) -> Handle {
    // SAFETY: `Linked::new` passes the static `Api`, and LLVM a live session.
    unsafe { ((&*api.cast::<Api>()).create_linker)(session) }
}

impl Linked {
    /// # Safety
    ///
    /// The object file is code for this processor.
    pub unsafe fn new(name: &str, object: &[u8]) -> Result<Self> {
        let (api, name) = (Api::get()?, CString::new(name).unwrap_or_default());
        let (mut jit, mut search) = (null_mut(), null_mut());
        // SAFETY: the calls follow LLVM's headers; the JIT takes over the builder, the search and the buffer.
        unsafe {
            let builder = (api.create_jit_builder)();
            (api.set_linker)(builder, plain_linker, std::ptr::from_ref(api).cast_mut().cast());
            api.check("start its JIT", (api.create_jit)(&mut jit, builder))?;
            let (mut linked, dylib) = (Self { api, jit, entry: 0 }, (api.main_dylib)(jit));
            // Searching libLLVM also searches what it links, which has `memcpy`, `pow` and the like.
            let prefix = (api.symbol_prefix)(jit);
            let outcome = (api.create_library_search)(&mut search, api.path.as_ptr(), prefix, null_mut(), null_mut());
            api.check("find the C library", outcome)?;
            (api.add_generator)(dylib, search);
            let buffer = (api.copy_to_buffer)(object.as_ptr(), object.len(), name.as_ptr());
            api.check("read the object file", (api.add_object)(jit, dylib, buffer))?;
            api.check("link it", (api.look_up)(jit, &mut linked.entry, name.as_ptr()))?;
            Ok(linked)
        }
    }
}

impl Kernel for Linked {
    fn handle(&self) -> u64 {
        self.entry
    }
}

impl Drop for Linked {
    fn drop(&mut self) {
        // SAFETY: a kernel is dropped only when nothing runs it.
        _ = unsafe { self.api.check("free it", (self.api.dispose_jit)(self.jit)) };
    }
}
