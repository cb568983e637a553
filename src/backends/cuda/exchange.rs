//! Exchanges with other ranks, as nodes of a CUDA graph.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::api::{Api, Handle, NOT_READY, SetNode, Status, checked, output};
use super::context::{Context, Stream};
use super::memory::{allocate, allocate_pinned};
use super::nccl::Nccl;
use crate::encode::Message;
use crate::error::{Result, ensure};
use crate::exec::kit::{DriverMemory, LastError};
use crate::exec::ranks::{Patience, Transport};
use crate::exec::{Communicator, Memory};

/// What one queue needs for its exchanges.
pub(super) struct Exchanges {
    pub nccl: Arc<Nccl>,
    /// Each exchange writes 1 + its number here when it has finished.
    finished: DriverMemory,
    pub last_error: LastError,
}

impl Exchanges {
    pub fn new(nccl: Arc<Nccl>) -> Result<Self> {
        let finished = allocate_pinned(&nccl.context, 4)?;
        // SAFETY: the host reaches those four bytes.
        unsafe { (finished.handle() as *mut u32).write_volatile(0) };
        Ok(Self { nccl, finished, last_error: LastError::default() })
    }

    pub fn finished(&self) -> u64 {
        // SAFETY: the host reaches those four bytes.
        unsafe { (self.finished.handle() as *const u32).read_volatile() }.into()
    }

    /// A graph of what NCCL does for these messages. All ranks record it together.
    ///
    /// # Safety
    ///
    /// Their addresses are the device's, and last as long as the graph.
    pub unsafe fn record(self: &Arc<Self>, number: u64, messages: &[Message]) -> Result<Recording> {
        const RELAXED: u32 = 2;
        let (context, stream) = (&self.nccl.context, Stream::apart(&self.nccl.context)?);
        // SAFETY: the stream is live, and the caller vouches for the messages.
        unsafe {
            context.attempt("cuStreamBeginCapture", |api| checked((api.begin_capture)(stream.handle(), RELAXED)))?;
            let enqueued = self.nccl.enqueue(messages, stream.handle());
            let raw =
                context.attempt("cuStreamEndCapture", |api| output(|raw| (api.end_capture)(stream.handle(), raw)));
            enqueued.and(raw.map(|raw| Recording { raw, number, exchanges: self.clone() }))
        }
    }
}

pub(super) struct Recording {
    raw: Handle,
    number: u64,
    exchanges: Arc<Exchanges>,
}

impl Recording {
    /// Adds it as a node, and behind that one which tells the host, and which nothing waits for.
    pub unsafe fn add_to(&self, api: &Api, graph: Handle) -> Result<Handle, Status> {
        let (mark, context) =
            (SetNode::word(self.exchanges.finished.handle(), self.number as u32 + 1), &self.exchanges.nccl.context);
        // SAFETY: the caller vouches for the graph, and the driver copies what it is given.
        unsafe {
            let node = output(|node| (api.add_child)(node, graph, std::ptr::null(), 0, self.raw))?;
            output(|own| (api.add_set)(own, graph, &node, 1, &mark, context.raw)).map(|_| node)
        }
    }
}

impl Drop for Recording {
    fn drop(&mut self) {
        let context = &self.exchanges.nccl.context;
        // SAFETY: it is this one's own graph.
        unsafe { context.release(context.api.destroy_graph, self.raw) };
    }
}

/// The ranks of the caller's `ncclComm_t`.
pub(super) unsafe fn borrow(raw: Handle, context: impl Fn(usize) -> Result<Arc<Context>>) -> Result<Communicator> {
    ensure!(raw != 0, Invalid, "the NCCL communicator is null");
    // SAFETY: the caller vouches for the handle.
    let ((own, rank), (attached, _)) = unsafe { (Nccl::borrowed(raw, &context)?, Nccl::borrowed(raw, &context)?) };
    let among = Communicator::new(rank, own.ranks, OverNccl(own))?;
    among.attached(attached.context.raw, || Ok(attached)).map(|_| among)
}

/// Ranks that have nothing but NCCL to reach each other.
struct OverNccl(Nccl);

impl Transport for OverNccl {
    fn all_gather(&mut self, own: &[u8], all: &mut [u8], patience: &Patience<'_>) -> Result<()> {
        let (context, count) = (&self.0.context, own.len());
        let (stream, memory, on_host) =
            (Stream::apart(context)?, allocate(context, count + all.len())?, allocate_pinned(context, all.len())?);
        let (from, to, staged) = (memory.handle(), memory.handle() + count as u64, on_host.handle());
        let message = Message::gathering(to, from, count as u64);
        // SAFETY: each address has that room, and the memory is leaked unless the stream is seen to have finished.
        unsafe {
            let copy = |to, from, bytes| {
                context.attempt("cuMemcpyAsync", |api| checked((api.copy)(to, from, bytes, stream.handle())))
            };
            let is_done = || match context.within(|api| checked((api.query_stream)(stream.handle()))) {
                Err(NOT_READY) => self.0.check().map(|()| false),
                outcome => outcome.map(|()| true).map_err(context.api.failed("ncclAllGather")),
            };
            (staged as *mut u8).copy_from(own.as_ptr(), count.min(all.len()));
            let started = copy(from, staged, count).and_then(|()| self.0.enqueue(&[message], stream.handle()));
            match started.and_then(|()| copy(staged, to, all.len())).and_then(|()| patience.until(is_done)) {
                Ok(()) => all.copy_from_slice(std::slice::from_raw_parts(staged as *const u8, all.len())),
                Err(error) => {
                    std::mem::forget((memory, on_host));
                    return Err(error);
                }
            }
        }
        Ok(())
    }
}
