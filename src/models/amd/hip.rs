//! A stand-in for `libamdhip64`.
#![allow(unsafe_op_in_unsafe_fn, non_snake_case)]

use std::collections::{BTreeMap, HashMap, HashSet};
use std::ffi::{CStr, c_char};
use std::sync::{Arc, Mutex};
use std::thread::ThreadId;

use super::code::{self, Binary};
use super::stream::{Command, Event, Stream};
use super::{CARDS, Fault, number};
use crate::backends::amd::hip::api::Hip;
use crate::exec::{Memory, lock};
use crate::models::machine::{Machine, Running};
use crate::models::space::Block;
use crate::models::twin::{HostKernel, Launch};

type Outcome<T = ()> = Result<T, i32>;

const INVALID_VALUE: i32 = 1;
const INVALID_DEVICE_FUNCTION: i32 = 98;
const INVALID_HANDLE: i32 = 400;
const NOT_READY: i32 = 600;
const ALREADY_ENABLED: i32 = 704;
const LAUNCH_FAILURE: i32 = 719;
const UNKNOWN: i32 = 999;

#[derive(Clone, Copy, PartialEq)]
enum Place {
    Card(i32),
    Pinned,
    Signal,
}

#[derive(Clone)]
struct Node {
    handle: u64,
    follows: Vec<u64>,
    launch: (HostKernel, Launch),
}

enum Object {
    Stream {
        _running: Running,
        stream: Stream,
    },
    Event(Arc<Mutex<Event>>),
    Module(Binary, Block),
    /// Its first instruction's address, and the size of its arguments.
    Function(u64, u64),
    Graph(Vec<Node>),
    /// In the order in which they run.
    Executable(Vec<Node>),
}

#[derive(Default)]
struct State {
    current: HashMap<ThreadId, i32>,
    peers: HashSet<(i32, i32)>,
    handles: u64,
    /// Each with its card.
    objects: HashMap<u64, (i32, Object)>,
    allocations: BTreeMap<u64, (Place, Block)>,
}

fn require(holds: bool) -> Outcome {
    if holds { Ok(()) } else { Err(INVALID_VALUE) }
}

fn is_card(card: i32) -> bool {
    (0..CARDS as i32).contains(&card)
}

impl State {
    fn card(&self) -> i32 {
        self.current.get(&std::thread::current().id()).copied().unwrap_or(0)
    }

    fn add(&mut self, object: Object, handle: &mut u64) -> Outcome {
        self.handles += 64;
        *handle = 0x7100_0000_0000 + self.handles;
        self.objects.insert(*handle, (self.card(), object));
        Ok(())
    }

    /// Only what belongs to the current card can be used.
    fn get(&self, handle: u64) -> Outcome<&Object> {
        self.objects.get(&handle).filter(|found| found.0 == self.card()).map(|found| &found.1).ok_or(INVALID_HANDLE)
    }

    fn stream(&self, handle: u64) -> Outcome<&Stream> {
        if let Object::Stream { stream, .. } = self.get(handle)? { Ok(stream) } else { Err(INVALID_HANDLE) }
    }

    fn event(&self, handle: u64) -> Outcome<&Arc<Mutex<Event>>> {
        if let Object::Event(event) = self.get(handle)? { Ok(event) } else { Err(INVALID_HANDLE) }
    }

    fn push(&self, stream: u64, command: Command) -> Outcome {
        self.stream(stream).map(|stream| lock(&stream.0).push_back(Arc::new(command)))
    }

    fn place(&self, address: u64) -> Option<Place> {
        let found = self.allocations.range(..=address).next_back();
        found.filter(|(start, (_, block))| address < *start + block.bytes() as u64).map(|(_, &(place, _))| place)
    }
}

pub(super) struct Runtime {
    state: Mutex<State>,
    machine: Arc<Machine>,
    fault: Fault,
}

impl Runtime {
    pub fn new(machine: &Arc<Machine>) -> Self {
        Self { state: Mutex::default(), machine: machine.clone(), fault: Fault::default() }
    }

