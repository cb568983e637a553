//! The driver that every route shares: memory, and for each instance a queue over a thread pool.
#![allow(unsafe_code)]

use std::num::NonZero;
use std::sync::{Arc, LazyLock, Mutex};

use super::compiler::ThroughC;
use super::pool::{KernelFn, Pool};
use super::route::Route;
use super::{binary, features};
use crate::backends::choice::best_route;
use crate::encode::QueueModel;
use crate::error::{Result, ensure};
use crate::exec::kit::lock;
use crate::exec::{
    Backend, Compiler, Description, Driver, HostMemory, HostQueue, Kernel, Memory, Queue, QueueRequest,
    with_standard_floats,
};
use crate::rewrite::PatternMatcher;

static RULES: LazyLock<Result<PatternMatcher>> =
    LazyLock::new(|| Ok(PatternMatcher::parse("cpu/queue.rules", include_str!("queue.rules"))? + HostQueue::rules()?));

type Spread = dyn Fn(usize, &(dyn Fn(usize) + Sync)) + Send + Sync;
type Choose = dyn Fn(Option<&str>) -> Result<(Description, Arc<dyn Route>)> + Send + Sync;
type Allocate = dyn Fn(usize) -> Result<Box<dyn Memory>> + Send + Sync;

/// How many parts a launch is cut into for each thread of a caller's pool.
const PARTS_PER_THREAD: usize = 4;

/// The backend of device `cpu`, which makes machine code in the best way that the host has.
///
/// Register one that is set up otherwise in place of the built-in one.
#[derive(Clone)]
pub struct Cpu {
    name: &'static str,
    /// Behind a pointer, so that a program that only replays links neither the lowering nor the rules.
    choose: Option<Arc<Choose>>,
    spread: Option<Arc<Spread>>,
    allocate: Option<Arc<Allocate>>,
}

impl Cpu {
    /// The built-in one.
    pub fn new() -> Self {
        Self::replay_only().choosing(best_route)
    }

    /// One that can load an [`crate::exec::Image`], but compile nothing.
    pub fn replay_only() -> Self {
        Self { name: "cpu", choose: None, spread: None, allocate: None }
    }

    /// The backend of this name, which always takes this route.
    pub fn through(name: &'static str, route: impl Route + 'static) -> Self {
        let route: Arc<dyn Route> = Arc::new(route);
        Self { name, ..Self::replay_only() }.choosing(move |_| route.clone())
    }

    /// Renders C, and builds it with this command, which may have arguments of its own.
    #[must_use]
    pub fn with_compiler(self, command: impl Into<String>) -> Self {
        let route: Arc<dyn Route> = Arc::new(ThroughC { command: Some(command.into()) });
        self.choosing(move |_| route.clone())
    }

    fn choosing(self, route: impl Fn(Option<&str>) -> Arc<dyn Route> + Send + Sync + 'static) -> Self {
        let choose = move |variant: Option<&str>| {
            let route = route(variant);
            let target = route.target(variant)?;
            let (bytes, threads, way) = (target.vector_bytes(), processors(), route.summary());
            let summary = format!("this processor, with {bytes}-byte vectors and {threads} threads, through {way}");
            Ok((Description::new(summary, Some(target), QueueModel::on_host(RULES.clone()?)), route))
        };
        Self { choose: Some(Arc::new(choose)), ..self }
    }

    fn chosen(&self, variant: Option<&str>) -> Result<(Description, Option<Arc<dyn Route>>)> {
        let Some(choose) = &self.choose else {
            let queues = QueueModel::on_host(PatternMatcher::default());
            return Ok((Description::new("this processor, for images only", None, queues), None));
        };
        choose(variant).map(|(description, route)| (description, Some(route)))
    }

    /// Starts no threads for kernels. `spread(count, part)` must call `part` once with each number below `count`, in
    /// any order and on any threads that have 768 KiB of stack to spare. It must not panic.
    #[must_use]
    pub fn with_thread_pool(self, spread: impl Fn(usize, &(dyn Fn(usize) + Sync)) + Send + Sync + 'static) -> Self {
        Self { spread: Some(Arc::new(spread)), ..self }
    }

    /// Gets the memory of buffers and temporaries from `allocate(bytes)`. Its handle must be its address on the host,
    /// and a multiple of 8; a multiple of 64 is faster.
    #[must_use]
    pub fn with_allocator(self, allocate: impl Fn(usize) -> Result<Box<dyn Memory>> + Send + Sync + 'static) -> Self {
        Self { allocate: Some(Arc::new(allocate)), ..self }
    }
}

