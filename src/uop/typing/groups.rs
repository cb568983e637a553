//! The typing rules of what a work group does together, and of generic ops.

use super::{Candidate, Checked, is_value};
use crate::uop::declared::{Generic, Operand};
use crate::uop::{Arg, AxisKind, DType, Id, Layout, Op, Scalar, Space, limits};

impl Candidate<'_> {
    fn open_items(&self, id: Id) -> usize {
        let is_item = |&&range: &&Id| self.graph.axis(range).is_some_and(|(_, kind)| kind == AxisKind::Item);
        self.graph.open_ranges(id).iter().filter(is_item).count()
    }

    /// Without its item's range, an access to registers would be hoisted out of that item's code.
    pub(super) fn check_owner(&self, memory: Id) -> Checked {
        let is_owned = self.graph.space(memory) != Some(Space::Registers) || self.open_items(memory) == 1;
        require!(is_owned, "registers are an item's own, so they are reached through `after(local, item)`");
        Ok(())
    }

    pub(super) fn require_outside_items(&self) -> Checked {
        let is_outside = self.sources.iter().all(|&source| self.open_items(source) == 0);
        require!(is_outside, "it belongs to the whole group, so it cannot vary with an item");
        Ok(())
    }

    fn require_indices(&self, sources: &[Id]) -> Checked {
        self.require_values(sources)?;
        require!(sources.iter().all(|&source| self.graph.dtype(source) == DType::INDEX), "it needs indices");
        Ok(())
    }

    fn require_earlier(&self, sources: &[Id]) -> Checked {
        let runs = |&source: &Id| self.graph.op(source).is_statement() || is_value(self.graph, source);
        require!(sources.iter().all(runs), "it must follow statements, values or ranges");
        Ok(())
    }

    fn layout(&self, position: usize) -> Result<&Layout, String> {
        self.graph.layout(self.sources[position]).ok_or_else(|| format!("source {position} must be a tile.view"))
    }

    pub(super) fn check_group(&self) -> Checked {
        let Self { graph, op, sources, arg, .. } = *self;
        if op != Op::Shuffle {
            self.require_outside_items()?;
        }
        match (op, arg) {
            (Op::Shuffle, _) => {
                require!(graph.op(sources[0]).is_memory(), "it needs a local to access");
                require!(graph.space(sources[0]) == Some(Space::Registers), "it reads a local in registers");
                require!(self.dtype.scalar() == self.of(0).scalar(), "the local holds {}", self.of(0));
                self.check_owner(sources[0]).and(self.require_indices(&sources[1..]))
            }
            (_, Arg::Layout(layout)) => {
                let is_local = graph.op(sources[0]).is_memory() && graph.op(graph.storage(sources[0])) == Op::Local;
                require!(is_local, "a tile lies in a local");
                let fits = layout.bases().count() <= limits::TILE_ELEMENTS.ilog2() as usize;
                require!(
                    fits && layout.span() <= limits::TILE_ELEMENTS,
                    "a tile has at most {} elements",
                    limits::TILE_ELEMENTS
                );
                let [sides, whole] = [layout.sides(), layout.whole_sides()];
                let is_most = (0..2).all(|axis| (whole[axis] / 2 + 1..=whole[axis]).contains(&sides[axis]));
                require!(is_most, "each side must be more than half of what its bits give, and at most that");
                require!(layout.is_injective(), "two of its elements have one position");
                self.require_indices(&sources[1..])
            }
            (_, Arg::Matrix(matrix)) => {
                require!(graph.op(sources[0]).is_memory(), "it needs a param or a local to access");
                require!(graph.space(sources[0]) != Some(Space::Registers), "a box cannot lie in registers");
                let fits = [matrix.rows, matrix.columns, matrix.pitch].iter().all(|&side| side <= limits::ELEMENTS);
                require!(fits, "its sides are past the limit of {} elements", limits::ELEMENTS);
                self.require_indices(&sources[1..])
            }
            (Op::TileCopy, _) => {
                let is_box = graph.op(sources[1]) == Op::TileBox;
                let sides = self.layout(0)?.sides();
                require!(is_box || self.layout(1)?.sides() == sides, "both tiles must have one shape");
                require!(self.of(0) == self.of(1), "both must hold one dtype");
                require!(graph.storage(sources[0]) != graph.storage(sources[1]), "both lie in one local");
                Ok(())
            }
            (Op::Mma, _) => self.check_mma(),
            (Op::Async, _) => {
                require!(graph.op(sources[0]).is_statement(), "it must run a statement");
                Ok(())
            }
            (Op::Wait, _) => {
                require!(self.of(0) == DType::INDEX, "it needs the number of batches that may go on");
                require!(graph.const_int(sources[0]).is_some_and(|count| count >= 0), "that number is a constant");
                self.require_earlier(&sources[1..])
            }
            _ => self.require_earlier(sources),
        }
    }

    fn check_mma(&self) -> Checked {
        let ([rows, columns], left, right) =
            (self.layout(0)?.sides(), self.layout(1)?.sides(), self.layout(2)?.sides());
        require!(left[0] == rows && right == [columns, left[1]], "its tiles must be M by N, M by K and N by K");
        let fits = match [0, 1, 2].map(|position| self.of(position).scalar()) {
            [Scalar::F32, a @ (Scalar::F16 | Scalar::BF16 | Scalar::F32), b] => a == b,
            [Scalar::F32, a, b] => a.is_fp8() && b.is_fp8(),
            [Scalar::I32, Scalar::I8 | Scalar::U8, Scalar::I8 | Scalar::U8] => true,
            _ => false,
        };
        require!(fits, "it multiplies fp8, f16, bf16 or f32 into f32, or bytes into i32");
        let storage = [0, 1, 2].map(|position| self.graph.storage(self.sources[position]));
        require!(!storage[1..].contains(&storage[0]), "the results lie in the local of a factor");
        require!(
            self.graph.op(self.sources[3]) == Op::Const && self.of(3) == DType::BOOL,
            "it needs true or false last"
        );
        Ok(())
    }

    pub(super) fn check_generic(&self, name: &str, generic: &Generic) -> Checked {
        let (graph, count) = (self.graph, generic.operands.len());
        let has_all = self.sources.len() == count || generic.has_rest && self.sources.len() > count;
        require!(has_all, "`{name}` takes {count} sources, not {}", self.sources.len());
        let operands = generic.operands.iter().zip(&generic.elements);
        for (((&operand, element), &source), own) in operands.zip(self.sources).zip(&generic.names) {
            let (op, dtype, is_value) = (graph.op(source), graph.dtype(source), is_value(graph, source));
            let fits = match operand {
                Operand::Value => is_value,
                Operand::Of(stated) if generic.is_op && op.is_memory() => stated == dtype,
                Operand::Of(stated) => is_value && (stated == dtype || stated == dtype.with_lanes(1)),
                Operand::Like(position) => is_value && dtype == self.of(position),
                Operand::Memory(_) => op.is_memory() || matches!(op, Op::Tile | Op::TileBox),
                Operand::Statement => op.is_statement(),
            };
            require!(fits && element.is_none_or(|element| element == dtype), "this does not fit `{own}` of `{name}`");
        }
        self.require_earlier(&self.sources[count..])
    }
}