    fn call(&self, function: &str, body: impl FnOnce(&mut State) -> Outcome) -> i32 {
        if self.machine.panel.call_fails(function) { UNKNOWN } else { body(&mut lock(&self.state)).err().unwrap_or(0) }
    }

    fn destroy(&self, function: &str, handle: u64) -> i32 {
        self.call(function, |state| state.objects.remove(&handle).map(drop).ok_or(INVALID_HANDLE))
    }

    fn allocate(&self, state: &mut State, place: Place, bytes: usize, address: &mut u64) -> Outcome {
        let block = require(bytes > 0).and(self.machine.space.allocate(bytes).map_err(|_| 2))?;
        *address = block.handle();
        if let Some(host) = block.host().filter(|_| !matches!(place, Place::Card(_))) {
            *address = host.as_ptr() as u64;
            // SAFETY: the block is kept until this is unmapped.
            require(unsafe { self.machine.space.map(*address, host.as_ptr(), bytes as u64, true) }.is_ok())?;
        }
        state.allocations.insert(*address, (place, block));
        Ok(())
    }

    fn free(&self, function: &str, address: u64, is_pinned: bool) -> i32 {
        self.call(function, |state| {
            require(state.place(address).is_some_and(|place| (place == Place::Pinned) == is_pinned))?;
            require(self.machine.space.unmap(address).is_ok() && state.allocations.remove(&address).is_some())
        })
    }

    /// `sizes` are the groups and their items.
    unsafe fn launch(
        &self,
        state: &State,
        function: u64,
        sizes: [[u32; 3]; 2],
        extra: *const u64,
    ) -> Outcome<(HostKernel, Launch)> {
        let &Object::Function(entry, bytes) = state.get(function)? else { return Err(INVALID_HANDLE) };
        let [groups, items] = sizes.map(|sizes| sizes.map(u64::from));
        require(groups[0] > 0 && !extra.is_null())?;
        let [1, arguments, 2, size, 3] = *extra.cast::<[u64; 5]>() else { return Err(INVALID_VALUE) };
        require(*(size as *const u64) == bytes)?;
        let launch = code::launch(std::slice::from_raw_parts(arguments as _, bytes as usize), groups, items);
        self.machine.kernel_at(entry).ok().zip(launch.ok()).ok_or(INVALID_VALUE)
    }

    /// The launch that a `hipKernelNodeParams` describes.
    unsafe fn node(&self, state: &State, given: *const u8) -> Outcome<(HostKernel, Launch)> {
        let [extra, function, parameters] = [16, 24, 48].map(|at| *given.add(at).cast::<u64>());
        require(parameters == 0 && *given.add(56).cast::<u32>() == 0)?;
        self.launch(state, function, [32, 0].map(|at| *given.add(at).cast()), extra as _)
    }

    fn query(&self, is_done: bool) -> Outcome {
        if self.fault.message().is_some() { Err(LAUNCH_FAILURE) } else { is_done.then_some(()).ok_or(NOT_READY) }
    }
}

impl Hip for Runtime {
    fn remark(&self) -> Option<String> {
        self.fault.message()
    }

    unsafe fn hipGetErrorName(&self, status: i32) -> *const c_char {
        let name = match status {
            INVALID_VALUE => c"hipErrorInvalidValue",
            INVALID_HANDLE => c"hipErrorInvalidHandle",
            LAUNCH_FAILURE => c"hipErrorLaunchFailure",
            _ => c"hipErrorUnknown",
        };
        name.as_ptr()
    }

    unsafe fn hipGetDeviceCount(&self, count: &mut i32) -> i32 {
        *count = CARDS as i32;
        self.call("hipGetDeviceCount", |_| Ok(()))
    }

    unsafe fn hipSetDevice(&self, card: i32) -> i32 {
        self.call("hipSetDevice", |state| {
            require(is_card(card)).map(|()| _ = state.current.insert(std::thread::current().id(), card))
        })
    }

