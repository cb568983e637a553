//! Device memory, pinned host memory, and copies between them.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::{Arc, Mutex, PoisonError};

use super::api::{Status, checked, output};
use super::context::{Context, Event, Stream};
use crate::error::{Result, ensure};
use crate::exec::Memory;

/// A copy goes through two pinned blocks of this size, so that the host fills one while the device reads the other.
const STAGE_BYTES: usize = 4 << 20;

pub(super) struct Pinned {
    context: Arc<Context>,
    address: usize,
    bytes: usize,
}

impl Pinned {
    pub fn new(context: &Arc<Context>, bytes: usize) -> Result<Self> {
        const PORTABLE_AND_MAPPED: u32 = 3;
        // SAFETY: on success the driver has given that many bytes.
        let start = context.attempt(&format!("pinning {bytes} bytes"), |api| unsafe {
            let start = output(|start| (api.allocate_pinned)(start, bytes.max(1), PORTABLE_AND_MAPPED))?;
            start.write_bytes(0, bytes);
            Ok(start)
        })?;
        Ok(Self { context: context.clone(), address: start as usize, bytes })
    }
}

// SAFETY: it owns the bytes, which have one address on the host and on the device.
unsafe impl Memory for Pinned {
    fn handle(&self) -> u64 {
        self.address as u64
    }

    fn bytes(&self) -> usize {
        self.bytes
    }

    fn host(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.address as *mut u8)
    }

    fn starts_zeroed(&self) -> bool {
        true
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: it is this one's own block.
        _ = self.context.within(|api| checked(unsafe { (api.free_pinned)(self.address as *mut u8) }));
    }
}

/// Makes the copies that the host waits for.
pub(super) struct Copier {
    pub stream: Stream,
    stages: Mutex<Vec<(Pinned, Event)>>,
}

impl Copier {
    pub fn new(stream: Stream) -> Arc<Self> {
        Arc::new(Self { stream, stages: Mutex::default() })
    }

    fn with_stages(&self, copy: impl FnOnce(&[(Pinned, Event)]) -> Result<(), Status>) -> Result<()> {
        let (context, mut stages) = (&self.stream.context, self.stages.lock().unwrap_or_else(PoisonError::into_inner));
        while stages.len() < 2 {
            let event = Event::new(context, false).map_err(context.api.failed("cuEventCreate"))?;
            stages.push((Pinned::new(context, STAGE_BYTES)?, event));
        }
        // SAFETY: the stream is live.
        context
            .attempt("cuMemcpyAsync", |api| copy(&stages).and(checked(unsafe { (api.finish_stream)(self.stream.raw) })))
    }

    /// Both spans must be valid until `done` has completed.
    unsafe fn start(&self, to: u64, from: u64, bytes: usize, done: &Event) -> Result<(), Status> {
        // SAFETY: the caller vouches for the spans.
        checked(unsafe { (self.stream.context.api.copy)(to, from, bytes, self.stream.raw) })?;
        self.stream.record(done)
    }
}

pub(super) struct DeviceMemory {
    copier: Arc<Copier>,
    address: u64,
    bytes: usize,
    is_own: bool,
}

impl DeviceMemory {
    pub fn new(copier: &Arc<Copier>, bytes: usize) -> Result<Self> {
        let action = format!("allocating {bytes} bytes");
        // SAFETY: it only writes the address.
        let address =
            copier.stream.context.attempt(&action, |api| output(|at| unsafe { (api.allocate)(at, bytes.max(1)) }))?;
        Ok(Self { copier: copier.clone(), address, bytes, is_own: true })
    }

    /// The bytes must belong to the copier's context, and outlive the result.
    pub unsafe fn borrowed(copier: Arc<Copier>, address: u64, bytes: usize) -> Self {
        Self { copier, address, bytes, is_own: false }
    }

    fn span(&self, offset: usize, bytes: usize) -> Result<u64> {
        ensure!(offset.saturating_add(bytes) <= self.bytes, Binding, "a copy reaches past the end of an allocation");
        Ok(self.address + offset as u64)
    }
}

// SAFETY: it owns the bytes, or whoever lent them has vouched for them.
unsafe impl Memory for DeviceMemory {
    fn handle(&self) -> u64 {
        self.address
    }

    fn bytes(&self) -> usize {
        self.bytes
    }

    fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        let start = self.span(offset, data.len())?;
        self.copier.with_stages(|stages| {
            data.chunks(STAGE_BYTES).enumerate().try_for_each(|(position, chunk)| {
                let (stage, done) = &stages[position % 2];
                done.finish()?;
                // SAFETY: the stage is idle and holds a chunk, and the span was checked.
                unsafe {
                    (stage.address as *mut u8).copy_from_nonoverlapping(chunk.as_ptr(), chunk.len());
                    self.copier.start(start + (position * STAGE_BYTES) as u64, stage.handle(), chunk.len(), done)
                }
            })
        })
    }

    fn read(&self, offset: usize, data: &mut [u8]) -> Result<()> {
        let (start, total) = (self.span(offset, data.len())?, data.len());
        self.copier.with_stages(|stages| {
            let fetch = |position: usize| {
                let ((stage, done), at) = (&stages[position % 2], position * STAGE_BYTES);
                let Some(left) = total.checked_sub(at).filter(|&left| left > 0) else { return Ok(()) };
                // SAFETY: the stage is idle and holds a chunk, and the span was checked.
                unsafe { self.copier.start(stage.handle(), start + at as u64, left.min(STAGE_BYTES), done) }
            };
            fetch(0)?;
            data.chunks_mut(STAGE_BYTES).enumerate().try_for_each(|(position, chunk)| {
                let (stage, done) = &stages[position % 2];
                fetch(position + 1).and_then(|()| done.finish())?;
                // SAFETY: the device has filled the stage with this chunk.
                unsafe { chunk.as_mut_ptr().copy_from_nonoverlapping(stage.address as *const u8, chunk.len()) };
                Ok(())
            })
        })
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        let context = &self.copier.stream.context;
        if self.is_own {
            // SAFETY: it is this one's own allocation, and no replay uses it.
            unsafe { context.release(context.api.free, self.address) };
        }
    }
}
