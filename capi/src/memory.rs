//! Binding the caller's memory, without a copy.

use std::ffi::{c_char, c_void};

use uopc::exec::Foreign;
use uopc::{Error, ErrorKind, Result};

use crate::boundary::{UopcStatus, start_of};
use crate::instance::{UopcInstance, with_name};

pub(crate) fn check_size(name: &str, wanted: u64, given: usize) -> Result<()> {
    let mismatch = || Error::new(ErrorKind::Binding, format!("{name:?} has {wanted} bytes, but {given} were given"));
    (wanted == given as u64).then_some(()).ok_or_else(mismatch)
}

impl UopcInstance {
    /// # Safety
    ///
    /// The memory lasts while it is bound or in use, and nothing else touches it during a replay.
    pub(crate) unsafe fn bind(&mut self, name: &str, memory: Foreign, owner: impl Send + Sync + 'static) -> Result<()> {
        let (port, device) = (self.program.interface.buffer(name)?, &self.program.device);
        check_size(name, port.decl.size() * port.dtype.bytes() as u64, memory.bytes)?;
        // SAFETY: the caller vouches for it.
        self.instance.bind(name, &unsafe { memory.to_buffer(device, port.dtype.into(), owner) }?)
    }
}

/// Uses host memory for a buffer from the next replay on, on a device such as "cpu". It must be aligned for its dtype,
/// hold only 0 and 1 if that is bool, and be left alone during a replay. It must last until the instance is freed, or
/// until other memory is bound and the earlier replays have finished. Bind a weight again after changing it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uopc_bind_host(
    instance: Option<&mut UopcInstance>,
    name: *const c_char,
    data: *mut c_void,
    bytes: usize,
) -> UopcStatus {
    // SAFETY: the caller passes a valid string, and keeps the terms above.
    unsafe {
        with_name(instance, name, |own, name| {
            own.bind(name, Foreign { handle: start_of(data, bytes)? as u64, bytes, is_on_host: true }, ())
        })
    }
}

/// Like `uopc_bind_host`, for a device with memory of its own. The handle is the driver's, such as a `cl_mem`, and
/// belongs to the device's context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn uopc_bind_device(
    instance: Option<&mut UopcInstance>,
    name: *const c_char,
    handle: u64,
    bytes: usize,
) -> UopcStatus {
    // SAFETY: the caller passes a valid string, and keeps the terms of `uopc_bind_host`.
    unsafe { with_name(instance, name, |own, name| own.bind(name, Foreign { handle, bytes, is_on_host: false }, ())) }
}