    unsafe fn hipGetDeviceProperties(&self, properties: *mut u8, card: i32) -> i32 {
        let name = b"gfx1100:xnack-\0";
        self.call("hipGetDeviceProperties", |_| {
            require(is_card(card)).map(|()| properties.add(396).copy_from(name.as_ptr(), name.len()))
        })
    }

    unsafe fn hipDeviceGetAttribute(&self, value: &mut i32, attribute: u32, card: i32) -> i32 {
        self.call("hipDeviceGetAttribute", |_| require(is_card(card) && attribute == 10013).map(|()| *value = 1))
    }

    unsafe fn hipDeviceCanAccessPeer(&self, can: &mut i32, card: i32, peer: i32) -> i32 {
        *can = i32::from(card != peer && self.machine.panel.setting("peers") != Some(0));
        self.call("hipDeviceCanAccessPeer", |_| require(is_card(card) && is_card(peer)))
    }

    unsafe fn hipDeviceEnablePeerAccess(&self, peer: i32, flags: u32) -> i32 {
        self.call("hipDeviceEnablePeerAccess", |state| {
            require(
                is_card(peer) && peer != state.card() && flags == 0 && self.machine.panel.setting("peers") != Some(0),
            )?;
            state.peers.insert((state.card(), peer)).then_some(()).ok_or(ALREADY_ENABLED)
        })
    }

    unsafe fn hipMalloc(&self, address: &mut u64, bytes: usize) -> i32 {
        self.call("hipMalloc", |state| self.allocate(state, Place::Card(state.card()), bytes, address))
    }

    unsafe fn hipExtMallocWithFlags(&self, address: &mut u64, bytes: usize, flags: u32) -> i32 {
        self.call("hipExtMallocWithFlags", |state| {
            require((bytes, flags) == (8, 2)).and_then(|()| self.allocate(state, Place::Signal, bytes, address))
        })
    }

    unsafe fn hipFree(&self, address: u64) -> i32 {
        self.free("hipFree", address, false)
    }

    unsafe fn hipHostMalloc(&self, address: &mut u64, bytes: usize, _: u32) -> i32 {
        self.call("hipHostMalloc", |state| self.allocate(state, Place::Pinned, bytes, address))
    }

    unsafe fn hipHostFree(&self, address: u64) -> i32 {
        self.free("hipHostFree", address, true)
    }

    unsafe fn hipMemcpyAsync(&self, to: u64, from: u64, size: usize, kind: u32, stream: u64) -> i32 {
        self.call("hipMemcpyAsync", |state| {
            let bytes = size as u64;
            let command = match (kind, state.place(to), state.place(from)) {
                (1, Some(Place::Card(_)), None) => {
                    Command::Write { to, data: std::slice::from_raw_parts(from as _, size).to_vec() }
                }
                (2, None, Some(Place::Card(_))) => Command::Read { to: to as usize, from, bytes },
                (1, Some(Place::Card(_)), Some(Place::Pinned)) | (2, Some(Place::Pinned), Some(Place::Card(_))) => {
                    Command::Copy { to, from, bytes }
                }
                (3, Some(Place::Card(target)), Some(Place::Card(source))) => {
                    if state.peers.contains(&(target, source)) {
                        self.machine.panel.count("peer copy");
                    }
                    Command::Copy { to, from, bytes }
                }
                _ => return Err(INVALID_VALUE),
            };
            state.push(stream, command)
        })
    }

    unsafe fn hipStreamCreateWithFlags(&self, handle: &mut u64, flags: u32) -> i32 {
        self.call("hipStreamCreateWithFlags", |state| {
            let stream = require(flags < 2).map(|()| Stream::default())?;
            let _running = self.fault.start(&self.machine, stream.clone()).map_err(|_| UNKNOWN)?;
            state.add(Object::Stream { _running, stream }, handle)
        })
    }

    unsafe fn hipStreamDestroy(&self, stream: u64) -> i32 {
        self.destroy("hipStreamDestroy", stream)
    }

