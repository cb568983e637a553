//! A stand-in for the kernel's driver, as one process sees it.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};

use memmap2::MmapRaw;

use super::code::Catalogue;
use super::pm4::CommandProcessor;
use super::sdma::CopyProcessor;
use super::{CARDS, Fault, number, ticks};
use crate::backends::amd::is_read_only;
use crate::backends::amd::kfd::{Kfd, Node};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::exec::{HostMemory, Memory, lock};
use crate::models::machine::{Machine, Running};

/// Those of a Radeon RX 7900 XTX.
const PROPERTIES: &str = "simd_count 192\narray_count 12\nsimd_arrays_per_engine 2\nsimd_per_cu 2\n\
    max_slots_scratch_cu 32\ngfx_target_version 110000\n";
const COPY_QUEUES: usize = 12;
/// The control stack, the save area with it, and the debugger's part after that.
const SAVE_AREA: [u64; 3] = [0xa000, 0x2bea000, 0x18000];
const CAPACITY: u64 = 24 << 30;
const FIRST_GPU_ID: u32 = 0x5a00;
const FIRST_RENDER_NODE: i32 = 1000;
const DOORBELLS: u64 = 3 << 62;

/// Each request's number, name, and size of its arguments.
const REQUESTS: [(u32, &str, u32); 11] = [
    (2, "CREATE_QUEUE", 88),
    (3, "DESTROY_QUEUE", 8),
    (5, "GET_CLOCK_COUNTERS", 40),
    (8, "CREATE_EVENT", 32),
    (9, "DESTROY_EVENT", 8),
    (12, "WAIT_EVENTS", 24),
    (21, "ACQUIRE_VM", 8),
    (22, "ALLOC_MEMORY_OF_GPU", 40),
    (23, "FREE_MEMORY_OF_GPU", 8),
    (24, "MAP_MEMORY_TO_GPU", 24),
    (25, "UNMAP_MEMORY_FROM_GPU", 24),
];

/// A queue's ring, as its engine knows it.
pub(super) struct Ring {
    pub address: u64,
    pub bytes: u64,
    pub read_pointer: u64,
    write_pointer: u64,
    doorbells: Arc<MmapRaw>,
    doorbell: usize,
}

fn doorbell(doorbells: &MmapRaw, position: usize) -> &AtomicU64 {
    // SAFETY: a queue's number is below the count of doorbells.
    unsafe { AtomicU64::from_ptr(doorbells.as_mut_ptr().cast::<u64>().add(position)) }
}

impl Ring {
    /// How far the doorbell says that the ring is filled. Positions count units of this many bytes.
    pub fn filled(&self, machine: &Machine, read: u64, unit: u64) -> Result<u64> {
        let (rung, written) =
            (doorbell(&self.doorbells, self.doorbell).load(SeqCst), machine.space.load64(self.write_pointer)?);
        ensure!(
            (read..=written).contains(&rung),
            Device,
            "the doorbell says {rung}, with {read} read and {written} written"
        );
        ensure!(
            (written - read) * unit < self.bytes,
            Device,
            "the ring has been written over what is still to be read"
        );
        Ok(rung)
    }
}

struct Allocation {
    address: u64,
    bytes: u64,
    /// Where the host has it; 0 for system memory that it has not mapped yet.
    host: u64,
    on_card: Option<HostMemory>,
    is_mapped: bool,
}

struct Queue {
    _running: Running,
    is_copy: bool,
    buffers: Vec<u64>,
}

#[derive(Default)]
struct State {
    gpu_id: Option<u64>,
    handles: u64,
    allocations: HashMap<u64, Allocation>,
    events: Vec<u64>,
    queues: HashMap<u64, Queue>,
}

pub(super) struct Process {
    state: Mutex<State>,
    machine: Arc<Machine>,
    catalogue: Arc<Catalogue>,
    doorbell_file: File,
    doorbells: Arc<MmapRaw>,
    fault: Fault,
}

struct Arguments<'a>(&'a mut [u8]);

impl Arguments<'_> {
    fn long(&self, at: usize) -> u64 {
        number(&self.0[at..at + 8])
    }

    fn int(&self, at: usize) -> u64 {
        number(&self.0[at..at + 4])
    }

    fn set(&mut self, at: usize, bytes: usize, value: u64) {
        self.0[at..at + bytes].copy_from_slice(&value.to_le_bytes()[..bytes]);
    }
}

fn require(holds: bool, errno: i32) -> io::Result<()> {
    if holds { Ok(()) } else { Err(io::Error::from_raw_os_error(errno)) }
}

fn invalid<T>(found: Option<T>) -> io::Result<T> {
    found.ok_or(io::Error::from_raw_os_error(libc::EINVAL))
}

impl Process {
    pub fn new(machine: &Arc<Machine>, catalogue: &Arc<Catalogue>) -> Result<Self> {
        let doorbells = tempfile::tempfile()
            .and_then(|file| file.set_len(8192).and(MmapRaw::map_raw(&file)).map(|map| (file, map)));
        let (doorbell_file, doorbells) =
            doorbells.map_err(|error| Error::new(ErrorKind::Io, format!("doorbells: {error}")))?;
        let (machine, catalogue, (state, fault)) = (machine.clone(), catalogue.clone(), Default::default());
        Ok(Self { state, machine, catalogue, doorbell_file, doorbells: Arc::new(doorbells), fault })
    }

