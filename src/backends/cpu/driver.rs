//! Loads kernels as shared libraries, and gives each instance a queue over a thread pool.
#![allow(unsafe_code)]

use std::ffi::OsStr;
use std::io::Write;
use std::num::NonZero;
use std::path::Path;
use std::sync::{Arc, LazyLock, Mutex, PoisonError};

use libloading::Library;

use super::compiler::SystemCompiler;
use super::features;
use super::pool::{KernelFn, Pool};
use crate::encode::QueueModel;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::exec::{
    Backend, Compiler, Description, Driver, HostMemory, HostQueue, Kernel, Memory, Queue, QueueRequest, cache_dir,
};
use crate::rewrite::PatternMatcher;

static RULES: LazyLock<Result<PatternMatcher>> =
    LazyLock::new(|| Ok(PatternMatcher::parse("cpu/queue.rules", include_str!("queue.rules"))? + HostQueue::rules()?));

type Spread = dyn Fn(usize, &(dyn Fn(usize) + Sync)) + Send + Sync;
type Allocate = dyn Fn(usize) -> Result<Box<dyn Memory>> + Send + Sync;

/// How many parts a launch is cut into for each thread of a caller's pool.
const PARTS_PER_THREAD: usize = 4;

/// The backend of device `cpu`. Its kernels are C, built by `CC` or else by `cc`.
///
/// Register one that is set up otherwise in place of the built-in one.
#[derive(Clone)]
pub struct Cpu {
    /// A pointer, so that a program that only replays links neither the lowering nor the rules.
    describe: fn(Option<&str>) -> Result<Description>,
    compiler: Option<String>,
    spread: Option<Arc<Spread>>,
    allocate: Option<Arc<Allocate>>,
}

impl Cpu {
    /// The built-in one.
    pub fn new() -> Self {
        Self { describe, ..Self::replay_only() }
    }

    /// One that can load an [`crate::exec::Image`], but compile nothing.
    pub fn replay_only() -> Self {
        let describe = |_: Option<&str>| {
            Ok(Description::new(
                "this processor, for images only",
                None,
                QueueModel::on_host(PatternMatcher::default()),
            ))
        };
        Self { describe, compiler: None, spread: None, allocate: None }
    }

    /// Builds kernels with this command, which may have arguments of its own.
    #[must_use]
    pub fn with_compiler(self, command: impl Into<String>) -> Self {
        Self { compiler: Some(command.into()), ..self }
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

fn describe(variant: Option<&str>) -> Result<Description> {
    let target = variant.map_or_else(|| Ok(super::target()), super::variant)?;
    let summary = format!("this processor, with {}-byte vectors and {} threads", target.vector_bytes(), processors());
    Ok(Description::new(summary, Some(target), QueueModel::on_host(RULES.clone()?)))
}

// SAFETY: the rules fit `KernelFn` and `run_tasks`, and the lowering keeps kernels inside their buffers.
unsafe impl Backend for Cpu {
    fn name(&self) -> &str {
        "cpu"
    }

    fn describe(&self, variant: Option<&str>) -> Result<Description> {
        (self.describe)(variant)
    }

    /// An open device builds for this processor whatever its variant, which then only picks the schedules.
    fn image_compiler(&self, variant: Option<&str>) -> Result<Option<Arc<dyn Compiler>>> {
        let extensions = variant.map(features::of_variant).transpose()?;
        Ok(Some(Arc::new(SystemCompiler::new(self.compiler.as_deref(), extensions))))
    }

    fn open(&self, variant: Option<&str>) -> Result<Arc<dyn Driver>> {
        Ok(Arc::new(CpuDriver {
            backend: self.clone(),
            description: self.describe(variant)?,
            compiler: Arc::new(SystemCompiler::new(self.compiler.as_deref(), None)),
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
    compiler: Arc<SystemCompiler>,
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
        Some(self.compiler.clone())
    }

    fn check_requirements(&self, requirements: &str) -> Result<()> {
        features::check(requirements)
    }

    /// Loads a private copy, so that nothing which happens to the cache reaches running code.
    unsafe fn load(&self, name: &str, binary: &[u8]) -> Result<Box<dyn Kernel>> {
        let keep = std::env::var_os("UOPC_KEEP_DIR").filter(|folder| !folder.is_empty());
        let first = keep.as_ref().map_or_else(std::env::temp_dir, Into::into);
        // SAFETY: the caller vouches for the binary.
        let load_in = |folder: &Path| unsafe { load_copy(folder, name, binary, keep.is_some()) };
        // The first may be mounted `noexec`.
        let loaded = load_in(&first).or_else(|error| cache_dir().and_then(|folder| load_in(&folder).ok()).ok_or(error));
        Ok(Box::new(loaded.map_err(|cause| Error::new(ErrorKind::Compile, format!("cannot load it: {cause}")))?))
    }

    fn open_queue(&self, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        let threads = request.threads.unwrap_or(self.processors).clamp(1, Pool::MOST_THREADS);
        if let Some(spread) = self.backend.spread.clone() {
            let symbols = [("run_tasks", spread_tasks as *const () as u64)];
            return Ok(Arc::new(HostQueue::new(request, (spread, threads), &symbols)));
        }
        let mut pools = self.pools.lock().unwrap_or_else(PoisonError::into_inner);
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
        _ => spread(parts as usize, &part),
    }
}

struct Loaded {
    entry: KernelFn,
    _library: Library,
}

impl Kernel for Loaded {
    fn handle(&self) -> u64 {
        self.entry as usize as u64
    }
}

unsafe fn load_copy(folder: &Path, name: &str, binary: &[u8], keep: bool) -> Result<Loaded, String> {
    let in_folder = |error: std::io::Error| format!("{}: {error}", folder.display());
    std::fs::create_dir_all(folder).map_err(in_folder)?;
    // The loader knows libraries by path, so no path may ever come twice.
    let mut builder = tempfile::Builder::new();
    builder.prefix("uopc-").suffix(".so").rand_bytes(16).disable_cleanup(keep);
    let mut file = builder.tempfile_in(folder).map_err(in_folder)?;
    file.write_all(binary).map_err(in_folder)?;
    let path = file.into_temp_path();
    let explain = |error: libloading::Error| match std::error::Error::source(&error) {
        Some(cause) => cause.to_string(),
        None => error.to_string(),
    };
    // SAFETY: the caller vouches for the binary, and so for the type of its entry point.
    unsafe {
        let library = Library::new(OsStr::new(&path)).map_err(explain)?;
        Ok(Loaded { entry: *library.get::<KernelFn>(name).map_err(explain)?, _library: library })
    }
}
