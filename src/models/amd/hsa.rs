//! A stand-in for `libhsa-runtime64`. Agent 1 is the host and the cards follow; an agent's pool has its number.
#![allow(unsafe_op_in_unsafe_fn)]

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use super::aql::{AsyncCopy, CopyEngine, PacketProcessor, Queue, Signal, Signals};
use super::code::Binary;
use super::{CARDS, Fault, ticks};
use crate::backends::amd::hsa::api::{ErrorHandler, Hsa, Visitor};
use crate::backends::amd::is_read_only;
use crate::error::Result;
use crate::exec::{Memory, lock};
use crate::models::machine::{Machine, Running};
use crate::models::space::Block;

const HOST: u64 = 1;
const ERROR: i32 = 0x1000;
const INVALID_ARGUMENT: i32 = 0x1001;

struct Allocation {
    bytes: u64,
    /// A bit for each agent that may use it.
    users: u64,
    _block: Option<Block>,
}

enum Object {
    Reader(Vec<u8>),
    Executable(Option<(Binary, Block)>, bool),
    /// Its descriptor's address, and the size of its arguments.
    Symbol(u64, u64),
    Queue {
        _running: Running,
        queue: Arc<Queue>,
    },
}

#[derive(Default)]
struct State {
    is_initialised: bool,
    profiles_copies: bool,
    handles: u64,
    objects: HashMap<u64, Object>,
    allocations: BTreeMap<u64, Allocation>,
    /// By the host's address: how often it is locked, and where the cards have it.
    locks: HashMap<u64, (usize, Vec<u64>)>,
}

impl State {
    fn new_handle(&mut self) -> u64 {
        self.handles += 64;
        0x7000_0000_0000 + self.handles
    }

    fn add(&mut self, object: Object) -> u64 {
        let handle = self.new_handle();
        self.objects.insert(handle, object);
        handle
    }

    fn reaches(&self, agent: u64, address: u64, bytes: u64) -> bool {
        let found = self.allocations.range(..=address).next_back();
        found.is_some_and(|(start, held)| address + bytes <= start + held.bytes && held.users >> agent & 1 == 1)
    }
}

pub(super) struct Runtime {
    _copy_engine: Running,
    state: Mutex<State>,
    signals: Arc<Signals>,
    copies: Arc<Mutex<VecDeque<AsyncCopy>>>,
    machine: Arc<Machine>,
    fault: Fault,
}

fn is_card(agent: u64) -> bool {
    (HOST + 1..=HOST + CARDS as u64).contains(&agent)
}

fn require(holds: bool) -> Option<()> {
    holds.then_some(())
}

unsafe fn put<T>(to: *mut c_void, value: T) -> Option<()> {
    to.cast::<T>().write_unaligned(value);
    Some(())
}

unsafe fn agent_set(agents: *const u64, count: usize) -> Option<u64> {
    std::slice::from_raw_parts(agents, count).iter().try_fold(0, |set, &agent| is_card(agent).then(|| set | 1 << agent))
}

impl Runtime {
    pub fn new(machine: &Arc<Machine>) -> Result<Self> {
        let (signals, copies, fault): (Arc<Signals>, Arc<Mutex<_>>, Fault) = Default::default();
        let _copy_engine = fault.start(machine, CopyEngine(copies.clone(), signals.clone()))?;
        Ok(Self { _copy_engine, state: Mutex::default(), signals, copies, machine: machine.clone(), fault })
    }

    /// A body that gives nothing has refused its arguments.
    fn call(&self, function: &str, body: impl FnOnce(&mut State) -> Option<()>) -> i32 {
        let state = &mut *lock(&self.state);
        state.is_initialised |= function == "hsa_init";
        if self.machine.panel.call_fails(function) || !state.is_initialised {
            return ERROR;
        }
        body(state).map_or(INVALID_ARGUMENT, |()| 0)
    }

    fn destroy(&self, function: &str, handle: u64) -> i32 {
        self.call(function, |state| state.objects.remove(&handle).map(drop))
    }

    fn new_signal(&self, state: &mut State, value: i64) -> u64 {
        let handle = state.new_handle();
        lock(&self.signals.0).insert(handle, Arc::new(Signal { value: value.into(), ..Signal::default() }));
        handle
    }

