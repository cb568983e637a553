//! Finds the fills of a panel that only copy a box out of a matrix, which Hopper's copy engine (TMA) can do alone.

use super::layout::Place;
use super::matrix::LINE;
use super::writer::Writer;
use crate::lower::analysis::Linear;
use crate::uop::{Graph, Id, IdMap, Op, Pointwise};

/// What an item copies at once.
const CHUNK: i128 = 16;
const CHUNKS_IN_LINE: i128 = LINE as i128 / CHUNK;

/// A sum of nodes that are the same for all items, each with its coefficient, and in order.
pub(super) type Terms = Vec<(Id, i128)>;

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Coordinate {
    pub terms: Terms,
    pub constant: i128,
}

/// A param as the copy engine sees it, with three axes: along a line, across the lines, and the matrix's own start. The
/// first and the last count chunks. Whatever lies past an extent is read as zeros.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct BoxCopy {
    pub param: usize,
    pub extents: [i128; 3],
    /// The bytes from one line to the next.
    pub pitch: i128,
    pub corner: [Coordinate; 3],
    pub lines: i128,
    /// The number of times that a panel has all its lines, each time with their next 128 bytes.
    pub blocks: i128,
    /// The step of the panel, and the byte of it where the box starts.
    pub panel: usize,
    pub start: Coordinate,
}

/// One item's share of one store.
struct Chunk {
    /// Bytes, beyond what all chunks have in common.
    to: i128,
    from: Option<i128>,
    /// It is read while each of these sums is below its number, and is zeros otherwise.
    limits: Vec<(Terms, i128)>,
}

/// Parts an index into what all items share and what each adds.
struct Splitter<'a> {
    graph: &'a Graph,
    item: Id,
    items: u64,
    known: IdMap<Vec<i128>>,
}

impl Splitter<'_> {
    fn split(&mut self, parts: &[(Id, i128)]) -> Option<(Terms, Vec<i128>)> {
        let (graph, item, mut shared, mut own) = (self.graph, self.item, Terms::new(), vec![0; self.items as usize]);
        for &(index, factor) in parts {
            let sum = Linear::through_casts(graph, index);
            own.iter_mut().for_each(|own| *own += i128::from(sum.constant) * factor);
            for (term, scale) in sum.terms {
                let scale = i128::from(scale);
                let mut formula = Pointwise::of(graph, term)?;
                if !graph.depends_on(term, item) {
                    add(&mut shared, term, scale * factor);
                    continue;
                } else if formula.leaves().any(|leaf| leaf != item) {
                    return None;
                }
                let at = |point: u64| formula.at(|_| point as i64).into();
                let values = self.known.entry(term).or_insert_with(|| (0..self.items).map(at).collect());
                own.iter_mut().zip(values).for_each(|(own, value)| *own += *value * scale * factor);
            }
        }
        Some((shared, own))
    }
}

fn add(terms: &mut Terms, term: Id, scale: i128) {
    match terms.binary_search_by_key(&term, |&(known, _)| known) {
        Ok(at) => terms[at].1 += scale,
        Err(at) => terms.insert(at, (term, scale)),
    }
    terms.retain(|&(_, scale)| scale != 0);
}

fn bounds(graph: &Graph, terms: &Terms) -> (i128, i128) {
    let saturated = |&(term, scale): &(Id, i128)| (term, scale.clamp(i64::MIN.into(), i64::MAX.into()) as i64);
    let sum = Linear { terms: terms.iter().map(saturated).collect(), constant: 0 }.bounds(graph);
    (sum.min(), sum.max())
}

fn divisor(a: i128, b: i128) -> i128 {
    if b == 0 { a.abs() } else { divisor(b, a % b) }
}

fn rounded_up(total: i128, step: i128) -> i128 {
    (total + step - 1).div_euclid(step)
}

