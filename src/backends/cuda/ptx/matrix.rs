//! A nest of matrix axes as `wgmma` on Hopper, and as `ldmatrix` and `mma.sync` elsewhere.
//!
//! The nest says in plain loops what it computes. Its indices must be those that [`crate::lower::Warps`] describes.

use super::emitter::Class::{Double, Predicate, Word};
use super::emitter::{Lanes, Operand, braced, emit, pure};
use super::layout::{Layout, Place, WARP};
use super::writer::Writer;
use crate::lower::Warps;
use crate::lower::analysis::Linear;
use crate::uop::{Arg, AxisKind, DType, Graph, Id, IdSet, Op, Pointwise, Scalar, StepKind};

/// A panel's lines have this many bytes, and one instruction takes this many along the depth.
pub(super) const LINE: u64 = 128;
const STEP: u64 = 32;

/// A range and its count.
type Axis = (Id, u64);

#[derive(Clone, Copy, PartialEq)]
enum Form {
    /// In shared memory, in lines along the depth.
    KMajor,
    /// In shared memory, in lines across the depth.
    MnMajor,
    /// In registers, like the results.
    Fragments,
}

#[derive(Clone, Copy)]
struct Factor {
    load: usize,
    scalar: Scalar,
    form: Form,
    /// The rows or the columns.
    width: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Product {
    left: Factor,
    right: Factor,
    results: usize,
    accumulates: bool,
    depth_bytes: u64,
}

fn fragment_index(row: u64, column: u64, columns: u64) -> u64 {
    let item = row / 16 * WARP + row % 8 * 4 + column % 8 / 2;
    item * (columns / 2) + column / 8 * 4 + row % 16 / 8 * 2 + column % 2
}

/// Where byte `along` of a line lies in a panel.
fn panel_byte(line: u64, along: u64, lines: u64) -> u64 {
    (along / LINE * lines + line) * LINE + ((along % LINE / 16) ^ (line % 8)) * 16 + along % 16
}

impl Factor {
    fn name(&self) -> &'static str {
        match self.scalar {
            Scalar::I8 => "s8",
            Scalar::F32 => "tf32",
            other => other.name(),
        }
    }

    /// The depth and the results' type in an instruction's name.
    fn shape(&self) -> (u64, &'static str) {
        (STEP / self.scalar.bytes() as u64, if self.scalar.is_float() { "f32" } else { "s32" })
    }

    /// The bytes from one step along the depth to another, before they are swizzled.
    fn offset(&self, step: u64) -> u64 {
        if self.form == Form::KMajor { panel_byte(0, step * STEP, self.width) } else { step * 16 * LINE }
    }
}