    fn times(&self, function: &str, signal: u64, is_copy: bool, time: &mut [u64; 2]) -> i32 {
        self.call(function, |_| {
            lock(&self.signals.get(signal).ok()?.times[usize::from(is_copy)]).map(|times| *time = times)
        })
    }
}

impl Hsa for Runtime {
    fn remark(&self) -> Option<String> {
        self.fault.message()
    }

    unsafe fn hsa_init(&self) -> i32 {
        self.call("hsa_init", |_| Some(()))
    }

    unsafe fn hsa_status_string(&self, status: i32, text: &mut *const c_char) -> i32 {
        let known = [(ERROR, c"HSA_STATUS_ERROR"), (INVALID_ARGUMENT, c"HSA_STATUS_ERROR_INVALID_ARGUMENT")];
        known
            .iter()
            .find(|known| known.0 == status)
            .map(|known| *text = known.1.as_ptr())
            .map_or(INVALID_ARGUMENT, |()| 0)
    }

    unsafe fn hsa_system_get_info(&self, attribute: u32, value: *mut c_void) -> i32 {
        self.call("hsa_system_get_info", |_| {
            put(value, *[ticks(), 100_000_000].get(attribute.checked_sub(2)? as usize)?)
        })
    }

    unsafe fn hsa_iterate_agents(&self, visit: Visitor, data: *mut c_void) -> i32 {
        self.call("hsa_iterate_agents", |_| require((HOST..=HOST + CARDS as u64).all(|agent| visit(agent, data) == 0)))
    }

    unsafe fn hsa_agent_get_info(&self, agent: u64, attribute: u32, value: *mut c_void) -> i32 {
        self.call("hsa_agent_get_info", |_| match attribute {
            0 if is_card(agent) => put(value, [0u8; 64]).and(put(value, *b"gfx1100")),
            17 => put(value, u32::from(is_card(agent))),
            _ => None,
        })
    }

    /// Each agent lists its group memory, pool 0, first.
    unsafe fn hsa_amd_agent_iterate_memory_pools(&self, agent: u64, visit: Visitor, data: *mut c_void) -> i32 {
        self.call("hsa_amd_agent_iterate_memory_pools", |_| require(visit(0, data) == 0 && visit(agent, data) == 0))
    }

    unsafe fn hsa_amd_memory_pool_get_info(&self, pool: u64, attribute: u32, value: *mut c_void) -> i32 {
        self.call("hsa_amd_memory_pool_get_info", |_| match attribute {
            0 => put(value, if pool == 0 { 3u32 } else { 0 }),
            1 if pool != 0 => put(value, if pool == HOST { 3u32 } else { 4 }),
            _ => None,
        })
    }

    unsafe fn hsa_amd_agent_memory_pool_get_info(
        &self,
        agent: u64,
        pool: u64,
        attribute: u32,
        value: *mut c_void,
    ) -> i32 {
        let other = if self.machine.panel.setting("peers") == Some(0) { 0u32 } else { 2 };
        self.call("hsa_amd_agent_memory_pool_get_info", |_| {
            require(attribute == 0).and(put(value, if agent == pool { 1 } else { other }))
        })
    }

    unsafe fn hsa_amd_memory_pool_allocate(&self, pool: u64, size: usize, flags: u32, ptr: &mut u64) -> i32 {
        self.call("hsa_amd_memory_pool_allocate", |state| {
            require(size > 0 && flags == 0 && (pool == HOST || is_card(pool)))?;
            let block = self.machine.space.allocate(size).ok()?;
            *ptr = block.handle();
            if pool == HOST {
                *ptr = block.host()?.as_ptr() as u64;
                self.machine.space.map(*ptr, *ptr as _, size as u64, true).ok()?;
            }
            state.allocations.insert(*ptr, Allocation { bytes: size as u64, users: 1 << pool, _block: Some(block) });
            Some(())
        })
    }

    unsafe fn hsa_amd_memory_pool_free(&self, ptr: u64) -> i32 {
        self.call("hsa_amd_memory_pool_free", |state| {
            state.allocations.remove(&ptr).and_then(|_freed| self.machine.space.unmap(ptr).ok())
        })
    }

    unsafe fn hsa_amd_agents_allow_access(&self, count: u32, agents: *const u64, flags: *const u32, ptr: u64) -> i32 {
        self.call("hsa_amd_agents_allow_access", |state| {
            state.allocations.get_mut(&ptr)?.users |= agent_set(agents, count as usize)?;
            require(flags.is_null() && (count == 1 || self.machine.panel.setting("peers") != Some(0)))
        })
    }