impl Writer<'_> {
    /// The copy that an item loop is, if it fills one of this many parts of a panel.
    pub fn box_copy(&self, phase: usize, parts: i128) -> Option<BoxCopy> {
        let (graph, items, item) = (self.graph, self.kernel.items, self.steps[phase].node());
        let body = self.layout.body(phase);
        let is_flat = body.clone().all(|step| !self.layout.closes.contains_key(&step));
        (is_flat && graph.const_bits(graph.sources(item)[0]) == Some(items)).then_some(())?;
        let mut splitter = Splitter { graph, item, items, known: IdMap::default() };
        let (mut chunks, mut target, mut source) = (Vec::new(), None, None);
        for store in self.layout.touches(body).iter().filter(|touch| touch.writes) {
            let &[_, index, value] = graph.sources(self.steps[store.step].node()) else { return None };
            let size = graph.dtype(value).scalar().bytes() as i128;
            let (shared, to) = splitter.split(&[(index, size)])?;
            let is_like_others = *target.get_or_insert((store.memory, shared.clone())) == (store.memory, shared);
            (is_like_others && graph.dtype(value).bytes() as i128 == CHUNK).then_some(())?;
            if graph.const_bits(value) == Some(0) {
                chunks.extend(to.into_iter().map(|to| Chunk { to, from: None, limits: vec![(Terms::new(), 0)] }));
                continue;
            }
            let Place::Global(param) = self.layout.place(self.copied_load(store.step)?) else { return None };
            let (shared, from) = splitter.split(&[(graph.sources(value)[1], size)])?;
            (*source.get_or_insert((param, shared.clone())) == (param, shared)).then_some(())?;
            let first = chunks.len();
            chunks.extend(to.into_iter().zip(from).map(|(to, from)| Chunk {
                to,
                from: Some(from),
                limits: Vec::new(),
            }));
            let mut conditions = Vec::from_iter(graph.gate(value));
            while let Some(condition) = conditions.pop() {
                match (graph.op(condition), graph.sources(condition)) {
                    (Op::And, sides) => conditions.extend(sides),
                    (Op::Lt, &[a, b]) if graph.dtype(a).scalar().is_signed() => {
                        let (mut shared, own) = splitter.split(&[(a, 1), (b, -1)])?;
                        let unit = shared.iter().fold(0, |unit, &(_, scale)| divisor(unit, scale)).max(1);
                        shared.iter_mut().for_each(|(_, scale)| *scale /= unit);
                        for (chunk, own) in chunks[first..].iter_mut().zip(own) {
                            chunk.limits.push((shared.clone(), rounded_up(-own, unit)));
                        }
                    }
                    _ => return None,
                }
            }
        }
        let ((panel, start), (param, shared)) = (target?, source?);
        let bytes = |memory: Id| i128::from(graph.size(memory)) * graph.dtype(memory).bytes() as i128;
        chunks.sort_by_key(|chunk| chunk.to);
        let (first, part) = (chunks[0].to, bytes(self.steps[panel].node()) / parts);
        let is_whole = chunks.len() as i128 * CHUNK == part
            && first % part == 0
            && chunks.iter().zip(0..).all(|(chunk, number)| chunk.to == first + number * CHUNK);
        let mut sums: Vec<&Terms> = chunks.iter().flat_map(|chunk| &chunk.limits).map(|(sum, _)| sum).collect();
        sums.sort();
        sums.dedup();
        (is_whole && sums.len() <= 2).then_some(())?;
        let shape = |blocks: i128, sums: [Option<&Terms>; 2]| {
            let lines = part / LINE as i128 / blocks;
            let (extents, pitch, corner) = Shape { graph, chunks: &chunks, lines, blocks }.fit(&shared, sums)?;
            let extents = [extents[0], extents[1], bytes(self.kernel.params[param].0) / CHUNK];
            let start = Coordinate { terms: start.clone(), constant: first };
            let fits = extents.iter().all(|extent| (1..1 << 31).contains(extent)) && extents[0] < 1 << 26;
            fits.then_some(BoxCopy { param, extents, pitch, corner, lines, blocks, panel, start })
        };
        let (a, b) = (sums.first().copied(), sums.get(1).copied());
        [1, 2, 4].into_iter().find_map(|blocks| shape(blocks, [a, b]).or_else(|| shape(blocks, [b, a])))
    }
}