    fn allocate(&self, state: &mut State, arguments: &mut Arguments) -> io::Result<()> {
        let (address, bytes, user, flags) =
            (arguments.long(0), arguments.long(8), arguments.long(24), arguments.int(36));
        require(state.gpu_id == Some(arguments.int(32)) && bytes > 0 && (address | bytes) % 4096 == 0, libc::EINVAL)?;
        // Nothing here is read-only, or without code.
        require(flags >> 30 == 3, libc::EINVAL)?;
        let mut allocation = Allocation { address, bytes, host: 0, on_card: None, is_mapped: false };
        match flags & 0x1f {
            1 => {
                let used: u64 =
                    state.allocations.values().filter(|held| held.on_card.is_some()).map(|held| held.bytes).sum();
                require(used + bytes <= CAPACITY, libc::ENOMEM)?;
                let memory = HostMemory::new(bytes as usize).map_err(|_| io::Error::from_raw_os_error(libc::ENOMEM))?;
                // SAFETY: the bytes are the memory's. Only its start is junk, so that the rest takes no room.
                unsafe { (memory.handle() as *mut u8).write_bytes(0xa5, bytes.min(1 << 18) as usize) };
                (allocation.host, allocation.on_card) = (memory.handle(), Some(memory));
            }
            2 => {}
            4 => {
                require(user % 4096 == 0, libc::EINVAL).and_then(|()| require(!is_read_only(user), libc::EFAULT))?;
                self.machine.panel.count("pin");
                allocation.host = user;
            }
            _ => require(false, libc::EINVAL)?,
        }
        state.handles += 1;
        state.allocations.insert(state.handles, allocation);
        arguments.set(16, 8, state.handles);
        arguments.set(24, 8, state.handles << 40);
        Ok(())
    }

    unsafe fn change_mapping(&self, state: &mut State, arguments: &mut Arguments, maps: bool) -> io::Result<()> {
        // SAFETY: the caller vouches for the list.
        let gpu_id = (arguments.int(16) == 1).then(|| unsafe { *(arguments.long(8) as *const u32) }.into());
        let allocation = invalid(state.allocations.get_mut(&arguments.long(0)).filter(|_| gpu_id == state.gpu_id))?;
        require(allocation.host != 0 && allocation.is_mapped != maps, libc::EINVAL)?;
        require(state.queues.values().all(|queue| !queue.buffers.contains(&allocation.address)), libc::EBUSY)?;
        let (space, Allocation { address, bytes, host, .. }) = (&self.machine.space, &*allocation);
        // SAFETY: the card's memory is kept until it is freed, and the process vouches for its own.
        let changed =
            unsafe { if maps { space.map(*address, *host as _, *bytes, true) } else { space.unmap(*address) } };
        invalid(changed.ok())?;
        allocation.is_mapped = maps;
        arguments.set(20, 4, 1);
        Ok(())
    }

    /// Linux 6.11 and later want each of a queue's buffers to be a mapping of exactly its size.
    fn create_queue(&self, state: &mut State, arguments: &mut Arguments) -> io::Result<()> {
        let (address, bytes, kind) = (arguments.long(0), arguments.int(32), arguments.int(40));
        let [write_pointer, read_pointer] = [8, 16].map(|at| arguments.long(at));
        require(state.gpu_id == Some(arguments.int(36)) && kind < 2 && bytes.is_power_of_two(), libc::EINVAL)?;
        require((1..=100).contains(&arguments.int(44)) && arguments.int(48) <= 15, libc::EINVAL)?;
        let mut buffers = vec![(address, bytes), (write_pointer & !4095, 4096), (read_pointer & !4095, 4096)];
        let is_copy = kind == 1;
        if is_copy {
            require(state.queues.values().filter(|queue| queue.is_copy).count() < COPY_QUEUES, libc::ENOMEM)?;
        } else {
            require(
                [arguments.long(64), arguments.int(84), arguments.int(80)] == [4096, SAVE_AREA[0], SAVE_AREA[1]],
                libc::EINVAL,
            )?;
            buffers.extend([(arguments.long(56), 4096), (arguments.long(72), SAVE_AREA[1] + SAVE_AREA[2])]);
        }
        let is_mapped =
            |wanted| state.allocations.values().any(|held| held.is_mapped && (held.address, held.bytes) == wanted);
        require(buffers.iter().copied().all(is_mapped), libc::EINVAL)?;
        let id = invalid((0..1024).find(|id| !state.queues.contains_key(id)))?;
        doorbell(&self.doorbells, id as usize).store(0, SeqCst);
        let ring = Ring {
            address,
            bytes,
            read_pointer,
            write_pointer,
            doorbells: self.doorbells.clone(),
            doorbell: id as usize,
        };
        let running = match is_copy {
            true => self.fault.start(&self.machine, CopyProcessor::new(ring)),
            false => self.fault.start(&self.machine, CommandProcessor::new(ring, &self.catalogue)),
        };
        let buffers = buffers.iter().map(|buffer| buffer.0).collect();
        state.queues.insert(id, Queue { _running: invalid(running.ok())?, is_copy, buffers });
        arguments.set(24, 8, DOORBELLS + 8 * id);
        arguments.set(52, 4, id);
        Ok(())
    }
}

