//! A card under the HSA runtime: its memory and its signals.

use std::ffi::{CStr, c_void};
use std::ptr::null;
use std::sync::Arc;

use super::api::*;
use crate::backends::amd::memory::{Allocator, wait_for_copy};
use crate::backends::amd::pins::Pinning;
use crate::error::{Result, bail, ensure};
use crate::exec::Memory;
use crate::exec::kit::{CopyEngine, DriverMemory, StatusCodes, Transfer};

/// Calls one of the runtime's functions, and names it in the error. A last `_` is where it writes its result.
macro_rules! call {
    ($api:expr, $name:ident($($argument:expr),*)) => {
        $api.check(stringify!($name), $api.$name($($argument),*))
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
            let memory = DriverMemory::new(address, bytes, move || _ = api.hsa_amd_memory_pool_free(address));
            call!(
                self.api,
                hsa_amd_agents_allow_access(self.users.len() as u32, self.users.as_ptr(), null(), address)
            )?;
            Ok(Box::new(if is_shared { memory.shared_with_host() } else { memory }))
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

pub(super) struct AsyncCopies(Arc<Agent>, [Object; 2]);

impl AsyncCopies {
    pub fn new(agent: &Arc<Agent>) -> Result<Self> {
        Ok(Self(agent.clone(), [agent.new_signal(0)?, agent.new_signal(0)?]))
    }
}

// SAFETY: each copy fires its staging buffer's signal.
unsafe impl CopyEngine for AsyncCopies {
    unsafe fn start(&mut self, Transfer { stage, to, from, bytes, is_upload, .. }: Transfer) -> Result<()> {
        let (Agent { api, gpu, host, .. }, done) = (&*self.0, &self.1[stage]);
        let (to_agent, from_agent) = if is_upload { (*gpu, *host) } else { (*host, *gpu) };
        done.set(1);
        // SAFETY: the caller vouches for the spans.
        unsafe { call!(*api, hsa_amd_memory_async_copy(to, to_agent, from, from_agent, bytes, 0, null(), done.handle)) }
            .inspect_err(|_| done.set(0))
    }

    fn wait(&mut self, stage: usize) -> Result<()> {
        wait_for_copy(|| self.1[stage].has_fired().inspect_err(|_| self.1[stage].set(0)))
    }
}

impl Allocator for Agent {
    fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Box<dyn Memory>> {
        self.memory(false, bytes)
    }

    fn allocate_shared(self: &Arc<Self>, bytes: usize) -> Result<Box<dyn Memory>> {
        self.memory(true, bytes)
    }
}

impl Pinning for Agent {
    unsafe fn pin(self: &Arc<Self>, start: u64, bytes: usize) -> Result<Box<dyn Memory>> {
        let api = self.api.clone();
        // SAFETY: the caller vouches for the bytes, and they are unlocked once.
        unsafe {
            let address = call!(api, hsa_amd_memory_lock(start, bytes, &self.gpu, 1; _))?;
            Ok(Box::new(DriverMemory::new(address, bytes, move || _ = api.hsa_amd_memory_unlock(start))))
        }
    }
}
