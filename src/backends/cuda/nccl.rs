//! NCCL, opened at run time: a communicator of it for some ranks, and messages as its calls.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, LazyLock, mpsc};
use std::time::Duration;

use super::api::{Handle, Status, checked};
use super::context::Context;
use crate::encode::{Message, MessageKind, Wire};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::exec::Communicator;
use crate::exec::kit::{Library, StatusCodes, function_table};

const IN_PROGRESS: Status = 7;

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
struct UniqueId([u8; 128]);

function_table! {
    struct Api {
        fn unique_id(&mut UniqueId) -> Status = "ncclGetUniqueId";
        fn start(&mut Handle, i32, UniqueId, i32) -> Status = "ncclCommInitRank";
        fn destroy(Handle) -> Status = "ncclCommDestroy";
        fn abort(Handle) -> Status = "ncclCommAbort";
        fn async_error(Handle, &mut Status) -> Status = "ncclCommGetAsyncError";
        fn count(Handle, &mut i32) -> Status = "ncclCommCount";
        fn rank(Handle, &mut i32) -> Status = "ncclCommUserRank";
        fn device(Handle, &mut i32) -> Status = "ncclCommCuDevice";
        fn error_text(Status) -> *const c_char = "ncclGetErrorString";
        fn last_error(Handle) -> *const c_char = "ncclGetLastError";
        fn start_group() -> Status = "ncclGroupStart";
        fn end_group() -> Status = "ncclGroupEnd";
        fn all_reduce(u64, u64, usize, i32, i32, Handle, Handle) -> Status = "ncclAllReduce";
        fn reduce_scatter(u64, u64, usize, i32, i32, Handle, Handle) -> Status = "ncclReduceScatter";
        fn all_gather(u64, u64, usize, i32, Handle, Handle) -> Status = "ncclAllGather";
        fn broadcast(u64, u64, usize, i32, i32, Handle, Handle) -> Status = "ncclBroadcast";
        fn send(u64, usize, i32, i32, Handle, Handle) -> Status = "ncclSend";
        fn receive(u64, usize, i32, i32, Handle, Handle) -> Status = "ncclRecv";
    }
}

impl Api {
    fn get() -> Result<&'static Api> {
        static API: LazyLock<Result<Api>> = LazyLock::new(|| {
            let name = std::env::var_os("UOPC_NCCL_LIBRARY").unwrap_or("libnccl.so.2".into());
            // SAFETY: the library of this name is NCCL, and each type is the one that nccl.h gives.
            unsafe { Api::bind(Library::open([name], "install NCCL 2.13 or later, or set UOPC_NCCL_LIBRARY to it")?) }
        });
        API.as_ref().map_err(Clone::clone)
    }
}

impl StatusCodes for Api {
    const OUT_OF_MEMORY: &[Status] = &[];

    fn explain(&self, status: Status) -> String {
        // SAFETY: both give static strings, and the second ignores its argument.
        let [name, detail] = unsafe {
            [(self.error_text)(status), (self.last_error)(0)].map(|text| CStr::from_ptr(text).to_string_lossy())
        };
        if detail.is_empty() { name.into() } else { format!("{name} ({detail})") }
    }
}

/// An `ncclComm_t`.
pub(super) struct Nccl {
    api: &'static Api,
    raw: Handle,
    pub context: Arc<Context>,
    pub ranks: usize,
    is_own: bool,
    is_aborted: AtomicBool,
}

