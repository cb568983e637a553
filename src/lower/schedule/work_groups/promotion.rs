//! Tensor cores keep only about 14 bits of a sum of fp8 products. So each step's sum starts from nothing, and is promoted:
//! added to the totals in `f32`.

use super::group::Group;
use super::panels::LINE;
use super::plan::Tiling;
use crate::error::{Result, ensure};
use crate::uop::{DType, Id, Op, Sources};

/// The columns whose sums fit the registers beside the totals.
const MOST_COLUMNS: u64 = 128;

impl Group<'_, '_> {
    /// The statements that add one step's product to the totals, once `before` has run.
    pub fn promoted(&mut self, totals: Id, before: &[Id], [left, right]: [Id; 2], tiling: Tiling) -> Result<Sources> {
        ensure!(tiling.depth == LINE, Schedule, "a step takes {LINE} terms of fp8");
        let columns = tiling.columns.min(MOST_COLUMNS);
        let (fragments, panel) = (self.fragments([tiling.rows, columns]), self.read().sources(right)[0]);
        let lines =
            self.scheduler.target().matrix_unit().map(|unit| unit.panel([columns, LINE], 1)).unwrap_or_default();
        let (sums, mut statements) = (self.registers(DType::F32, fragments.slots), Sources::new());
        for block in 0..tiling.columns / columns {
            let earlier = [before, statements.last().copied().as_slice()].concat();
            let [totals, free] = [totals, sums].map(|memory| self.after(memory, &earlier));
            let [start, first] = [columns * LINE, fragments.slots].map(|size| self.number(block * size));
            let tiles = [self.fragment_tile(free, &fragments), left, self.graph().tile(panel, start, lines.clone())];
            let (product, item) = (self.multiply(tiles, false), self.item());
            let (made, totals) = (self.after(sums, &[product]), self.of_item(totals, item));
            let (sum, total) = (self.own(made, item), self.load(totals, first, fragments.slots));
            let total = self.apply(Op::Add, total, sum);
            let store = self.store(totals, first, total, &[]);
            statements.extend([product, self.end(&[store], &[item])]);
        }
        Ok(statements)
    }
}
