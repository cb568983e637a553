//! Schedules: the steps, their application, and the heuristics that pick them.

mod axes;
mod hoisted;
mod lanes;
mod nests;
mod prefetch;
mod register_tiles;
mod scheduled;
mod scheduler;
mod staging;
mod step;
mod tails;
mod threads;
mod work_groups;

pub(super) use hoisted::extract_hoisted;
pub use scheduled::Scheduled;
pub use scheduler::Scheduler;
pub use step::{Dimension, Schedule, Site, Step, Tail};
pub use work_groups::{GroupPlan, MatrixUnit, Warps};

use crate::error::Result;

impl Scheduler<'_> {
    /// The built-in heuristic: work groups where the target has them, and vectors and threads elsewhere. A kernel that
    /// has marked axes, vectors or several stores already was scheduled by hand, and is left as it is.
    pub fn by_default(&mut self) -> Result<()> {
        match self.unscheduled_nests().split_last() {
            None => Ok(()),
            Some((&root, _)) if self.target().work_group_items() > 1 => self.for_work_groups(root),
            Some((&root, stages)) => self.for_cores(root, stages),
        }
    }
}
