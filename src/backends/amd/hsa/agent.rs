//! A card under the HSA runtime: its memory, its signals and its code.

use std::ffi::{CStr, CString, c_void};
use std::ptr::{null, null_mut};
use std::sync::Arc;

use super::api::*;
use super::queue::HsaQueue;
use crate::backends::amd::code_object::CodeObject;
use crate::backends::amd::driver::Card;
use crate::backends::amd::pins::Pinning;
use crate::backends::amd::services::Loaded;
use crate::backends::amd::staging::{Copier, CopyEngine, Owned, Transfer};
use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::exec::{Memory, Queue, QueueRequest};

/// Calls one of the runtime's functions, and names it in the error. A last `_` is where it writes its result.
macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),*)) => {
        $crate::backends::amd::hsa::agent::checked(&*$api, stringify!($name), $api.$name($($argument),*))
    };
    ($api:expr, $name:ident($($argument:expr),*; _)) => {{
        let mut result = Default::default();
        call!($api, $name($($argument,)* &mut result)).map(|()| result)
    }};
    // An attribute, which has at most 64 bits.
    ($api:expr, $name:ident[$($argument:expr),*]) => {{
        let mut result = 0u64;
        call!($api, $name($($argument,)* (&raw mut result).cast())).map(|()| result)
    }};
}

pub(super) use call;

pub(super) fn explain(api: &dyn Hsa, status: Status) -> String {
    let mut text = null();
    // SAFETY: on success the runtime gives a static string.
    let text =
        unsafe { (api.hsa_status_string(status, &mut text) == 0).then(|| CStr::from_ptr(text).to_string_lossy()) };
    let text = text.map_or_else(|| format!("HSA status {status:#x}"), String::from);
    api.remark().into_iter().fold(text, |text, remark| format!("{text} ({remark})"))
}

pub(super) fn checked(api: &dyn Hsa, function: &str, status: Status) -> Result<()> {
    let kind = if status == HSA_STATUS_ERROR_OUT_OF_RESOURCES { ErrorKind::OutOfMemory } else { ErrorKind::Device };
    if status == 0 { Ok(()) } else { Err(Error::new(kind, format!("{function}: {}", explain(api, status)))) }
}

unsafe extern "C" fn collect(handle: Handle, list: *mut c_void) -> Status {
    // SAFETY: it is only ever given such a list.
    unsafe { &mut *list.cast::<Vec<Handle>>() }.push(handle);
    0
}

/// The processors and the GPUs. It starts the runtime, which then stays up.
pub(super) fn agents(api: &dyn Hsa) -> Result<[Vec<Handle>; 2]> {
    let (mut all, mut found) = (Vec::<Handle>::new(), [Vec::new(), Vec::new()]);
    // SAFETY: each pointer is to what the call writes.
    unsafe {
        if let Err(error) = call!(api, hsa_init()) {
            bail!(Device, "the HSA runtime finds no AMD GPU that it can use: {error}");
        }
        call!(api, hsa_iterate_agents(collect, (&raw mut all).cast()))?;
        for agent in all {
            match call!(api, hsa_agent_get_info[agent, HSA_AGENT_INFO_DEVICE])? {
                HSA_DEVICE_TYPE_CPU => found[0].push(agent),
                HSA_DEVICE_TYPE_GPU => found[1].push(agent),
                _ => {}
            }
        }
    }
    Ok(found)
}

/// The agent's first global pool with this flag.
fn pool(api: &dyn Hsa, agent: Handle, flag: u64) -> Result<Handle> {
    let mut pools = Vec::<Handle>::new();
    // SAFETY: each pointer is to what the call writes.
    unsafe {
        call!(api, hsa_amd_agent_iterate_memory_pools(agent, collect, (&raw mut pools).cast()))?;
        for pool in pools {
            if call!(api, hsa_amd_memory_pool_get_info[pool, HSA_AMD_MEMORY_POOL_INFO_SEGMENT])?
                == HSA_AMD_SEGMENT_GLOBAL
                && call!(api, hsa_amd_memory_pool_get_info[pool, HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS])? & flag != 0
            {
                return Ok(pool);
            }
        }
    }
    bail!(Device, "the HSA runtime lists no memory for kernels or their arguments")
}

