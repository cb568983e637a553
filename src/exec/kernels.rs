//! Compiles a program's kernels, side by side and through the disk cache.
#![allow(unsafe_code)]

use std::sync::{Arc, Mutex};

use hashbrown::HashMap;

use super::cache::{Entry, KernelCache, cache_dir};
use super::compile::Devices;
use super::{CompileOptions, Compiler, Kernel, lock};
use crate::encode::Encoded;
use crate::error::{Result, bail};
use crate::threads::side_by_side;
use crate::uop::{Arg, Code, Graph, Id, Op};

pub(super) type FindCompiler<'a> = &'a dyn Fn(&str) -> Result<Option<Arc<dyn Compiler>>>;

/// One distinct kernel.
pub(super) struct Job<'a> {
    pub device: &'a str,
    graph: &'a Graph,
    callee: Id,
    /// For a kernel that is lowered: its source, its compiler and that one's identity.
    pub source: Option<(&'a Code, Arc<dyn Compiler>, String)>,
}

/// The distinct kernels, and which of them each command buffer uses, in its order.
pub(super) fn gather<'a>(buffers: &'a [Encoded], find: FindCompiler) -> Result<(Vec<Job<'a>>, Vec<Vec<usize>>)> {
    let (mut jobs, mut known, mut compilers) = (Vec::new(), HashMap::new(), HashMap::new());
    let mut uses = vec![Vec::new(); buffers.len()];
    for (encoded, uses) in buffers.iter().zip(&mut uses) {
        let graph = encoded.rewritten.graph();
        for (kernel, &callee) in encoded.buffer.kernels.iter().zip(&encoded.callees) {
            let device = encoded.buffer.queues[kernel.queue].device.as_str();
            let (mut position, mut source) = (jobs.len(), None);
            if let Arg::Code(code) = graph.arg(callee) {
                position = *known.entry((device, &code.name, &code.source, &code.needs)).or_insert(position);
                if !compilers.contains_key(device) {
                    let Some(compiler) = find(device)? else {
                        bail!(Unsupported, "device {device} cannot run source code")
                    };
                    compilers.insert(device, (compiler.identity()?, compiler));
                }
                source =
                    compilers.get(device).map(|(identity, compiler)| (&**code, compiler.clone(), identity.clone()));
            }
            if position == jobs.len() {
                jobs.push(Job { device, graph, callee, source });
            }
            uses.push(position);
        }
    }
    Ok((jobs, uses))
}

/// Jobs after a failed one are skipped, so the error is always that of the first to fail.
pub(super) fn run_all<T: Send>(
    jobs: &[Job],
    options: &CompileOptions,
    work: impl Fn(&Job) -> Result<T> + Sync,
) -> Result<Vec<T>> {
    let (done, failed) = (Mutex::new(0), Mutex::new(usize::MAX));
    let run = |position: usize, job: &Job| {
        let wanted = position < *lock(&failed);
        let outcome = wanted.then(|| work(job))?;
        if outcome.is_err() {
            let mut failed = lock(&failed);
            *failed = position.min(*failed);
        } else if let Some(progress) = &options.progress {
            let mut done = lock(&done);
            *done += 1;
            progress(*done, jobs.len());
        }
        let kernel = job.graph.fingerprint(job.callee);
        Some(outcome.map_err(|error| error.context(format!("kernel {:?}", job.name())).about(kernel)))
    };
    side_by_side(jobs, run).into_iter().flatten().collect()
}

/// The loaded kernels of each command buffer, in its order.
pub(super) fn load_all(
    buffers: &[Encoded],
    devices: &Devices,
    options: &CompileOptions,
) -> Result<Vec<Vec<Arc<dyn Kernel>>>> {
    let (jobs, uses) = gather(buffers, &|name| Ok(devices.get(name)?.driver().compiler()))?;
    let loaded = run_all(&jobs, options, |job| {
        let driver = devices.get(job.device)?.driver();
        let kernel = match job.source {
            // SAFETY: the source was rendered by the lowering, or the caller has allowed raw code; a cached binary has
            // passed the checksum over that source.
            Some(_) => job.compile(options, |binary| unsafe { driver.load(job.name(), binary) }),
            None => driver.load_unlowered(job.graph, job.callee),
        };
        kernel.map(Arc::<dyn Kernel>::from)
    })?;
    Ok(uses.iter().map(|uses| uses.iter().map(|&position| loaded[position].clone()).collect()).collect())
}

/// The device and the [limit](Kernel::most_items) of each kernel that cannot have the items of its launches.
pub(super) fn too_large<'a>(
    encoded: &'a Encoded,
    loaded: &'a [Arc<dyn Kernel>],
) -> impl Iterator<Item = (&'a str, u64)> {
    let (graph, buffer) = (encoded.rewritten.graph(), &encoded.buffer);
    buffer.kernels.iter().zip(&encoded.callees).zip(loaded).filter_map(move |((kernel, &callee), loaded)| {
        let sizes = graph.sources(callee).get(3..6).filter(|_| graph.op(callee) == Op::Code)?;
        let items = sizes.iter().filter_map(|&size| graph.const_bits(size)).fold(1, u64::saturating_mul);
        (items > loaded.most_items()).then(|| (buffer.queues[kernel.queue].device.as_str(), loaded.most_items()))
    })
}

impl Job<'_> {
    pub fn name(&self) -> &str {
        self.graph.name(self.callee).unwrap_or_default()
    }

    /// What `accept` makes of the binary. A cached one that it refuses is compiled again.
    pub fn compile<T>(&self, options: &CompileOptions, accept: impl Fn(&[u8]) -> Result<T>) -> Result<T> {
        let Some((code, compiler, identity)) = &self.source else {
            bail!(Unsupported, "device {} has no binaries", self.device)
        };
        let folder = options.cache.then(|| options.cache_dir.clone().or_else(cache_dir)).flatten();
        let cache = folder.filter(|_| !identity.is_empty()).map(|folder| KernelCache::open(&folder)).transpose()?;
        // A binary may hold what its launch needs.
        let entry = cache.map(|cache| cache.entry(&format!("{identity}\n{:?}", code.needs), &code.source));
        if let Some(Ok(accepted)) = entry.as_ref().and_then(Entry::read).map(|binary| accept(&binary)) {
            return Ok(accepted);
        }
        let binary = compiler.compile(code).map_err(|error| options.lowering().blame_spellings(error))?;
        let accepted = accept(&binary)?;
        if let Some(entry) = entry {
            entry.write(&binary);
        }
        Ok(accepted)
    }
}