    unsafe fn hipStreamQuery(&self, stream: u64) -> i32 {
        self.call("hipStreamQuery", |state| self.query(lock(&state.stream(stream)?.0).is_empty()))
    }

    unsafe fn hipStreamWaitValue64(&self, stream: u64, at: u64, value: u64, flags: u32, mask: u64) -> i32 {
        self.call("hipStreamWaitValue64", |state| {
            require(flags == 0 && state.place(at) == Some(Place::Signal))?;
            state.push(stream, Command::AwaitAtLeast { at, value, mask })
        })
    }

    unsafe fn hipStreamWriteValue64(&self, stream: u64, to: u64, value: u64, flags: u32) -> i32 {
        self.call("hipStreamWriteValue64", |state| {
            require(flags == 0 && state.place(to).is_some())
                .and_then(|()| state.push(stream, Command::Store { to, value }))
        })
    }

    unsafe fn hipEventCreateWithFlags(&self, handle: &mut u64, flags: u32) -> i32 {
        let event = Arc::new(Mutex::new(Event { is_timed: flags & 2 == 0, ..Event::default() }));
        self.call("hipEventCreateWithFlags", |state| state.add(Object::Event(event), handle))
    }

    unsafe fn hipEventDestroy(&self, event: u64) -> i32 {
        self.destroy("hipEventDestroy", event)
    }

    unsafe fn hipEventRecord(&self, event: u64, stream: u64) -> i32 {
        self.call("hipEventRecord", |state| {
            let event = state.stream(stream).and(state.event(event))?;
            lock(event).pending += 1;
            state.push(stream, Command::Record(event.clone()))
        })
    }

    unsafe fn hipEventQuery(&self, event: u64) -> i32 {
        self.call("hipEventQuery", |state| self.query(lock(state.event(event)?).pending == 0))
    }

    unsafe fn hipEventElapsedTime(&self, milliseconds: &mut f32, start: u64, stop: u64) -> i32 {
        self.call("hipEventElapsedTime", |state| {
            let time = |handle| {
                let event = lock(state.event(handle)?);
                self.query(event.pending == 0).and(event.time.filter(|_| event.is_timed).ok_or(INVALID_HANDLE))
            };
            *milliseconds = (time(stop)? as i64 - time(start)? as i64) as f32 / 1e5;
            Ok(())
        })
    }

    /// The file ends with its table of sections.
    unsafe fn hipModuleLoadData(&self, module: &mut u64, image: *const u8) -> i32 {
        self.call("hipModuleLoadData", |state| {
            let header = std::slice::from_raw_parts(image, 64);
            let bytes = number(&header[40..48]) + number(&header[58..60]) * number(&header[60..62]);
            let binary = Binary::parse(std::slice::from_raw_parts(image, bytes as usize)).map_err(|_| INVALID_VALUE)?;
            let block = binary.load(&self.machine).map_err(|_| UNKNOWN)?;
            state.add(Object::Module(binary, block), module)
        })
    }

    unsafe fn hipModuleUnload(&self, module: u64) -> i32 {
        self.destroy("hipModuleUnload", module)
    }

    unsafe fn hipModuleGetFunction(&self, function: &mut u64, module: u64, name: *const c_char) -> i32 {
        self.call("hipModuleGetFunction", |state| {
            let Object::Module(binary, block) = state.get(module)? else { return Err(INVALID_HANDLE) };
            let kernel = binary.kernel(&CStr::from_ptr(name).to_string_lossy()).map_err(|_| INVALID_VALUE)?;
            let entry = (block.handle() + kernel.offset).wrapping_add(kernel.descriptor.entry_offset);
            state.add(Object::Function(entry, kernel.descriptor.argument_bytes), function)
        })
    }

