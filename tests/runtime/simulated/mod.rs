//! Device `sim`: a backend from outside the crate, with memory of its own and a thread that decodes each queue.
//!
//! A variant with `tasks` in its name takes graphs, and the others take barriers. Those with `peer` reach each other.
//! Those with `addresses` say that their handles are that.
#![allow(unsafe_code)]

mod processor;

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicUsize};

use uopc::encode::{CopyQueue, Order, QueueModel};
use uopc::exec::{Backend, Description, Driver, HostMemory, Kernel, Memory, Queue, QueueRequest};
use uopc::rewrite::{Helpers, Match, PatternMatcher};
use uopc::uop::{Command, Graph, Id, Op};
use uopc::{Error, ErrorKind, Registry, Result};

pub const CAPACITY: usize = 64 << 20;

/// What a test can see and set.
#[derive(Default)]
pub struct Panel {
    pub paused: AtomicBool,
    pub bytes_in_use: AtomicUsize,
    pub allocations: AtomicUsize,
    pub largest_write: AtomicUsize,
}

struct Simulated(Arc<Panel>);

struct SimulatedDriver(Arc<Panel>, Description);

pub fn registry() -> (Registry, Arc<Panel>) {
    let (mut registry, panel) = (Registry::new(), Arc::<Panel>::default());
    registry.register(Simulated(panel.clone()));
    (registry, panel)
}

/// Waits for room in the ring, puts the address of the packets there, and rings the doorbell.
fn push(found: &mut Match, nodes: &[Id]) -> Option<Id> {
    let (graph, &[queue, written, packets]) = (&mut *found.graph, nodes) else { return None };
    let [ring, read, doorbell] = ["ring", "read", "written"].map(|name| graph.symbol(queue, name));
    let at_least_one = graph.apply_int(Op::Max, written, 1);
    let (oldest, next) = (graph.apply_int(Op::Sub, at_least_one, 1), graph.apply_int(Op::Add, written, 1));
    let entry = graph.apply_int(Op::And, written, 1);
    let entry = graph.apply_int(Op::Mul, entry, 8);
    let entry = graph.apply(Op::Add, &[ring, entry]);
    let steps = [
        graph.command(Command::Until, &[read, oldest]),
        graph.command(Command::Poke, &[entry, packets]),
        graph.command(Command::Fence, &[]),
        graph.command(Command::Poke, &[doorbell, next]),
    ];
    Some(graph.apply(Op::Seq, &steps))
}

// SAFETY: the rules write the packets that `processor` decodes.
unsafe impl Backend for Simulated {
    fn name(&self) -> &str {
        "sim"
    }

    fn describe(&self, variant: Option<&str>) -> Result<Description> {
        let helpers = Helpers::new().with_function("push", push);
        let mut queues =
            QueueModel::new(PatternMatcher::parse_with("queue.rules", include_str!("queue.rules"), helpers)?);
        let has = |word: &str| variant.is_some_and(|variant| variant.contains(word));
        queues.order = if has("tasks") { Order::Tasks } else { Order::Barriers };
        queues.copy_queue = if has("tasks") { CopyQueue::External } else { CopyQueue::All };
        queues.handles_are_addresses = has("addresses");
        queues.peer_group = has("peer").then(|| "sim".into());
        Ok(Description::new("simulated", None, queues))
    }

    fn open(&self, variant: Option<&str>) -> Result<Arc<dyn Driver>> {
        Ok(Arc::new(SimulatedDriver(self.0.clone(), self.describe(variant)?)))
    }
}

impl Driver for SimulatedDriver {
    fn description(&self) -> Description {
        self.1.clone()
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        if self.0.bytes_in_use.load(SeqCst) + bytes > CAPACITY {
            return Err(Error::new(ErrorKind::OutOfMemory, "the simulated memory is full"));
        }
        self.0.bytes_in_use.fetch_add(bytes, SeqCst);
        self.0.allocations.fetch_add(1, SeqCst);
        Ok(Box::new(DeviceMemory(HostMemory::new(bytes)?, self.0.clone())))
    }

    fn load_unlowered(&self, graph: &Graph, kernel: Id) -> Result<Box<dyn Kernel>> {
        Ok(Box::new(processor::Loaded::new(graph, kernel)?))
    }

    fn open_queue(&self, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(processor::Processor::start(request, self.0.clone())))
    }
}

struct DeviceMemory(HostMemory, Arc<Panel>);

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        self.1.bytes_in_use.fetch_sub(self.0.bytes(), SeqCst);
    }
}

// SAFETY: it owns the host memory behind it.
unsafe impl Memory for DeviceMemory {
    fn handle(&self) -> u64 {
        self.0.handle()
    }

    fn bytes(&self) -> usize {
        self.0.bytes()
    }

    fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        self.1.largest_write.fetch_max(data.len(), SeqCst);
        // SAFETY: the library asks only for ranges inside the memory.
        unsafe { (self.handle() as *mut u8).add(offset).copy_from(data.as_ptr(), data.len()) };
        Ok(())
    }

    fn read(&self, offset: usize, data: &mut [u8]) -> Result<()> {
        // SAFETY: as above.
        unsafe { (self.handle() as *const u8).add(offset).copy_to(data.as_mut_ptr(), data.len()) };
        Ok(())
    }
}