    unsafe fn hsa_amd_memory_lock(&self, host: u64, size: usize, agents: *const u64, count: i32, ptr: &mut u64) -> i32 {
        self.call("hsa_amd_memory_lock", |state| {
            let (users, bytes) =
                (require(size > 0 && !is_read_only(host)).and(agent_set(agents, count as usize))?, size as u64);
            *ptr = self.machine.space.reserve(bytes);
            self.machine.space.map(*ptr, host as _, bytes, true).ok()?;
            self.machine.panel.count("pin");
            state.allocations.insert(*ptr, Allocation { bytes, users, _block: None });
            let (locks, addresses) = state.locks.entry(host).or_default();
            *locks += 1;
            addresses.push(*ptr);
            Some(())
        })
    }

    unsafe fn hsa_amd_memory_unlock(&self, host: u64) -> i32 {
        self.call("hsa_amd_memory_unlock", |state| {
            let (locks, addresses) = state.locks.get_mut(&host)?;
            *locks = locks.checked_sub(1)?;
            for address in if *locks == 0 { std::mem::take(addresses) } else { Vec::new() } {
                state.allocations.remove(&address);
                self.machine.space.unmap(address).ok()?;
            }
            Some(())
        })
    }

    unsafe fn hsa_amd_memory_async_copy(
        &self,
        to: u64,
        to_agent: u64,
        from: u64,
        from_agent: u64,
        size: usize,
        count: u32,
        after: *const u64,
        done: u64,
    ) -> i32 {
        self.call("hsa_amd_memory_async_copy", |state| {
            let (bytes, is_profiled) = (size as u64, state.profiles_copies);
            let reaches =
                |agent| agent == HOST || (state.reaches(agent, to, bytes) && state.reaches(agent, from, bytes));
            require(reaches(to_agent) && reaches(from_agent) && (is_card(to_agent) || is_card(from_agent)))?;
            let after: Vec<u64> = (0..count as usize).map(|position| *after.add(position)).collect();
            require(after.iter().chain([&done]).all(|&signal| self.signals.get(signal).is_ok()))?;
            lock(&self.copies).push_back(AsyncCopy { to, from, bytes, after, done, is_profiled });
            Some(())
        })
    }

    unsafe fn hsa_signal_create(&self, value: i64, consumers: u32, _: *const u64, signal: &mut u64) -> i32 {
        self.call("hsa_signal_create", |state| {
            require(consumers == 0).map(|()| *signal = self.new_signal(state, value))
        })
    }

    unsafe fn hsa_signal_destroy(&self, signal: u64) -> i32 {
        self.call("hsa_signal_destroy", |_| lock(&self.signals.0).remove(&signal).map(drop))
    }

    unsafe fn hsa_signal_load_scacquire(&self, signal: u64) -> i64 {
        self.signals.get(signal).map_or(-1, |signal| signal.value.load(SeqCst))
    }

    unsafe fn hsa_signal_store_screlease(&self, signal: u64, value: i64) {
        _ = self
            .signals
            .get(signal)
            .map(|signal| signal.value.store(value, SeqCst))
            .map_err(|error| self.fault.0.set(error));
    }

    unsafe fn hsa_queue_create(
        &self,
        agent: u64,
        size: u32,
        kind: u32,
        handler: ErrorHandler,
        data: *mut c_void,
        _: u32,
        _: u32,
        handle: &mut u64,
    ) -> i32 {
        self.call("hsa_queue_create", |state| {
            require(is_card(agent) && size.is_power_of_two() && size >= 64 && kind < 2)?;
            let queue = Arc::new(Queue::new(size as usize, self.new_signal(state, -1)).ok()?);
            let (signals, fault, handler) = (self.signals.clone(), self.fault.clone(), (handler, data as usize));
            let processor = PacketProcessor { queue: queue.clone(), signals, handler, fault, running: Vec::new() };
            *handle = queue.handle();
            state.objects.insert(*handle, Object::Queue { _running: self.machine.start(processor).ok()?, queue });
            Some(())
        })
    }

    unsafe fn hsa_queue_destroy(&self, queue: u64) -> i32 {
        self.destroy("hsa_queue_destroy", queue)
    }

