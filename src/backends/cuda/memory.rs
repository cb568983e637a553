//! Device memory, pinned host memory, and copies between them.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::api::{checked, output};
use super::context::{Context, Event, Stream};
use crate::error::Result;
use crate::exec::kit::{CopyEngine, DriverMemory, StagedCopier, Staging, Transfer};

const STAGING_BYTES: usize = 4 << 20;

pub(super) fn allocate(context: &Arc<Context>, bytes: usize) -> Result<DriverMemory> {
    let (action, owner) = (format!("allocating {bytes} bytes"), context.clone());
    // SAFETY: on success the driver has given that many bytes, which are freed once, when no replay uses them.
    unsafe {
        let address = context.attempt(&action, |api| output(|at| (api.allocate)(at, bytes.max(1))))?;
        Ok(DriverMemory::new(address, bytes, move || owner.release(owner.api.free, address)))
    }
}

pub(super) fn allocate_pinned(context: &Arc<Context>, bytes: usize) -> Result<DriverMemory> {
    const PORTABLE_AND_MAPPED: u32 = 3;
    let (action, owner) = (format!("pinning {bytes} bytes"), context.clone());
    // SAFETY: as in `allocate`, and the bytes have one address on the host and on the device.
    unsafe {
        let address = context
            .attempt(&action, |api| output(|at| (api.allocate_pinned)(at, bytes.max(1), PORTABLE_AND_MAPPED)))?;
        Ok(DriverMemory::new(address, bytes, move || owner.release(owner.api.free_pinned, address)).shared_with_host())
    }
}

/// Makes the copies that the host waits for, on this stream.
pub(super) fn copier(stream: Stream) -> Arc<StagedCopier> {
    let stream = Arc::new(stream);
    StagedCopier::new(move || {
        let context = &stream.context;
        let event = || Event::new(context, false).map_err(context.api.failed("cuEventCreate"));
        let engine = CopyStream { done: [event()?, event()?], stream: stream.clone() };
        let buffer = || allocate_pinned(context, STAGING_BYTES).map(Box::new);
        Staging::new(Box::new(engine), [buffer()?, buffer()?])
    })
}

struct CopyStream {
    done: [Event; 2],
    stream: Arc<Stream>,
}

// SAFETY: each copy is followed by its staging buffer's event.
unsafe impl CopyEngine for CopyStream {
    unsafe fn start(&mut self, Transfer { stage, to, from, bytes, .. }: Transfer) -> Result<()> {
        // SAFETY: the caller vouches for the spans, and the stream and the event are live.
        self.stream.context.attempt("cuMemcpyAsync", |api| unsafe {
            checked((api.copy)(to, from, bytes, self.stream.handle()))?;
            checked((api.record_event)(self.done[stage].raw, self.stream.handle()))
        })
    }

    fn wait(&mut self, stage: usize) -> Result<()> {
        self.done[stage].finish().map_err(self.stream.context.api.failed("cuMemcpyAsync"))
    }

    /// This also covers a copy whose event could not be recorded.
    fn wait_for_all(&mut self) -> Result<()> {
        // SAFETY: the stream is live.
        self.stream
            .context
            .attempt("cuMemcpyAsync", |api| checked(unsafe { (api.finish_stream)(self.stream.handle()) }))
    }
}