impl Layout<'_> {
    /// Whether an access's index is `expected` at every point of both axes, plus a start that is the same for all of them
    /// and a multiple of `alignment`.
    fn moves_as(&self, step: usize, [a, b]: [Axis; 2], alignment: i128, expected: impl Fn(u64, u64) -> u64) -> bool {
        let (graph, mut moving) = (self.graph, Vec::new());
        let sum = Linear::through_casts(graph, graph.sources(self.steps[step].node())[1]);
        for &(term, scale) in &sum.terms {
            let scale = i128::from(scale);
            let counts = [a, b].map(|(range, count)| if graph.depends_on(term, range) { count } else { 1 });
            let zeros = self.zeros.get(&term).map_or(0, |&zeros| zeros.min(32));
            match Pointwise::of(graph, term).filter(|term| term.leaves().all(|leaf| leaf == a.0 || leaf == b.0)) {
                Some(mut term) => {
                    let at = |point: u64| {
                        term.at(|leaf| if leaf == a.0 { point / counts[1] } else { point % counts[1] } as i64)
                    };
                    moving.push(((0..counts[0] * counts[1]).map(at).collect::<Vec<i64>>(), counts, scale));
                }
                None if counts == [1, 1] && (scale << zeros) % alignment == 0 => {}
                None => return false,
            }
        }
        let at = |x: u64, y: u64| {
            let part = |(values, [xs, ys], scale): &(Vec<i64>, [u64; 2], i128)| {
                scale * i128::from(values[(x.min(xs - 1) * ys + y.min(ys - 1)) as usize])
            };
            moving.iter().map(part).sum::<i128>() + i128::from(sum.constant)
        };
        let start = at(0, 0);
        self.gate_of(step).is_none()
            && start % alignment == 0
            && (0..a.1).all(|x| (0..b.1).all(|y| at(x, y) - start == expected(x, y).into()))
    }

    fn are_fragments(&self, step: usize, [rows, columns]: [Axis; 2]) -> bool {
        let size = self.graph.size(self.steps[self.steps[step].inputs()[0] as usize].node());
        self.place(step) == Place::Registers
            && size == rows.1 * columns.1
            && self.moves_as(step, [rows, columns], 1 << 62, |row, column| fragment_index(row, column, columns.1))
    }

    /// The `f32` under a value that keeps only its TF32 bits.
    fn under_tf32(&self, value: u32) -> Option<u32> {
        let &[bits, mask] = self.input_of(self.input_of(value as usize, Op::Bitcast)?[0] as usize, Op::And)? else {
            return None;
        };
        let is_tf32 = self.graph.const_bits(self.steps[mask as usize].node()) == Some(Warps::TF32_BITS.into());
        let single = self.input_of(bits as usize, Op::Bitcast)?[0];
        (is_tf32 && self.graph.dtype(self.steps[single as usize].node()) == DType::F32).then_some(single)
    }

    fn factor(&self, value: u32, width: Axis, depth: Axis) -> Option<Factor> {
        let load = self.under_tf32(value).or_else(|| Some(self.input_of(value as usize, Op::Cast)?[0]))? as usize;
        self.input_of(load, Op::Load)?;
        let scalar = self.graph.dtype(self.steps[load].node()).scalar();
        let (size, is_shared) = (scalar.bytes() as u64, matches!(self.place(load), Place::Shared(_)));
        let is_panel = |[lines, along]: [Axis; 2]| {
            is_shared
                && self.moves_as(load, [lines, along], (8 * LINE / size).into(), |line, at| {
                    panel_byte(line, at * size, lines.1) / size
                })
        };
        let form = match scalar {
            Scalar::F16 | Scalar::BF16 | Scalar::F32 | Scalar::I8 | Scalar::U8 if is_panel([width, depth]) => {
                Form::KMajor
            }
            Scalar::F16 | Scalar::BF16 if is_panel([depth, width]) => Form::MnMajor,
            Scalar::F16 | Scalar::BF16 if self.are_fragments(load, [width, depth]) => Form::Fragments,
            _ => return None,
        };
        Some(Factor { load, scalar, form, width: width.1 })
    }

    fn input_of(&self, step: usize, op: Op) -> Option<&[u32]> {
        let step = &self.steps[step];
        (step.kind() == StepKind::Compute && self.graph.op(step.node()) == op).then(|| step.inputs())
    }

    /// The nest that a step opens, if matrix units can run it.
    pub fn recognise(&self, open: usize) -> Option<Product> {
        let (graph, body) = (self.graph, self.body(open));
        let of_kind =
            |kind: StepKind| (open..body.end).filter(|&step| self.steps[step].kind() == kind).collect::<Vec<_>>();
        let axis =
            |open: usize| Some((self.steps[open].node(), graph.const_bits(graph.sources(self.steps[open].node())[0])?));
        let (&[rows, columns, depth], &[fold]) = (&of_kind(StepKind::Open)[..], &of_kind(StepKind::Fold)[..]) else {
            return None;
        };
        let (rows, columns, depth) = (axis(rows)?, axis(columns)?, axis(depth)?);
        let sizes_fit = rows.1 * 2 == self.items
            && rows.1 % 64 == 0
            && matches!(columns.1, 16..=256)
            && columns.1 % 16 == 0
            && (1..=1024).contains(&depth.1);
        let stores: Vec<_> = self.touches(body).iter().filter(|touch| touch.writes).collect();
        let (&[store], &[total, term], true) = (&stores[..], self.steps[fold].inputs(), sizes_fit) else { return None };
        let (&[a, b], stored) = (self.input_of(term as usize, Op::Mul)?, self.steps[store.step].inputs()) else {
            return None;
        };
        let (a, b) = if graph.depends_on(self.steps[a as usize].node(), rows.0) { (a, b) } else { (b, a) };
        let (left, right) = (self.factor(a, rows, depth)?, self.factor(b, columns, depth)?);
        let is_earlier = |step: u32| self.input_of(step as usize, Op::Load).is_some_and(|load| load == &stored[..2]);
        let adds = |sum: &[u32]| sum.contains(&total) && sum.iter().any(|&part| is_earlier(part));
        let accumulates = self.input_of(stored[2] as usize, Op::Add).is_some_and(adds);
        let (result, depth_bytes) = (graph.dtype(self.steps[fold].node()), depth.1 * left.scalar.bytes() as u64);
        let types_fit = match left.scalar.is_float() {
            true => result == Scalar::F32.into() && left.scalar == right.scalar,
            false => result == Scalar::I32.into() && right.scalar.is_int(),
        };
        let fits = types_fit
            && (accumulates || stored[2] == total)
            && graph.fold_op(self.steps[fold].node()) == Some(Op::Add)
            && right.form != Form::Fragments
            && depth_bytes % STEP == 0
            && self.are_fragments(store.step, [rows, columns]);
        fits.then_some(Product { left, right, results: store.memory, accumulates, depth_bytes })
    }
}

