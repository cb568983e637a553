//! A card under the HIP runtime: its memory, streams and events.

use std::sync::Arc;

use super::api::*;
use crate::backends::amd::memory::{Allocator, wait_for_copy};
use crate::error::{Result, bail, ensure};
use crate::exec::Memory;
use crate::exec::kit::{CopyEngine, DriverMemory, StatusCodes, Transfer};

/// Calls one of the runtime's functions on a context's card, and names it in the error. A first `_` is where it writes
/// its result.
macro_rules! call {
    ($context:expr, $name:ident(_ $(, $argument:expr)*)) => {{
        let mut result = Default::default();
        call!($context, $name(&mut result $(, $argument)*)).map(|()| result)
    }};
    ($context:expr, $name:ident($($argument:expr),*)) => {
        $context.enter().and_then(|api| api.check(stringify!($name), api.$name($($argument),*)))
    };
}

pub(super) use call;

#[derive(Clone)]
pub(super) struct Context {
    pub api: Arc<dyn Hip>,
    pub card: i32,
}

/// Something of the runtime's, which is destroyed with this.
pub(super) struct Object {
    context: Context,
    pub handle: Handle,
    destroy: Destroy,
}

type Destroy = unsafe fn(&(dyn Hip + 'static), Handle) -> Status;

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: the function is the one for this kind of handle.
        _ = self.context.enter().map(|api| unsafe { (self.destroy)(api, self.handle) });
    }
}

impl Context {
    pub fn count(&self) -> Result<i32> {
        let mut count = 0;
        // SAFETY: it only writes the count.
        if let Err(error) = self.api.check("hipGetDeviceCount", unsafe { self.api.hipGetDeviceCount(&mut count) }) {
            bail!(Device, "the HIP runtime finds no AMD GPU that it can use: {error}");
        }
        Ok(count)
    }

    /// Lets the card reach the memory of others where it can, and gives its architecture.
    pub fn prepare(&self) -> Result<String> {
        let (card, count, mut properties) = (self.card, self.count()?, [0u64; PROPERTIES_BYTES / 8]);
        ensure!(card < count, Device, "there is no card {card}; the HIP runtime has {count}");
        // SAFETY: each pointer is to what the call writes.
        unsafe {
            let can_wait = call!(self, hipDeviceGetAttribute(_, hipDeviceAttributeCanUseStreamWaitValue, card))?;
            ensure!(can_wait != 0, Unsupported, "the card's streams cannot wait for a value; use device hsa");
            for peer in (0..count).filter(|&peer| peer != card) {
                if call!(self, hipDeviceCanAccessPeer(_, card, peer))? != 0 {
                    let status = self.enter()?.hipDeviceEnablePeerAccess(peer, 0);
                    self.api.check(
                        "hipDeviceEnablePeerAccess",
                        if status == hipErrorPeerAccessAlreadyEnabled { 0 } else { status },
                    )?;
                }
            }
            call!(self, hipGetDeviceProperties(properties.as_mut_ptr().cast(), card))?;
        }
        let name = properties.iter().flat_map(|word| word.to_ne_bytes()).skip(ARCHITECTURE_NAME);
        Ok(name.take_while(u8::is_ascii_alphanumeric).map(char::from).collect())
    }

    /// Makes the card this thread's current one.
    pub fn enter(&self) -> Result<&(dyn Hip + 'static)> {
        // SAFETY: it takes no pointers.
        self.api.check("hipSetDevice", unsafe { self.api.hipSetDevice(self.card) }).map(|()| &*self.api)
    }

    pub fn own(&self, handle: Handle, destroy: Destroy) -> Object {
        Object { context: self.clone(), handle, destroy }
    }

    /// It keeps in order with the default stream, for which DLPack's producers make their tensors ready.
    pub fn new_stream(&self) -> Result<Object> {
        // SAFETY: it only writes the handle.
        Ok(self.own(unsafe { call!(self, hipStreamCreateWithFlags(_, hipStreamDefault)) }?, Hip::hipStreamDestroy))
    }

    pub fn new_event(&self, flags: u32) -> Result<Object> {
        // SAFETY: it only writes the handle.
        Ok(self.own(unsafe { call!(self, hipEventCreateWithFlags(_, flags)) }?, Hip::hipEventDestroy))
    }

    /// Whether an event has happened.
    pub fn has_passed(&self, event: &Object) -> Result<bool> {
        // SAFETY: the event is live.
        match unsafe { self.enter()?.hipEventQuery(event.handle) } {
            status if status == hipErrorNotReady => Ok(false),
            status => self.api.check("hipEventQuery", status).map(|()| true),
        }
    }
}

pub(super) struct CopyStream {
    stream: Object,
    done: [Object; 2],
}

impl CopyStream {
    pub fn new(context: &Context) -> Result<Self> {
        let done = [context.new_event(hipEventDisableTiming)?, context.new_event(hipEventDisableTiming)?];
        Ok(Self { stream: context.new_stream()?, done })
    }
}

// SAFETY: each copy is followed by its staging buffer's event.
unsafe impl CopyEngine for CopyStream {
    unsafe fn start(&mut self, Transfer { stage, to, from, bytes, is_upload, .. }: Transfer) -> Result<()> {
        let (context, stream) = (&self.stream.context, self.stream.handle);
        let kind = if is_upload { hipMemcpyHostToDevice } else { hipMemcpyDeviceToHost };
        // SAFETY: the caller vouches for the spans.
        unsafe {
            call!(context, hipMemcpyAsync(to, from, bytes, kind, stream))?;
            call!(context, hipEventRecord(self.done[stage].handle, stream))
        }
    }

    fn wait(&mut self, stage: usize) -> Result<()> {
        wait_for_copy(|| self.stream.context.has_passed(&self.done[stage]))
    }
}

impl Allocator for Context {
    fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Box<dyn Memory>> {
        // SAFETY: on success the runtime has given that many bytes.
        unsafe {
            let object = self.own(call!(self, hipMalloc(_, bytes))?, Hip::hipFree);
            Ok(Box::new(DriverMemory::new(object.handle, bytes, || drop(object))))
        }
    }

    fn allocate_shared(self: &Arc<Self>, bytes: usize) -> Result<Box<dyn Memory>> {
        // SAFETY: on success the runtime has given that many bytes, on the host.
        unsafe {
            let object = self.own(call!(self, hipHostMalloc(_, bytes, hipHostMallocPortable))?, Hip::hipHostFree);
            Ok(Box::new(DriverMemory::new(object.handle, bytes, || drop(object)).shared_with_host()))
        }
    }
}