impl Nccl {
    /// That of these ranks in this context. The first call makes it, on all of them together.
    pub fn of(among: &Communicator, context: &Arc<Context>, timeout: Duration) -> Result<Arc<Self>> {
        among.attached(context.raw, || {
            let mut id = UniqueId([0; 128]);
            let ask = |api: &'static Api| {
                // SAFETY: it only writes the id.
                let status = (among.rank() == 0).then(|| unsafe { (api.unique_id)(&mut id) });
                api.check("ncclGetUniqueId", status.unwrap_or(0)).map(|()| api)
            };
            // One that lacks NCCL says so, or the others would wait for it.
            let api = Api::get().and_then(ask);
            let all = among.all_gather(if api.is_ok() { &id.0 } else { &[] }, timeout)?;
            let api = api?;
            let (Ok(id), None) = (all[0][..].try_into(), all.iter().position(Vec::is_empty)) else {
                bail!(Device, "rank {} cannot start NCCL", all.iter().position(Vec::is_empty).unwrap_or(0))
            };
            let ((done, outcome), own, [rank, ranks]) =
                (mpsc::channel(), context.clone(), [among.rank(), among.ranks()]);
            // The call has no time-out of its own.
            let start = move || {
                let mut raw = 0;
                let status = own.attempt("ncclCommInitRank", |_| {
                    // SAFETY: it only writes the handle.

                    Ok(unsafe { (api.start)(&mut raw, ranks as i32, UniqueId(id), rank as i32) })
                });
                _ = done.send(status.and_then(|status| api.check("ncclCommInitRank", status)).map(|()| raw));
            };
            let failed = |error| Error::new(ErrorKind::Device, format!("cannot start a thread: {error}"));
            std::thread::Builder::new().name("uopc nccl".into()).spawn(start).map_err(failed)?;
            let Ok(raw) = outcome.recv_timeout(timeout) else {
                bail!(Timeout, "ncclCommInitRank timed out after {timeout:?}; another rank may have stopped")
            };
            Ok(Self { api, raw: raw?, context: context.clone(), ranks, is_own: true, is_aborted: false.into() })
        })
    }

    /// The caller's own, in the context that `context` gives for its device, and its rank.
    pub unsafe fn borrowed(raw: Handle, context: impl FnOnce(usize) -> Result<Arc<Context>>) -> Result<(Self, usize)> {
        let (api, mut numbers) = (Api::get()?, [0; 3]);
        for (ask, number) in [api.rank, api.count, api.device].into_iter().zip(&mut numbers) {
            // SAFETY: the caller vouches for the handle.
            api.check("the NCCL communicator", unsafe { ask(raw, number) })?;
        }
        let [rank, ranks, device] = numbers.map(|number| number as usize);
        Ok((Self { api, raw, context: context(device)?, ranks, is_own: false, is_aborted: false.into() }, rank))
    }

    /// Puts messages on a stream, as one group.
    ///
    /// # Safety
    ///
    /// The stream is live, and their addresses are the device's and stay valid for as long as it may run them.
    pub unsafe fn enqueue(&self, messages: &[Message], stream: Handle) -> Result<()> {
        let (api, mut cleared) = (self.api, Ok(()));
        // SAFETY: the caller vouches for all of it.
        let calls = self.context.attempt("NCCL", |cuda| unsafe {
            let mut unmet = messages
                .iter()
                .filter(|message| message.kind == MessageKind::Receive && message.peer_among(self.ranks).is_none());
            cleared = unmet.try_for_each(|message| checked((cuda.clear)(message.to, 0, message.bytes(), stream)));
            Ok(api.check("ncclGroupStart", (api.start_group)()).and_then(|()| {
                let called = messages.iter().try_for_each(|message| self.call(message, stream));
                called.and(api.check("ncclGroupEnd", (api.end_group)()))
            }))
        });
        cleared.map_err(self.context.api.failed("cuMemsetD8Async")).and(calls?)
    }

    unsafe fn call(&self, message: &Message, stream: Handle) -> Result<()> {
        const BYTES: i32 = 1;
        let (api, own, Message { to, from, .. }) = (self.api, self.raw, *message);
        let (bytes, count, fold) = (message.bytes(), message.count as usize, message.fold as i32);
        let kind = match message.wire {
            Wire::U8 | Wire::U16 => BYTES,
            Wire::I32 => 2,
            Wire::U32 => 3,
            Wire::I64 => 4,
            Wire::U64 => 5,
            Wire::F16 => 6,
            Wire::F32 => 7,
            Wire::F64 => 8,
            Wire::BF16 => 9,
        };
        // SAFETY: the caller vouches for the addresses and the stream.
        unsafe {
            let send = |from, bytes, peer: usize| {
                api.check("ncclSend", (api.send)(from, bytes, BYTES, peer as i32, own, stream))
            };
            let receive = |to, bytes, peer: usize| {
                api.check("ncclRecv", (api.receive)(to, bytes, BYTES, peer as i32, own, stream))
            };
            match (message.kind, message.peer_among(self.ranks)) {
                (MessageKind::AllReduce, _) => {
                    api.check("ncclAllReduce", (api.all_reduce)(from, to, count, kind, fold, own, stream))
                }
                (MessageKind::ReduceScatter, _) => {
                    api.check("ncclReduceScatter", (api.reduce_scatter)(from, to, count, kind, fold, own, stream))
                }
                (MessageKind::AllGather, _) => {
                    api.check("ncclAllGather", (api.all_gather)(from, to, bytes, BYTES, own, stream))
                }
                (MessageKind::AllToAll, _) => (0..self.ranks).try_for_each(|peer| {
                    let (part, at) = (bytes / self.ranks, (bytes / self.ranks * peer) as u64);
                    send(from + at, part, peer).and_then(|()| receive(to + at, part, peer))
                }),
                (MessageKind::Broadcast, Some(root)) => {
                    api.check("ncclBroadcast", (api.broadcast)(from, to, bytes, BYTES, root as i32, own, stream))
                }
                (MessageKind::Send, Some(peer)) => send(from, bytes, peer),
                (MessageKind::Receive, Some(peer)) => receive(to, bytes, peer),
                (_, None) => Ok(()),
            }
        }
    }

    /// Fails if NCCL has found that a rank or the network is gone.
    pub fn check(&self) -> Result<()> {
        let mut status = 0;
        if !self.is_aborted.load(Relaxed) {
            // SAFETY: the handle is live.
            self.api.check("ncclCommGetAsyncError", unsafe { (self.api.async_error)(self.raw, &mut status) })?;
        }
        self.api.check("NCCL", if status == IN_PROGRESS { 0 } else { status })
    }

    /// Makes its kernels stop waiting for the other ranks, unless it is the caller's. The call returns only once all
    /// graphs that hold it are gone, so it has a thread.
    pub fn abort(&self) {
        if self.is_own && !self.is_aborted.swap(true, Relaxed) {
            let (api, raw, context) = (self.api, self.raw, self.context.clone());
            // SAFETY: the handle is used no more.
            _ = std::thread::Builder::new().spawn(move || context.within(|_| Ok(unsafe { (api.abort)(raw) })));
        }
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        if self.is_own && !self.is_aborted.load(Relaxed) {
            // SAFETY: it is its own, and every graph that used it held it.
            unsafe { self.context.release(self.api.destroy, self.raw) };
        }
    }
}