impl Writer<'_> {
    /// Writes a nest whose indices have been computed at its first point.
    pub fn multiply(&mut self, open: usize) {
        let product = self.layout.products[&open];
        let results: Vec<Operand> =
            (0..product.right.width / 2).map(|slot| self.register(product.results, slot)).collect();
        let mut fragments = Lanes::new();
        if product.left.form == Form::Fragments {
            let memory = self.steps[product.left.load].inputs()[0] as usize;
            let halves: Vec<Operand> = (0..product.depth_bytes / 4).map(|slot| self.register(memory, slot)).collect();
            fragments.extend(halves.chunks(2).map(|pair| {
                let word = self.out.fresh(Word);
                emit!(self.out, "mov.b32 {word}, {}", braced(pair));
                word
            }));
        }
        if self.fences_matrix_units {
            self.by_warp_groups(&product, &results, &fragments);
        } else {
            self.by_warps(&product, &results, &fragments);
        }
    }

    fn panel_start(&mut self, factor: &Factor) -> Operand {
        let (register, offset) = self.address(factor.load, 0);
        pure!(self.out, Word, "add.s32", "{register}, {offset}")
    }

    /// The descriptor of each step of a panel, from line `64 * group` on.
    fn descriptors(&mut self, factor: &Factor, depth_bytes: u64, group: Operand) -> Vec<String> {
        const SWIZZLED_LINES: u64 = 1 << 30 | (8 * LINE / 16);
        let block = if factor.form == Form::KMajor { 64 * LINE } else { depth_bytes / 2 * LINE };
        let start = self.panel_start(factor);
        let start = pure!(self.out, Word, "mad.lo.s32", "{group}, {block}, {start}");
        let start = pure!(self.out, Word, "bfe.u32", "{start}, 4, 14");
        let high = pure!(self.out, Word, "mov.b32", "{SWIZZLED_LINES}");
        let describe = |step: u64| {
            let low = pure!(self.out, Word, "add.s32", "{start}, {}", (block / 16) << 16 | (factor.offset(step) / 16));
            pure!(self.out, Double, "mov.b64", "{{{low}, {high}}}").to_string()
        };
        (0..depth_bytes / STEP).map(describe).collect()
    }

    fn by_warp_groups(&mut self, product: &Product, results: &[Operand], fragments: &[Operand]) {
        let Product { left, right, depth_bytes, .. } = product;
        let lefts = match left.form {
            Form::Fragments => fragments.chunks(4).map(braced).collect(),
            _ => {
                let group = self.warp_group;
                self.descriptors(left, *depth_bytes, group)
            }
        };
        let rights = self.descriptors(right, *depth_bytes, Operand::Integer(0));
        let transposed = |factor: &Factor| u8::from(factor.form == Form::MnMajor);
        let options = match (left.scalar.bytes(), left.form) {
            (1, _) => String::new(),
            (4, _) => ", 1, 1".into(),
            (_, Form::Fragments) => format!(", 1, 1, {}", transposed(right)),
            _ => format!(", 1, 1, {}, {}", transposed(left), transposed(right)),
        };
        let ((depth, total), columns) = (left.shape(), right.width);
        let name =
            format!("wgmma.mma_async.sync.aligned.m64n{columns}k{depth}.{total}.{}.{}", left.name(), right.name());
        let [sets, adds] = [0, 1].map(|keeps| pure!(self.out, Predicate, "setp.ne.u32", "{keeps}, 0"));
        self.out.line("wgmma.fence.sync.aligned");
        for (step, (a, b)) in lefts.iter().zip(rights).enumerate() {
            let keeps = if step > 0 || product.accumulates { adds } else { sets };
            emit!(self.out, "{name} {}, {a}, {b}, {keeps}{options}", braced(results));
        }
        self.out.line("wgmma.commit_group.sync.aligned");
        self.multiplying.push(product.results);
        self.multiplying.extend((left.form == Form::Fragments).then(|| self.steps[left.load].inputs()[0] as usize));
    }

    pub fn finish_products(&mut self) {
        if !std::mem::take(&mut self.multiplying).is_empty() {
            self.out.line("wgmma.wait_group.sync.aligned 0");
        }
    }

    /// Four 8 by 8 blocks of a panel: 16 rows or columns from `first` on, and one step along the depth. An item names a
    /// line of block `item / 8`, and `across_bit` is the bit of the item that picks the second half of the 16.
    fn load_blocks(&mut self, factor: &Factor, depth_bytes: u64, first: Operand, step: u64, across_bit: u32) -> Lanes {
        let (item, start) = (self.item(), self.panel_start(factor));
        let [across, deep] =
            [across_bit, 7 - across_bit].map(|bit| pure!(self.out, Word, "bfe.u32", "{item}, {bit}, 1"));
        let within = pure!(self.out, Word, "and.b32", "{item}, 7");
        let first = pure!(self.out, Word, "shr.u32", "{first}, 3");
        let (across, deep) = (
            pure!(self.out, Word, "add.s32", "{across}, {first}"),
            pure!(self.out, Word, "add.s32", "{deep}, {}", 2 * step),
        );
        let (eights, chunk, lines, option) = match factor.form {
            Form::KMajor => (across, deep, factor.width, ""),
            _ => (deep, across, depth_bytes / 2, ".trans"),
        };
        let line = pure!(self.out, Word, "mad.lo.s32", "{eights}, 8, {within}");
        let block = pure!(self.out, Word, "shr.u32", "{chunk}, 3");
        let line = pure!(self.out, Word, "mad.lo.s32", "{block}, {lines}, {line}");
        let chunk = pure!(self.out, Word, "and.b32", "{chunk}, 7");
        let chunk = pure!(self.out, Word, "xor.b32", "{chunk}, {within}");
        let chunk = pure!(self.out, Word, "mad.lo.s32", "{line}, 8, {chunk}");
        let address = pure!(self.out, Word, "mad.lo.s32", "{chunk}, 16, {start}");
        let words: Lanes = (0..4).map(|_| self.out.fresh(Word)).collect();
        emit!(self.out, "ldmatrix.sync.aligned.m8n8.x4{option}.shared.b16 {}, [{address}]", braced(&words));
        words
    }

    fn by_warps(&mut self, product: &Product, results: &[Operand], fragments: &[Operand]) {
        let Product { left, right, depth_bytes, .. } = product;
        let (depth, total) = left.shape();
        let name = format!("mma.sync.aligned.m16n8k{depth}.row.col.{total}.{}.{}.{total}", left.name(), right.name());
        if !product.accumulates {
            results.iter().for_each(|result| emit!(self.out, "mov.b32 {result}, 0"));
        }
        let item = self.item();
        let warp = pure!(self.out, Word, "shr.u32", "{item}, 5");
        let first_row = pure!(self.out, Word, "shl.b32", "{warp}, 4");
        for step in 0..depth_bytes / STEP {
            let rows = match left.form {
                Form::Fragments => braced(&fragments[4 * step as usize..][..4]),
                _ => braced(&self.load_blocks(left, *depth_bytes, first_row, step, 3)),
            };
            for (sixteen, results) in results.chunks(8).enumerate() {
                let columns = self.load_blocks(right, *depth_bytes, Operand::Integer(16 * sixteen as i64), step, 4);
                for (columns, results) in columns.chunks(2).zip(results.chunks(4).map(braced)) {
                    emit!(self.out, "{name} {results}, {rows}, {}, {results}", braced(columns));
                }
            }
        }
    }
}

/// The statement with the rows of each nest of matrix axes spread over the items, and its other axes as plain loops.
pub(super) fn without_matrix_axes(graph: &mut Graph, body: Id) -> Id {
    let ends = graph.postorder(body).into_iter().filter(|&id| graph.op(id) == Op::End);
    let rows: IdSet = ends.filter_map(|end| graph.sources(end).get(1).copied()).collect();
    graph.transform(
        body,
        |_, _| true,
        |graph, node, sources| match graph.axis(node) {
            Some((id, AxisKind::Matrix)) => {
                let kind = if rows.contains(&node) { AxisKind::Item } else { AxisKind::Loop };
                graph.node(Op::Range, DType::INDEX, sources, Arg::Axis { id, kind })
            }
            _ => graph.with_sources(node, sources),
        },
    )
}