pub(super) struct Agent {
    pub api: Arc<dyn Hsa>,
    pub gpu: Handle,
    pub host: Handle,
    pub architecture: String,
    pub ring_packets: u32,
    /// Whether all cards reach each other's memory.
    pub all_are_peers: bool,
    /// The cards that may use its memory.
    users: Vec<Handle>,
    own_pool: Handle,
    host_pool: Handle,
}

impl Agent {
    pub fn open(api: Arc<dyn Hsa>, card: usize, ring_packets: u32) -> Result<Self> {
        let [hosts, gpus] = agents(&*api)?;
        let Some((&host, &gpu)) = hosts.first().zip(gpus.get(card)) else {
            bail!(Device, "there is no card {card}; the HSA runtime has {}", gpus.len())
        };
        let (mut all_are_peers, mut name) = (true, [0u8; 64]);
        // SAFETY: each pointer is to what the call writes; a name has 64 bytes.
        unsafe {
            for &owner in &gpus {
                let pool = pool(&*api, owner, HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED)?;
                for &user in &gpus {
                    let attribute = HSA_AMD_AGENT_MEMORY_POOL_INFO_ACCESS;
                    let access = call!(api, hsa_amd_agent_memory_pool_get_info[user, pool, attribute]);
                    all_are_peers &= access? != HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED;
                }
            }
            call!(api, hsa_agent_get_info(gpu, HSA_AGENT_INFO_NAME, name.as_mut_ptr().cast()))?;
        }
        Ok(Self {
            architecture: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            own_pool: pool(&*api, gpu, HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED)?,
            host_pool: pool(&*api, host, HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_KERNARG_INIT)?,
            users: if all_are_peers { gpus } else { vec![gpu] },
            api,
            gpu,
            host,
            ring_packets,
            all_are_peers,
        })
    }

    /// What calls `destroy` with a handle, once that is no longer used.
    pub fn own(&self, handle: Handle, destroy: Destroy) -> Object {
        Object { api: self.api.clone(), handle, destroy }
    }

    pub fn new_signal(&self, value: i64) -> Result<Object> {
        // SAFETY: the list of consumers is empty.
        let signal = unsafe { call!(self.api, hsa_signal_create(value, 0, null(); _)) }?;
        Ok(self.own(signal, Hsa::hsa_signal_destroy))
    }

    fn memory(&self, is_shared: bool, bytes: usize) -> Result<Box<dyn Memory>> {
        let (api, pool) = (self.api.clone(), if is_shared { self.host_pool } else { self.own_pool });
        // SAFETY: the memory is new, and freed once.
        unsafe {
            let address = call!(api, hsa_amd_memory_pool_allocate(pool, bytes, 0; _))?;
            let memory =
                Owned { address, bytes, is_shared, release: move || _ = api.hsa_amd_memory_pool_free(address) };
            call!(
                self.api,
                hsa_amd_agents_allow_access(self.users.len() as u32, self.users.as_ptr(), null(), address)
            )?;
            memory.host().inspect(|start| start.write_bytes(0, bytes));
            Ok(Box::new(memory))
        }
    }
}