    unsafe fn hipModuleLaunchKernel(
        &self,
        function: u64,
        groups_x: u32,
        groups_y: u32,
        groups_z: u32,
        items_x: u32,
        items_y: u32,
        items_z: u32,
        shared_bytes: u32,
        stream: u64,
        parameters: *const u64,
        extra: *const u64,
    ) -> i32 {
        self.call("hipModuleLaunchKernel", |state| {
            let sizes = [[groups_x, groups_y, groups_z], [items_x, items_y, items_z]];
            require(shared_bytes == 0 && parameters.is_null())?;
            let (kernel, launch) = self.launch(state, function, sizes, extra)?;
            state.push(stream, Command::Launch(kernel, launch))
        })
    }

    unsafe fn hipGraphCreate(&self, graph: &mut u64, flags: u32) -> i32 {
        self.call("hipGraphCreate", |state| {
            require(flags == 0).and_then(|()| state.add(Object::Graph(Vec::new()), graph))
        })
    }

    unsafe fn hipGraphDestroy(&self, graph: u64) -> i32 {
        self.destroy("hipGraphDestroy", graph)
    }

    /// A node's handle is its graph's plus its position.
    unsafe fn hipGraphAddKernelNode(
        &self,
        node: &mut u64,
        graph: u64,
        earlier: *const u64,
        count: usize,
        given: *const u8,
    ) -> i32 {
        self.call("hipGraphAddKernelNode", |state| {
            if self.machine.panel.setting("graphs") == Some(0) {
                return Err(INVALID_DEVICE_FUNCTION);
            }
            let (launch, follows) = (self.node(state, given)?, std::slice::from_raw_parts(earlier, count).to_vec());
            let Some((_, Object::Graph(nodes))) = state.objects.get_mut(&graph) else { return Err(INVALID_HANDLE) };
            *node = graph + nodes.len() as u64;
            require(follows.iter().all(|before| (graph..*node).contains(before)))?;
            nodes.push(Node { handle: *node, follows, launch });
            Ok(())
        })
    }

    unsafe fn hipGraphInstantiate(
        &self,
        executable: &mut u64,
        graph: u64,
        _: *mut u64,
        _: *mut c_char,
        _: usize,
    ) -> i32 {
        self.call("hipGraphInstantiate", |state| {
            let Object::Graph(nodes) = state.get(graph)? else { return Err(INVALID_HANDLE) };
            // Each node goes as early as its edges allow, so that a missing one shows.
            let mut order: Vec<Node> = Vec::new();
            for node in nodes {
                let last = order.iter().rposition(|other| node.follows.contains(&other.handle));
                order.insert(last.map_or(0, |last| last + 1), node.clone());
            }
            state.add(Object::Executable(order), executable)
        })
    }

    unsafe fn hipGraphExecKernelNodeSetParams(&self, executable: u64, node: u64, given: *const u8) -> i32 {
        self.call("hipGraphExecKernelNodeSetParams", |state| {
            let launch = self.node(state, given)?;
            let Some((_, Object::Executable(nodes))) = state.objects.get_mut(&executable) else {
                return Err(INVALID_HANDLE);
            };
            nodes.iter_mut().find(|own| own.handle == node).map(|own| own.launch = launch).ok_or(INVALID_VALUE)
        })
    }

    unsafe fn hipGraphExecDestroy(&self, executable: u64) -> i32 {
        self.destroy("hipGraphExecDestroy", executable)
    }

    unsafe fn hipGraphLaunch(&self, executable: u64, stream: u64) -> i32 {
        self.call("hipGraphLaunch", |state| {
            let Object::Executable(nodes) = state.get(executable)? else { return Err(INVALID_HANDLE) };
            let mut launches = nodes.iter().map(|node| node.launch.clone());
            launches.try_for_each(|(kernel, launch)| state.push(stream, Command::Launch(kernel, launch)))
        })
    }
}

impl Drop for Runtime {
    fn drop(&mut self) {
        let state = lock(&self.state);
        let objects = state.objects.values().filter(|object| !matches!(object.1, Object::Function(..)));
        (0..objects.count() + state.allocations.len()).for_each(|_| _ = self.machine.panel.count("leak"));
    }
}
