//! The conformance suite: holds a device against the reference evaluator. It needs no files.
//!
//! ```
//! let device = uopc::Device::open("cpu")?;
//! let report = uopc::conform::Suite::new().with_filter("queue/").run(&device);
//! assert!(report.conforms(), "{report}");
//! # Ok::<(), uopc::Error>(())
//! ```

mod batch;
mod loops;
mod ops;
mod queues;
mod report;
mod values;

use std::num::NonZero;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};

pub use report::{Conformance, Outcome, Report};

use crate::exec::{CompileOptions, Device};

/// Which cases to run, and how.
#[derive(Clone, Default)]
pub struct Suite {
    filter: String,
    options: CompileOptions,
    progress: Option<Arc<dyn Fn(usize, usize) + Send + Sync>>,
}

enum Job {
    Kernel(batch::Batch),
    Queue(queues::Scenario),
}

impl Suite {
    /// Every case, with the usual options.
    pub fn new() -> Self {
        Self::default()
    }

    /// Only the cases whose names hold this text, such as `f32x4/`, `/shl` or `queue/`.
    #[must_use]
    pub fn with_filter(self, filter: impl Into<String>) -> Self {
        Self { filter: filter.into(), ..self }
    }

    /// Compiles the device's programs with these options.
    #[must_use]
    pub fn with_options(self, options: CompileOptions) -> Self {
        Self { options, ..self }
    }

    /// Tells `progress` how many programs have been run, and how many there are.
    #[must_use]
    pub fn with_progress(self, progress: impl Fn(usize, usize) + Send + Sync + 'static) -> Self {
        Self { progress: Some(Arc::new(progress)), ..self }
    }

    /// Runs the cases, from one thread for each processor.
    pub fn run(&self, device: &Device) -> Report {
        let jobs = self.jobs(device);
        let results: Vec<OnceLock<Vec<Outcome>>> = jobs.iter().map(|_| OnceLock::new()).collect();
        let (next, done) = (AtomicUsize::new(0), AtomicUsize::new(0));
        let work = || {
            loop {
                let position = next.fetch_add(1, Relaxed);
                let Some(job) = jobs.get(position) else { break };
                results[position].get_or_init(|| match job {
                    Job::Kernel(batch) => batch.run(device, &self.options),
                    Job::Queue(scenario) => vec![scenario.run(device, &self.options)],
                });
                let done = done.fetch_add(1, Relaxed) + 1;
                self.progress.iter().for_each(|progress| progress(done, jobs.len()));
            }
        };
        std::thread::scope(|scope| {
            for _ in 1..std::thread::available_parallelism().map_or(1, NonZero::get) {
                // The calling thread does the share of one that cannot be started.
                _ = std::thread::Builder::new().spawn_scoped(scope, work);
            }
            work();
        });
        Report::new(device.name(), results.into_iter().filter_map(OnceLock::into_inner).flatten().collect())
    }

    fn jobs(&self, device: &Device) -> Vec<Job> {
        let vector_bytes = device.target().map_or(0, |target| target.vector_bytes());
        let batches = ops::batches(vector_bytes).into_iter().chain(loops::batches());
        let kernels = batches.filter_map(|batch| batch.filtered(&self.filter)).map(Job::Kernel);
        let scenarios = queues::SCENARIOS.iter().filter(|scenario| scenario.name.contains(&self.filter));
        scenarios.copied().map(Job::Queue).chain(kernels).collect()
    }
}

impl std::fmt::Debug for Suite {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Suite").field("filter", &self.filter).finish_non_exhaustive()
    }
}

/// The text of each program that tests kernels on a target with such vectors.
#[cfg(any(feature = "cli", all(test, feature = "x86")))]
pub(crate) fn kernel_programs(vector_bytes: u64) -> impl Iterator<Item = String> {
    ops::batches(vector_bytes).into_iter().chain(loops::batches()).map(|batch| batch.text(&batch.cases))
}

/// Runs every case on a device.
pub fn run(device: &Device) -> Report {
    Suite::new().run(device)
}