    unsafe fn hsa_code_object_reader_create_from_memory(&self, code: *const u8, size: usize, reader: &mut u64) -> i32 {
        let made = Object::Reader(std::slice::from_raw_parts(code, size).to_vec());
        self.call("hsa_code_object_reader_create_from_memory", |state| {
            require(size > 0).map(|()| *reader = state.add(made))
        })
    }

    unsafe fn hsa_code_object_reader_destroy(&self, reader: u64) -> i32 {
        self.destroy("hsa_code_object_reader_destroy", reader)
    }

    unsafe fn hsa_executable_create_alt(&self, profile: u32, rounding: u32, _: *const c_char, made: &mut u64) -> i32 {
        let empty = Object::Executable(None, false);
        self.call("hsa_executable_create_alt", |state| {
            require(profile < 2 && rounding < 3).map(|()| *made = state.add(empty))
        })
    }

    unsafe fn hsa_executable_load_agent_code_object(
        &self,
        into: u64,
        agent: u64,
        reader: u64,
        _: *const c_char,
        _: *mut u64,
    ) -> i32 {
        self.call("hsa_executable_load_agent_code_object", |state| {
            let Object::Reader(file) = state.objects.get(&reader).filter(|_| is_card(agent))? else { return None };
            let binary = Binary::parse(file).ok()?;
            let Object::Executable(loaded @ None, false) = state.objects.get_mut(&into)? else { return None };
            let block = binary.load(&self.machine).ok()?;
            *loaded = Some((binary, block));
            Some(())
        })
    }

    unsafe fn hsa_executable_freeze(&self, executable: u64, _: *const c_char) -> i32 {
        self.call("hsa_executable_freeze", |state| {
            let Object::Executable(_, is_frozen) = state.objects.get_mut(&executable)? else { return None };
            require(!std::mem::replace(is_frozen, true))
        })
    }

    unsafe fn hsa_executable_destroy(&self, executable: u64) -> i32 {
        self.destroy("hsa_executable_destroy", executable)
    }

    unsafe fn hsa_executable_get_symbol_by_name(
        &self,
        executable: u64,
        name: *const c_char,
        agent: &u64,
        symbol: &mut u64,
    ) -> i32 {
        self.call("hsa_executable_get_symbol_by_name", |state| {
            let Object::Executable(Some((binary, block)), true) = state.objects.get(&executable)? else { return None };
            let kernel = binary.kernel(CStr::from_ptr(name).to_str().ok()?.strip_suffix(".kd")?).ok()?;
            *symbol = state.add(Object::Symbol(block.handle() + kernel.offset, kernel.descriptor.argument_bytes));
            require(is_card(*agent))
        })
    }

    unsafe fn hsa_executable_symbol_get_info(&self, symbol: u64, attribute: u32, value: *mut c_void) -> i32 {
        self.call("hsa_executable_symbol_get_info", |state| match (state.objects.get(&symbol)?, attribute) {
            (&Object::Symbol(descriptor, _), 22) => put(value, descriptor),
            (&Object::Symbol(_, bytes), 11) => put(value, bytes.next_multiple_of(16) as u32),
            _ => None,
        })
    }

    unsafe fn hsa_amd_profiling_set_profiler_enabled(&self, queue: u64, enable: i32) -> i32 {
        self.call("hsa_amd_profiling_set_profiler_enabled", |state| {
            let Object::Queue { queue, .. } = state.objects.get(&queue)? else { return None };
            queue.is_profiled.store(enable != 0, SeqCst);
            Some(())
        })
    }

    unsafe fn hsa_amd_profiling_async_copy_enable(&self, enable: bool) -> i32 {
        self.call("hsa_amd_profiling_async_copy_enable", |state| {
            state.profiles_copies = enable;
            Some(())
        })
    }

    unsafe fn hsa_amd_profiling_get_dispatch_time(&self, _: u64, signal: u64, time: &mut [u64; 2]) -> i32 {
        self.times("hsa_amd_profiling_get_dispatch_time", signal, false, time)
    }

    unsafe fn hsa_amd_profiling_get_async_copy_time(&self, signal: u64, time: &mut [u64; 2]) -> i32 {
        self.times("hsa_amd_profiling_get_async_copy_time", signal, true, time)
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        let state = lock(&self.state);
        let objects = state.objects.values().filter(|object| !matches!(object, Object::Symbol(..)));
        (0..objects.count() + state.allocations.len()).for_each(|_| _ = self.machine.panel.count("leak"));
    }
}