type Destroy = unsafe fn(&(dyn Hsa + 'static), Handle) -> Status;

/// Something of the runtime's, which is destroyed with this.
pub(super) struct Object {
    api: Arc<dyn Hsa>,
    pub handle: Handle,
    destroy: Destroy,
}

impl Object {
    /// Whether this signal has come down to 0. A copy that has failed leaves it below.
    pub fn has_fired(&self) -> Result<bool> {
        // SAFETY: the signal is live.
        let value = unsafe { self.api.hsa_signal_load_scacquire(self.handle) };
        ensure!(
            value >= 0,
            Device,
            "a copy has failed{}",
            self.api.remark().map(|more| format!(" ({more})")).unwrap_or_default()
        );
        Ok(value == 0)
    }

    pub fn set(&self, value: i64) {
        // SAFETY: the signal is live.
        unsafe { self.api.hsa_signal_store_screlease(self.handle, value) }
    }
}

impl Drop for Object {
    fn drop(&mut self) {
        // SAFETY: the function is the one for this kind of handle.
        unsafe { (self.destroy)(&*self.api, self.handle) };
    }
}

struct AsyncCopies(Arc<Agent>, [Object; 2]);

impl CopyEngine for AsyncCopies {
    unsafe fn start(&mut self, Transfer { stage, to, from, bytes, is_upload }: Transfer) -> Result<()> {
        let (Agent { api, gpu, host, .. }, done) = (&*self.0, &self.1[stage]);
        let (to_agent, from_agent) = if is_upload { (*gpu, *host) } else { (*host, *gpu) };
        done.set(1);
        // SAFETY: the caller vouches for the spans.
        unsafe { call!(*api, hsa_amd_memory_async_copy(to, to_agent, from, from_agent, bytes, 0, null(), done.handle)) }
            .inspect_err(|_| done.set(0))
    }

    fn is_idle(&mut self, stage: usize) -> Result<bool> {
        self.1[stage].has_fired().inspect_err(|_| self.1[stage].set(0))
    }
}

impl Card for Agent {
    fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Box<dyn Memory>> {
        self.memory(false, bytes)
    }

    fn allocate_shared(self: &Arc<Self>, bytes: usize) -> Result<Box<dyn Memory>> {
        self.memory(true, bytes)
    }

    fn copy_engine(self: &Arc<Self>) -> Result<Box<dyn CopyEngine>> {
        Ok(Box::new(AsyncCopies(self.clone(), [self.new_signal(0)?, self.new_signal(0)?])))
    }

    fn load(self: &Arc<Self>, code: CodeObject, _: &Arc<Copier>) -> Result<Loaded> {
        let (api, file) = (&*self.api, code.file.to_vec());
        let name = CString::new(format!("{}.kd", code.signature.name)).unwrap_or_default();
        // SAFETY: the file outlasts its reader, and the reader the executable.
        unsafe {
            let reader = call!(api, hsa_code_object_reader_create_from_memory(file.as_ptr(), file.len(); _))?;
            let reader = self.own(reader, Hsa::hsa_code_object_reader_destroy);
            let rounding = HSA_DEFAULT_FLOAT_ROUNDING_MODE_DEFAULT;
            let handle = call!(api, hsa_executable_create_alt(HSA_PROFILE_FULL, rounding, null(); _))?;
            let executable = self.own(handle, Hsa::hsa_executable_destroy);
            call!(api, hsa_executable_load_agent_code_object(handle, self.gpu, reader.handle, null(), null_mut()))?;
            call!(api, hsa_executable_freeze(handle, null()))?;
            let symbol = call!(api, hsa_executable_get_symbol_by_name(handle, name.as_ptr(), &self.gpu; _))?;
            let info = |attribute| call!(api, hsa_executable_symbol_get_info[symbol, attribute]);
            let (loaded, stated) =
                (info(HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_KERNARG_SEGMENT_SIZE)?, code.signature.argument_bytes);
            let agrees = loaded.next_multiple_of(16) == stated.next_multiple_of(16);
            ensure!(agrees, Compile, "the runtime finds {loaded} bytes of arguments, and the metadata {stated}");
            Ok(Loaded::new(code, info(HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT)?, (executable, reader, file)))
        }
    }

    fn open_queue(self: &Arc<Self>, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(HsaQueue::new(self, request)?))
    }
}

impl Pinning for Agent {
    unsafe fn pin(self: &Arc<Self>, start: u64, bytes: usize) -> Result<Box<dyn Memory>> {
        let api = self.api.clone();
        // SAFETY: the caller vouches for the bytes, and they are unlocked once.
        unsafe {
            let address = call!(api, hsa_amd_memory_lock(start, bytes, &self.gpu, 1; _))?;
            Ok(Box::new(Owned {
                address,
                bytes,
                is_shared: false,
                release: move || _ = api.hsa_amd_memory_unlock(start),
            }))
        }
    }
}