impl Default for Cpu {
    fn default() -> Self {
        Self::new()
    }
}

// SAFETY: the rules fit `KernelFn` and `run_tasks`, and the lowering keeps kernels inside their buffers.
unsafe impl Backend for Cpu {
    fn name(&self) -> &str {
        self.name
    }

    fn describe(&self, variant: Option<&str>) -> Result<Description> {
        Ok(self.chosen(variant)?.0)
    }

    /// An open device builds for this processor whatever its variant, which then only picks the schedules.
    fn image_compiler(&self, variant: Option<&str>) -> Result<Option<Arc<dyn Compiler>>> {
        self.chosen(variant)?.1.map(|route| route.compiler(variant)).transpose()
    }

    fn open(&self, variant: Option<&str>) -> Result<Arc<dyn Driver>> {
        let (description, route) = self.chosen(variant)?;
        Ok(Arc::new(CpuDriver {
            backend: self.clone(),
            description,
            compiler: route.as_ref().map(|route| route.compiler(None)).transpose()?,
            processors: processors(),
            pools: Mutex::default(),
        }))
    }
}

fn processors() -> usize {
    std::thread::available_parallelism().map_or(1, NonZero::get)
}

struct CpuDriver {
    backend: Cpu,
    description: Description,
    compiler: Option<Arc<dyn Compiler>>,
    processors: usize,
    /// One for each number of threads that was asked for.
    pools: Mutex<Vec<Arc<Pool>>>,
}

impl Driver for CpuDriver {
    fn description(&self) -> Description {
        self.description.clone()
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        let Some(allocate) = &self.backend.allocate else { return Ok(Box::new(HostMemory::new(bytes)?)) };
        let memory = allocate(bytes)?;
        let address = memory.host().map(|start| start.as_ptr() as u64);
        let fits = memory.bytes() >= bytes && address == Some(memory.handle()) && memory.handle().is_multiple_of(8);
        ensure!(fits, Device, "the allocator gave memory that is too small, unaligned or not on the host");
        Ok(memory)
    }

    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        self.compiler.clone()
    }

    fn check_requirements(&self, requirements: &str) -> Result<()> {
        features::check(requirements)
    }

    unsafe fn load(&self, name: &str, binary: &[u8]) -> Result<Box<dyn Kernel>> {
        // SAFETY: the caller vouches for the binary.
        unsafe { binary::load(name, binary) }
    }

    fn open_queue(&self, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        let threads = request.threads.unwrap_or(self.processors).clamp(1, Pool::MOST_THREADS);
        if let Some(spread) = self.backend.spread.clone() {
            let symbols = [("run_tasks", spread_tasks as *const () as u64)];
            return Ok(Arc::new(HostQueue::new(request, (spread, threads), &symbols)));
        }
        let mut pools = lock(&self.pools);
        let pool = pools.iter().find(|pool| pool.threads() == threads).cloned().unwrap_or_else(|| {
            pools.push(Arc::new(Pool::new(threads)));
            pools[pools.len() - 1].clone()
        });
        Ok(Arc::new(HostQueue::new(request, pool, &[("run_tasks", run_tasks as *const () as u64)])))
    }
}

unsafe extern "C" fn run_tasks(queue: &HostQueue<Arc<Pool>>, kernel: KernelFn, arguments: *const u64, tasks: i64) {
    // SAFETY: the rule passes a launch's kernel, arguments and count.
    unsafe { queue.state.run(kernel, arguments, tasks) }
}

unsafe extern "C" fn spread_tasks(
    queue: &HostQueue<(Arc<Spread>, usize)>,
    kernel: KernelFn,
    arguments: usize,
    tasks: i64,
) {
    let (spread, threads) = &queue.state;
    let parts = tasks.clamp(0, if *threads == 1 { 1 } else { (threads * PARTS_PER_THREAD) as i64 });
    let edge = |part: usize| (i128::from(tasks) * (part as i128).min(parts.into()) / i128::from(parts)) as i64;
    // SAFETY: the rule passes a launch's kernel and arguments, and the range lies within its tasks.
    let part = |part: usize| unsafe { kernel(arguments as *const u64, edge(part), edge(part.saturating_add(1))) };
    match parts {
        0 => {}
        1 => part(0),
        _ => spread(parts as usize, &|number| with_standard_floats(|| part(number))),
    }
}