/// A guess at how the chunks of a part, in the order of their places, form lines.
struct Shape<'a> {
    graph: &'a Graph,
    chunks: &'a [Chunk],
    lines: i128,
    blocks: i128,
}

impl Shape<'_> {
    /// Each chunk, with its place along its line and the number of that.
    fn placed(&self) -> impl Iterator<Item = (&Chunk, [i128; 2])> {
        self.chunks.iter().zip(0..).map(|(chunk, number): (_, i128)| {
            let (row, swizzled) = (number / CHUNKS_IN_LINE, number % CHUNKS_IN_LINE);
            (chunk, [row / self.lines * CHUNKS_IN_LINE + (swizzled ^ (row % 8)), row % self.lines])
        })
    }

    /// The extent and the corner on an axis whose edge is what the limits on a sum mean.
    fn edge(&self, axis: usize, sum: Option<&Terms>) -> Option<(i128, Coordinate)> {
        let side = [self.blocks * CHUNKS_IN_LINE, self.lines][axis];
        let Some(sum) = sum else { return Some((side, Coordinate::default())) };
        let (least, most) = bounds(self.graph, sum);
        let limit = |chunk: &Chunk| {
            let own = chunk.limits.iter().filter(|(known, _)| known == sum).map(|&(_, limit)| limit);
            own.fold(most + 1, i128::min).max(least)
        };
        let cut = self.placed().filter(|(chunk, _)| limit(chunk) <= most);
        let extent = cut.map(|(chunk, place)| limit(chunk) * side + place[axis]).min().unwrap_or((most + 1) * side);
        let agrees = |(chunk, place): (&Chunk, [i128; 2])| {
            limit(chunk) == rounded_up(extent - place[axis], side).clamp(least, most + 1)
        };
        let terms = sum.iter().map(|&(term, scale)| (term, scale * side)).collect();
        (least >= 0 && self.placed().all(agrees)).then_some((extent, Coordinate { terms, constant: 0 }))
    }

    /// The first two extents, the pitch and the corner, given the bytes that all chunks' sources share and the sum that
    /// limits each axis.
    fn fit(&self, shared: &Terms, sums: [Option<&Terms>; 2]) -> Option<([i128; 2], i128, [Coordinate; 3])> {
        (self.lines % 8 == 0 && (8..=256).contains(&self.lines)).then_some(())?;
        let from = |wanted: [i128; 2]| self.placed().find(|&(_, place)| place == wanted)?.0.from;
        let (first, pitch) = (from([0, 0])?, from([0, 1])? - from([0, 0])?);
        let is_in_line = |(chunk, [along, line]): (&Chunk, [i128; 2])| {
            chunk.from.is_none_or(|from| from == first + along * CHUNK + line * pitch)
        };
        (pitch > 0 && pitch < 1 << 40 && self.placed().all(is_in_line)).then_some(())?;
        let (along, across, mut rest) = (self.edge(0, sums[0])?, self.edge(1, sums[1])?, shared.clone());
        for (corner, stride) in [(&along.1, CHUNK), (&across.1, pitch)] {
            corner.terms.iter().for_each(|&(term, scale)| add(&mut rest, term, -scale * stride));
        }
        let are_chunks = rest.iter().map(|&(_, scale)| scale).chain([first, pitch]).all(|bytes| bytes % CHUNK == 0);
        (are_chunks && bounds(self.graph, &rest).0 + first >= 0).then_some(())?;
        rest.iter_mut().for_each(|(_, scale)| *scale /= CHUNK);
        Some(([along.0, across.0], pitch, [along.1, across.1, Coordinate { terms: rest, constant: first / CHUNK }]))
    }
}
