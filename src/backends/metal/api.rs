//! The messages that the backend sends to Metal. All else is the same on the framework and on a stand-in.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::Arc;
use std::time::Duration;

use crate::error::{Error, ErrorKind, Result};

/// The address of an Objective-C object.
pub(crate) type Object = u64;

pub(crate) struct Pipeline {
    pub object: Object,
    pub most_items: u64,
    /// The slots of the buffers that the compiled function uses.
    pub slots: Vec<u64>,
}

/// One `MTLDevice`. Each `new_` function gives an object that the caller releases.
///
/// Every object that is passed must be live, and of the class that its name says. That is all that the unsafe
/// functions ask, beside what Metal's documentation does.
pub(crate) trait Api: Send + Sync {
    fn name(&self) -> String;
    /// 7 for the M1, 8 for the M2, and 9 from the M3 on.
    fn family(&self) -> u64;
    /// The clock of [`Api::times`].
    fn clock(&self) -> Duration;
    unsafe fn release(&self, object: Object);

    /// In shared storage, with its hazards tracked.
    fn new_buffer(&self, bytes: usize) -> Option<Object>;
    unsafe fn contents(&self, buffer: Object) -> NonNull<u8>;
    unsafe fn gpu_address(&self, buffer: Object) -> u64;

    /// Compiled without fast math, for indirect command buffers.
    fn new_pipeline(&self, source: &str, function: &str) -> Result<Pipeline>;

    /// For concurrent dispatches that inherit nothing.
    fn new_indirect_buffer(&self, commands: usize, slots: usize) -> Option<Object>;
    unsafe fn record_pipeline(&self, indirect: Object, command: usize, pipeline: Object);
    unsafe fn record_buffer(&self, indirect: Object, command: usize, buffer: Object, offset: usize, slot: usize);
    unsafe fn record_dispatch(&self, indirect: Object, command: usize, groups: [usize; 3], items: [usize; 3]);
    unsafe fn record_barrier(&self, indirect: Object, command: usize);

    /// `new_command_buffer` blocks while this many have not completed.
    fn new_queue(&self, command_buffers: usize) -> Option<Object>;
    unsafe fn new_command_buffer(&self, queue: Object) -> Option<Object>;
    unsafe fn commit(&self, command_buffer: Object);
    /// An error says why it has failed.
    unsafe fn has_completed(&self, command_buffer: Object) -> Result<bool>;
    /// When the GPU began and ended one that has completed.
    unsafe fn times(&self, command_buffer: Object) -> [Duration; 2];

    unsafe fn new_compute_encoder(&self, command_buffer: Object) -> Option<Object>;
    unsafe fn use_resources(&self, compute_encoder: Object, buffers: &[Object], writes: bool);
    unsafe fn set_pipeline(&self, compute_encoder: Object, pipeline: Object);
    unsafe fn dispatch(&self, compute_encoder: Object, groups: [usize; 3], items: [usize; 3]);
    unsafe fn execute(&self, compute_encoder: Object, indirect: Object, commands: Range<usize>);

    unsafe fn new_blit_encoder(&self, command_buffer: Object) -> Option<Object>;
    /// Each place is a buffer and an offset.
    unsafe fn copy(&self, blit_encoder: Object, to: (Object, usize), from: (Object, usize), bytes: usize);
    unsafe fn end_encoding(&self, encoder: Object);
}

/// An object that is released when this is dropped.
pub(super) struct Owned {
    pub object: Object,
    api: Arc<dyn Api>,
}

impl Owned {
    /// Takes what the function of this name has given.
    pub fn new(api: &Arc<dyn Api>, function: &str, object: Option<Object>) -> Result<Self> {
        let object = object.ok_or_else(|| Error::new(ErrorKind::Device, format!("Metal's {function} gave nothing")))?;
        Ok(Self { object, api: api.clone() })
    }
}

impl Drop for Owned {
    fn drop(&mut self) {
        // SAFETY: it is this one's own object.
        unsafe { self.api.release(self.object) }
    }
}
