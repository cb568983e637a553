//! A card under the HIP runtime: its memory, streams, events and modules.

use std::ffi::{CStr, CString};
use std::sync::Arc;

use super::api::*;
use super::queue::HipQueue;
use crate::backends::amd::code_object::CodeObject;
use crate::backends::amd::driver::Card;
use crate::backends::amd::services::Loaded;
use crate::backends::amd::staging::{Copier, CopyEngine, Owned, Transfer};
use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::exec::{Memory, Queue, QueueRequest};

/// Calls one of the runtime's functions on a context's card, and names it in the error. A first `_` is where it writes
/// its result.
macro_rules! call {
    ($context:expr, $name:ident(_ $(, $argument:expr)*)) => {{
        let mut result = Default::default();
        call!($context, $name(&mut result $(, $argument)*)).map(|()| result)
    }};
    ($context:expr, $name:ident($($argument:expr),*)) => {
        $context.enter().and_then(|api| $context.checked(stringify!($name), api.$name($($argument),*)))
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
        if let Err(error) = self.checked("hipGetDeviceCount", unsafe { self.api.hipGetDeviceCount(&mut count) }) {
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
                    self.checked(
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
        self.checked("hipSetDevice", unsafe { self.api.hipSetDevice(self.card) }).map(|()| &*self.api)
    }

    pub fn explain(&self, status: Status) -> String {
        // SAFETY: the runtime gives a static string for any status.
        let name = unsafe { CStr::from_ptr(self.api.hipGetErrorName(status)) }.to_string_lossy().into();
        self.api.remark().into_iter().fold(name, |name, remark| format!("{name} ({remark})"))
    }

    pub fn checked(&self, function: &str, status: Status) -> Result<()> {
        let kind = if status == hipErrorOutOfMemory { ErrorKind::OutOfMemory } else { ErrorKind::Device };
        if status == 0 { Ok(()) } else { Err(Error::new(kind, format!("{function}: {}", self.explain(status)))) }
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
            status => self.checked("hipEventQuery", status).map(|()| true),
        }
    }
}

fn memory(object: Object, bytes: usize, is_shared: bool) -> Box<dyn Memory> {
    let (address, mut object) = (object.handle, Some(object));
    Box::new(Owned { address, bytes, is_shared, release: move || drop(object.take()) })
}

struct CopyStream {
    stream: Object,
    done: [Object; 2],
}

impl CopyEngine for CopyStream {
    unsafe fn start(&mut self, Transfer { stage, to, from, bytes, is_upload }: Transfer) -> Result<()> {
        let (context, stream) = (&self.stream.context, self.stream.handle);
        let kind = if is_upload { hipMemcpyHostToDevice } else { hipMemcpyDeviceToHost };
        // SAFETY: the caller vouches for the spans.
        unsafe {
            call!(context, hipMemcpyAsync(to, from, bytes, kind, stream))?;
            call!(context, hipEventRecord(self.done[stage].handle, stream))
        }
    }

    fn is_idle(&mut self, stage: usize) -> Result<bool> {
        self.stream.context.has_passed(&self.done[stage])
    }
}

impl Card for Context {
    fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Box<dyn Memory>> {
        // SAFETY: it only writes the address.
        Ok(memory(self.own(unsafe { call!(self, hipMalloc(_, bytes)) }?, Hip::hipFree), bytes, false))
    }

    fn allocate_shared(self: &Arc<Self>, bytes: usize) -> Result<Box<dyn Memory>> {
        // SAFETY: on success the runtime has given that many bytes.
        unsafe {
            let address = call!(self, hipHostMalloc(_, bytes, hipHostMallocPortable))?;
            (address as *mut u8).write_bytes(0, bytes);
            Ok(memory(self.own(address, Hip::hipHostFree), bytes, true))
        }
    }

    fn copy_engine(self: &Arc<Self>) -> Result<Box<dyn CopyEngine>> {
        let done = [self.new_event(hipEventDisableTiming)?, self.new_event(hipEventDisableTiming)?];
        Ok(Box::new(CopyStream { stream: self.new_stream()?, done }))
    }

    fn load(self: &Arc<Self>, code: CodeObject, _: &Arc<Copier>) -> Result<Loaded> {
        let (file, name) = (code.file.to_vec(), CString::new(code.signature.name.as_str()).unwrap_or_default());
        // SAFETY: the file is a whole code object, and outlasts the module.
        unsafe {
            let module = self.own(call!(self, hipModuleLoadData(_, file.as_ptr()))?, Hip::hipModuleUnload);
            let function = call!(self, hipModuleGetFunction(_, module.handle, name.as_ptr()))?;
            Ok(Loaded::new(code, function, (module, file)))
        }
    }

    fn open_queue(self: &Arc<Self>, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(HipQueue::new(self, request)?))
    }
}