impl Kfd for Process {
    fn nodes(&self) -> Vec<Node> {
        let node = |card| Node {
            gpu_id: FIRST_GPU_ID + card,
            properties: PROPERTIES.into(),
            render_node: FIRST_RENDER_NODE + card as i32,
        };
        (0..CARDS as u32).map(node).collect()
    }

    unsafe fn ioctl(&self, request: u32, arguments: *mut u8) -> io::Result<()> {
        let known = REQUESTS.iter().find(|&&(number, _, bytes)| request & 0x3fff_ffff == bytes << 16 | 0x4b00 | number);
        let &(_, name, bytes) = known.ok_or(io::Error::from_raw_os_error(libc::ENOTTY))?;
        require(!self.machine.panel.call_fails(&format!("AMDKFD_IOC_{name}")), libc::EIO)?;
        // SAFETY: the caller vouches for as many bytes as the request says.
        let arguments = &mut Arguments(unsafe { std::slice::from_raw_parts_mut(arguments, bytes as usize) });
        let state = &mut *lock(&self.state);
        match name {
            "ACQUIRE_VM" => {
                require(
                    arguments.int(0) + u64::from(FIRST_GPU_ID) == arguments.int(4) + FIRST_RENDER_NODE as u64,
                    libc::EINVAL,
                )?;
                state.gpu_id = Some(arguments.int(4));
            }
            "ALLOC_MEMORY_OF_GPU" => self.allocate(state, arguments)?,
            "FREE_MEMORY_OF_GPU" => {
                require(!invalid(state.allocations.get(&arguments.long(0)))?.is_mapped, libc::EBUSY)?;
                state.allocations.remove(&arguments.long(0));
            }
            "MAP_MEMORY_TO_GPU" | "UNMAP_MEMORY_FROM_GPU" => {
                // SAFETY: the caller vouches for the list of cards.
                unsafe { self.change_mapping(state, arguments, name.starts_with("MAP")) }?
            }
            "CREATE_QUEUE" => self.create_queue(state, arguments)?,
            "DESTROY_QUEUE" => drop(invalid(state.queues.remove(&arguments.int(0)))?),
            "GET_CLOCK_COUNTERS" => arguments.set(0, 8, ticks()),
            "CREATE_EVENT" => {
                state.events.push(arguments.int(12));
                arguments.set(24, 4, 4096 + state.events.len() as u64 - 1);
            }
            "WAIT_EVENTS" => {
                const RESET: u64 = 3;
                // SAFETY: the caller vouches for the list.
                let events = unsafe {
                    std::slice::from_raw_parts(arguments.long(0) as *const [u8; 48], arguments.int(8) as usize)
                };
                let kinds = events
                    .iter()
                    .map(|event| state.events.get(number(&event[40..44]).checked_sub(4096)? as usize).copied());
                let has_fired =
                    invalid(kinds.collect::<Option<Vec<_>>>())?.contains(&RESET) && self.fault.message().is_some();
                arguments.set(20, 4, u64::from(!has_fired));
            }
            _ => {}
        }
        Ok(())
    }

    unsafe fn map(&self, render_node: Option<i32>, offset: u64, address: u64, bytes: usize) -> io::Result<()> {
        require(!self.machine.panel.call_fails("mmap"), libc::EIO)?;
        let (mut state, mut backing) = (lock(&self.state), (libc::MAP_SHARED, self.doorbell_file.as_raw_fd()));
        if render_node.is_some() {
            let allocation = invalid(state.allocations.get_mut(&(offset >> 40)))?;
            require(allocation.host == 0 && allocation.bytes == bytes as u64, libc::EINVAL)?;
            (allocation.host, backing) = (address, (libc::MAP_PRIVATE | libc::MAP_ANON, -1));
        } else {
            require((offset, bytes) == (DOORBELLS, self.doorbells.len()), libc::EINVAL)?;
        }
        let access = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: the caller has set the addresses aside.
        let mapped = unsafe { libc::mmap(address as _, bytes, access, backing.0 | libc::MAP_FIXED, backing.1, 0) };
        require(mapped != libc::MAP_FAILED, libc::ENOMEM)
    }

    fn remark(&self) -> Option<String> {
        self.fault.message()
    }
}

/// What a failing call has left mapped must not outlast its memory.
impl Drop for Process {
    fn drop(&mut self) {
        let state = &mut *lock(&self.state);
        state.queues.clear();
        for allocation in state.allocations.values() {
            self.machine.panel.count("leak");
            _ = allocation.is_mapped.then(|| self.machine.space.unmap(allocation.address));
        }
    }
}
