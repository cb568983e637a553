//! Cuts vectors of more lanes than a target has into parts.

use std::ops::Range;

use crate::error::{Error, ErrorKind};
use crate::uop::{Arg, DType, Graph, Id, IdMap, Op, Scalar, Sources, Space};

pub(super) fn at_most(graph: &mut Graph, body: Id, most: u64) -> Id {
    let Ok(most) = u16::try_from(most.max(1)) else { return body };
    let order = graph.postorder(body);
    if order.iter().all(|&id| graph.dtype(id).lanes() <= most) {
        return body;
    }
    let mut cutter = Cutter { graph, most, parts: IdMap::default() };
    for id in order {
        let parts = cutter.node(id);
        cutter.parts.insert(id, parts);
    }
    cutter.parts[&body][0]
}

struct Cutter<'a> {
    graph: &'a mut Graph,
    most: u16,
    /// What each node has become. Every part but the last has the most lanes.
    parts: IdMap<Sources>,
}

impl Cutter<'_> {
    fn chunks(&self, value: Id) -> Vec<Range<u16>> {
        let lanes = self.graph.dtype(value).lanes().max(1);
        (0..lanes).step_by(self.most.into()).map(|first| first..lanes.min(first + self.most)).collect()
    }

    /// The sources of one part of a node. A scalar serves every part.
    fn sources(&self, id: Id, part: usize) -> Sources {
        self.graph
            .sources(id)
            .iter()
            .map(|source| *self.parts[source].get(part).unwrap_or(&self.parts[source][0]))
            .collect()
    }

    fn node(&mut self, id: Id) -> Sources {
        let (op, dtype, arg) = (self.graph.op(id), self.graph.dtype(id), self.graph.arg(id).clone());
        let old = Sources::from_slice(self.graph.sources(id));
        if dtype.lanes() <= self.most && old.iter().all(|source| self.parts[source].len() == 1) {
            return smallvec::smallvec![self.graph.with_sources(id, &self.sources(id, 0))];
        }
        match (op, &arg) {
            (Op::Store, _) => {
                let chunks = self.chunks(old[2]).into_iter().enumerate();
                let stores: Sources = chunks.map(|(part, lanes)| self.part(id, part, lanes)).collect();
                smallvec::smallvec![self.graph.apply(Op::Group, &stores)]
            }
            (Op::Across, &Arg::Fold(fold)) => {
                let graph = &mut *self.graph;
                let fold_lanes = |&part: &Id| match graph.dtype(part).is_vector() {
                    true => graph.apply_with(op, &[part], arg.clone()),
                    false => part,
                };
                let totals: Sources = self.parts[&old[0]].iter().map(fold_lanes).collect();
                totals.into_iter().reduce(|a, b| graph.apply(fold, &[a, b])).into_iter().collect()
            }
            (Op::Concat | Op::Pick, _) => {
                let all = self.lanes(old.iter().flat_map(|source| &self.parts[source]).copied());
                let picked = |lanes: &[u16]| lanes.iter().map(|&lane| all[usize::from(lane)]).collect();
                let wanted = if let Arg::Lanes(lanes) = &arg { picked(lanes) } else { all };
                wanted.chunks(self.most.into()).map(|lanes| self.gather(lanes)).collect()
            }
            (Op::Bitcast, _) if self.most == 1 && self.graph.dtype(old[0]).lanes() != dtype.lanes() => {
                self.bitcast_by_shifts(old[0], dtype.with_lanes(1))
            }
            (Op::Bitcast, _) if self.graph.dtype(old[0]).lanes() != dtype.lanes() => self.bitcast(old[0], id),
            (Op::Custom, _) => {
                let cause = format!("a declared op has more than the target's {} lanes", self.most);
                smallvec::smallvec![self.graph.fail(Error::new(ErrorKind::Unsupported, cause))]
            }
            _ => self.chunks(id).into_iter().enumerate().map(|(part, lanes)| self.part(id, part, lanes)).collect(),
        }
    }

    /// These lanes of a node that works lane by lane.
    fn part(&mut self, id: Id, part: usize, lanes: Range<u16>) -> Id {
        let (mut sources, graph) = (self.sources(id, part), &mut *self.graph);
        let (op, dtype) = (graph.op(id), graph.dtype(id).with_lanes(lanes.len() as u16));
        if matches!(op, Op::Load | Op::Store | Op::Shuffle)
            && !graph.dtype(graph.sources(id)[1]).is_vector()
            && part > 0
        {
            // Registers are reached only by constants.
            sources[1] =
                match graph.const_bits(sources[1]).filter(|_| graph.space(sources[0]) == Some(Space::Registers)) {
                    Some(first) => graph.int(graph.dtype(sources[1]), first.wrapping_add(lanes.start.into())),
                    None => graph.apply_int(Op::Add, sources[1], lanes.start),
                };
        }
        match op {
            Op::Store => graph.apply(op, &sources),
            Op::Splat => graph.splat(sources[0], dtype.lanes()),
            Op::Iota if !dtype.is_vector() => graph.int(dtype, lanes.start),
            Op::Iota => {
                let iota = graph.node(op, dtype, &[], Arg::None);
                graph.apply_int(Op::Add, iota, lanes.start)
            }
            _ => graph.node(op, dtype, &sources, graph.arg(id).clone()),
        }
    }

    fn lanes(&self, parts: impl Iterator<Item = Id>) -> Vec<(Id, u16)> {
        parts.flat_map(|part| (0..self.graph.dtype(part).lanes()).map(move |lane| (part, lane))).collect()
    }

    /// One vector of lanes from any parts.
    fn gather(&mut self, lanes: &[(Id, u16)]) -> Id {
        let graph = &mut *self.graph;
        let run = |run: &[(Id, u16)]| match (run[0].0, graph.dtype(run[0].0).lanes()) {
            (part, all) if run.iter().map(|&(_, lane)| lane).eq(0..all) => part,
            (part, 1) => graph.splat(part, run.len() as u16),
            (part, _) => graph.pick(part, run.iter().map(|&(_, lane)| lane)),
        };
        let runs: Sources = lanes.chunk_by(|a, b| a.0 == b.0).map(run).collect();
        if let [only] = runs[..] { only } else { graph.apply(Op::Concat, &runs) }
    }

    /// Cuts each scalar into narrower ones, or joins several into a wider one.
    fn bitcast_by_shifts(&mut self, source: Id, to: DType) -> Sources {
        let word = |dtype: DType| [DType::U8, DType::U16, DType::U32, DType::U64][dtype.bytes().ilog2() as usize];
        let (graph, from) = (&mut *self.graph, &self.parts[&source]);
        let (from_word, to_word) = (word(graph.dtype(from[0])), word(to));
        let words: Sources = from.iter().map(|&part| graph.bitcast(part, from_word)).collect();
        let step = 8 * from_word.bytes().min(to_word.bytes());
        let mut cut = Sources::new();
        for run in words.chunks(to_word.bytes().div_ceil(from_word.bytes())) {
            for down in (0..8 * from_word.bytes()).step_by(step) {
                let pieces = run.iter().enumerate().map(|(at, &part)| {
                    let low = if down > 0 { graph.apply_int(Op::Shr, part, down as i64) } else { part };
                    let piece = graph.cast(low, to_word);
                    if at > 0 { graph.apply_int(Op::Shl, piece, (at * step) as i64) } else { piece }
                });
                let pieces: Sources = pieces.collect();
                let joined = pieces.into_iter().reduce(|low, high| graph.apply(Op::Or, &[low, high]));
                cut.extend(joined.map(|joined| graph.bitcast(joined, to)));
            }
        }
        cut
    }

    /// Goes through pieces that fit the target in both dtypes, and through lanes between if their widths are far apart.
    fn bitcast(&mut self, source: Id, id: Id) -> Sources {
        let (mut parts, last) = (self.parts[&source].clone(), self.graph.dtype(id).scalar());
        while let Some(from) = Some(self.graph.dtype(parts[0]).scalar()).filter(|&from| from != last) {
            let most = usize::from(self.most);
            let is_near = |to: &Scalar| from.bytes().max(to.bytes()) <= most * from.bytes().min(to.bytes());
            let between =
                if from.bytes() < last.bytes() { [Scalar::U32, Scalar::U16] } else { [Scalar::U16, Scalar::U32] };
            let to = [last].into_iter().chain(between).find(is_near).unwrap_or(last);
            let mut pieces = Sources::new();
            for lanes in self.lanes(parts.into_iter()).chunks(most * from.bytes().min(to.bytes()) / from.bytes()) {
                let dtype = DType::from(to).with_lanes((lanes.len() * from.bytes() / to.bytes()) as u16);
                let piece = self.gather(lanes);
                pieces.push(self.graph.node(Op::Bitcast, dtype, &[piece], Arg::None));
            }
            parts = self.lanes(pieces.into_iter()).chunks(most).map(|lanes| self.gather(lanes)).collect();
        }
        parts
    }
}
