//! Tiles on matrix units (tensor cores), in the layouts that [`super::Warps::with_matrix_units`] describes.

use super::group::{Group, Point, Space, WARP};
use super::panels::{CHUNK, Panel};
use super::plan::Tiling;
use super::tiles::{Matmul, no_contraction};
use super::{Launch, Warps};
use crate::error::{Result, ensure};
use crate::uop::{Arg, AxisKind, DType, Id, Op};

/// One of an item's results.
pub(super) struct Fragment {
    /// Its index in a private local, and in one with an element for each of the item's two rows.
    pub index: Id,
    pub row_index: Id,
    /// Its place in the tile.
    pub row: Id,
    pub column: Id,
    /// Its point among the ranges of the columns.
    pub point: Point,
}

impl Group<'_, '_> {
    /// The index of a result of matrix units in a private local.
    pub fn fragment_index(&mut self, row: Id, column: Id, columns: u64) -> Id {
        let ((warp, row), (block, column)) = (self.divide(row, 16), self.divide(column, 8));
        let ((half, row), (pair, column)) = (self.divide(row, 8), self.divide(column, 2));
        let slots = columns / 2;
        self.sum(&[(warp, WARP * slots), (row, 4 * slots), (pair, slots), (block, 4), (half, 2), (column, 1)], 0)
    }

    /// The row that half `half` of an item's results lie in, and the first column of its pair in block `block`.
    pub fn fragment_position(&mut self, item: Id, half: Id, block: Id) -> (Id, Id) {
        let (warp, member) = self.divide(item, WARP);
        let (row, pair) = self.divide(member, 4);
        (self.sum(&[(warp, 16), (half, 8), (row, 1)], 0), self.sum(&[(block, 8), (pair, 2)], 0))
    }

    /// A phase over every fragment of a private local, which holds block `block` of the columns.
    pub fn over_results(
        &mut self,
        slots: u64,
        columns: &[Id],
        block: Id,
        statement: impl FnOnce(&mut Self, Fragment) -> Result<Id>,
    ) -> Result<Id> {
        let space = Space::widest(self.read(), columns, 2);
        let [eight, half, run] = [slots / 4, 2, 2 / space.lanes].map(|count| self.range(count, AxisKind::Unroll));
        let (item, lane) = (self.item(), self.range(space.lanes, AxisKind::Vector));
        let (row, column) = self.fragment_position(item, half, eight);
        let first_run = self.by(Op::FloorDiv, column, space.lanes);
        let position = self.sum(&[(block, 2 * slots / space.lanes), (first_run, 1), (run, 1)], 0);
        let (index, of_row) = (
            self.sum(&[(item, slots), (eight, 4), (half, 2), (run, 1), (lane, 1)], 0),
            self.sum(&[(item, 2), (half, 1)], 0),
        );
        let point = self.locate(&space, position, Some(lane));
        let column = self.sum(&[(column, 1), (run, 1), (lane, 1)], 0);
        let statement = statement(self, Fragment { index, row_index: of_row, row, column, point })?;
        Ok(self.end(&[statement], &[item, half, eight, run, lane]))
    }

    /// What matrix units read of an `f32` once this is added to its bits.
    fn as_tf32(&mut self, value: Id, carry: i64) -> Id {
        let graph = self.graph();
        let mut bits = graph.node(Op::Bitcast, DType::U32, &[value], Arg::None);
        if carry != 0 {
            bits = graph.apply_int(Op::Add, bits, carry);
        }
        let kept = graph.apply_int(Op::And, bits, Warps::TF32_BITS);
        graph.node(Op::Bitcast, DType::F32, &[kept], Arg::None)
    }

    /// The nearest TF32. Matrix units would round toward zero, and so shrink every sum.
    pub fn rounded_to_tf32(&mut self, value: Id) -> Id {
        let (nearest, graph) = (self.as_tf32(value, i64::from(!Warps::TF32_BITS / 2 + 1)), self.graph());
        let (is_number, nan) = (graph.apply(Op::Eq, &[value, value]), graph.float(DType::F32, f64::NAN));
        graph.apply(Op::Where, &[is_number, nearest, nan])
    }

