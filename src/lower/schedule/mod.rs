//! Schedules: the steps, their application, and the heuristics that pick them.

mod any_loops;
mod axes;
mod block_dots;
mod dot_products;
mod dot_tiles;
mod hoisted;
mod lanes;
mod nests;
mod packed_lanes;
mod point;
mod prefetch;
mod register_tiles;
mod scheduled;
mod scheduler;
mod short_rows;
mod staging;
mod step;
mod tails;
mod threads;
mod unit_tiles;
mod work_groups;

pub(super) use hoisted::extract_hoisted;
pub use scheduled::Scheduled;
pub use scheduler::Scheduler;
pub(crate) use short_rows::LONGEST_ACROSS;
pub use step::{Dimension, Schedule, Site, Step, Tail};
pub use work_groups::{GroupPlan, MatrixUnit, Warps};

use super::analysis::is_plain;
use crate::error::Result;

impl Scheduler<'_> {
    /// The built-in heuristic: declared ops for the products that they fit, or else work groups where the target has
    /// them, and vectors and threads elsewhere. A kernel that has marked axes or vectors already was scheduled by hand,
    /// and is left as it is.
    pub fn by_default(&mut self) -> Result<()> {
        if self.for_units() {
            return Ok(());
        }
        let nests = self.nests_where(is_plain);
        let Some((&root, stages)) = nests.split_last() else { return self.for_any_loops() };
        let start = self.checkpoint();
        let has_groups = self.target().work_group_items() > 1;
        let Err(refusal) = (if has_groups { self.for_work_groups(root) } else { self.for_cores(root, stages) }) else {
            return Ok(());
        };
        self.refuse(refusal);
        if has_groups {
            self.restore(start);
            return self.for_any_loops();
        }
        self.spread_over_threads(root)
    }
}