    /// The phase that sets private results to a product, or adds it to them. `left` loads a row and a point of the depth.
    pub fn multiply(
        &mut self,
        results: Id,
        adds: bool,
        left: impl FnOnce(&mut Self, Id, Id) -> Id,
        right: (&Panel, Id, Id),
    ) -> Id {
        let (panel, memory, stage) = right;
        let [row, column, deep] =
            [self.items / 2, panel.width, panel.depth].map(|count| self.range(count, AxisKind::Matrix));
        let (dtype, left, index) =
            (self.read().dtype(results), left(self, row, deep), self.panel_index(panel, stage, column, deep));
        let factors = [left, self.load(memory, index, 1)].map(|factor| match self.read().dtype(factor) {
            DType::F32 => self.as_tf32(factor, 0),
            _ => self.graph().cast(factor, dtype),
        });
        let (term, index) =
            (self.apply(Op::Mul, factors[0], factors[1]), self.fragment_index(row, column, panel.width));
        let (mut sum, earlier) = (self.graph().reduce(Op::Add, term, &[deep]), self.load(results, index, 1));
        if adds {
            sum = self.apply(Op::Add, earlier, sum);
        }
        let store = self.store(results, index, sum, &[]);
        self.end(&[store], &[row, column])
    }

    pub fn check_matrix_units(&self, tiling: Tiling) -> Result<()> {
        ensure!(self.scheduler.target().has_matrix_units(), Schedule, "the target has no matrix units");
        let fits = (64..=256).contains(&tiling.rows)
            && (16..=256).contains(&tiling.columns)
            && tiling.rows * tiling.columns <= 1 << 15;
        ensure!(fits, Schedule, "matrix units take 64 to 256 rows, 16 to 256 columns, and 32768 results");
        Ok(())
    }

    pub fn tile_on_matrix_units(&mut self, nest: &Launch, tiling: Tiling) -> Result<Id> {
        self.check_matrix_units(tiling)?;
        let found = Matmul::of(self.read(), nest).ok_or_else(no_contraction)?;
        let tile = self.start_tile(
            &found,
            found.matrix_factors(self.read(), self.scheduler.target()).ok_or_else(no_contraction)?,
            tiling,
            true,
        )?;
        let (results, cleared) = self.zeros(self.read().dtype(found.reduce), tiling.columns / 2);
        let steps = self.pipeline(&tile.sources(), tiling, tile.steps, |group, step, stage, memories| {
            let left = |group: &mut Self, row: Id, deep: Id| {
                let index = group.panel_index(&tile.panels[0], stage, row, deep);
                group.load(memories[0], index, 1)
            };
            let results = group.after(results, &[cleared, step]);
            Ok([vec![group.multiply(results, true, left, (&tile.panels[1], memories[1], stage))], Vec::new()])
        })?;
        let results = self.after(results, &[cleared, steps]);
        let (stored, staging, pitch) =
            (self.read().sources(nest.store)[2], tile.panels[1].memory, tiling.columns + CHUNK / 2);
        // An item's own results are too few in a row for wide stores, so they go through a panel that is idle by now.
        let is_staged =
            self.read().dtype(stored) == self.read().dtype(staging) && self.read().size(staging) >= tiling.rows * pitch;
        let staging = self.after(staging, &[steps]);
        let phase = self.over_results(tiling.columns / 2, &found.sides[1], tile.position[1], |group, fragment| {
            let (value, row) = (
                group.load(results, fragment.index, 1),
                group.sum(&[(tile.position[0], tiling.rows), (fragment.row, 1)], 0),
            );
            let point = group.locate(&Space::new(&found.sides[0], 1), row, None).and(&fragment.point).and(&tile.batch);
            if !is_staged {
                return group.store_at(nest.store, &point, &[(found.reduce, value)]);
            }
            let value = group.graph().replace(stored, &[(found.reduce, value)]);
            let (value, index) =
                (group.at(value, &point)?, group.sum(&[(fragment.row, pitch), (fragment.column, 1)], 0));
            Ok(group.store(staging, index, value, &[]))
        })?;
        if !is_staged {
            return self.finish(phase);
        }
        let (staged, lanes) =
            (self.after(staging, &[phase]), Space::widest(self.read(), &found.sides[1], CHUNK / 2).lanes);
        self.store_from_shared(nest, &found, &tile, (stored, staged), [1, pitch, lanes])
    }
}
