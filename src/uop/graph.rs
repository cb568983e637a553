//! The arena of interned nodes.

use std::fmt;
use std::hash::{Hash, Hasher};

use hashbrown::HashTable;

use super::range_sets::{RangeSet, RangeSets};
use super::{Arg, Bounds, DType, Op, bounds, limits, scalar, typing};
use crate::error::{Error, ErrorKind, Result, ensure};

/// A node of one [`Graph`]. Sources always have smaller handles than their users.
#[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Id(u32);

impl Id {
    /// The position in its graph, below [`Graph::len`].
    pub const fn index(self) -> usize {
        self.0 as usize
    }

    pub(crate) const fn from_index(index: usize) -> Self {
        Self(index as u32)
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "%{}", self.0)
    }
}

#[derive(Clone, Debug)]
struct Node {
    op: Op,
    dtype: DType,
    first_source: u32,
    source_count: u32,
    open: RangeSet,
    arg: Arg,
    fingerprint: u64,
    /// The least and greatest value, encoded as constants of the dtype.
    bounds: [u64; 2],
}

/// Owns nodes. Equal nodes are one node, and every node is well typed.
///
/// ```
/// use uopc::uop::{Graph, Op};
///
/// let mut graph = Graph::new();
/// let (n, four) = (graph.var("n", 0, 9), graph.index(4));
/// let product = graph.apply(Op::Mul, &[n, four]);
/// assert_eq!(product, graph.apply(Op::Mul, &[n, four]));
/// assert_eq!(graph.bounds(product).max(), 36);
/// ```
#[derive(Clone, Default)]
pub struct Graph {
    nodes: Vec<Node>,
    sources: Vec<Id>,
    interned: HashTable<Id>,
    range_sets: RangeSets,
    next_axis: u32,
    next_local: u32,
    /// A bit for each of the first ops, once it has a node; `local` only counts with a space.
    ops: u128,
    error: Option<Error>,
}

impl Graph {
    /// An empty graph.
    pub fn new() -> Self {
        Self::default()
    }

    /// An empty graph with room for this many nodes.
    pub fn with_capacity(nodes: usize) -> Self {
        Self {
            nodes: Vec::with_capacity(nodes),
            sources: Vec::with_capacity(2 * nodes),
            interned: HashTable::with_capacity(nodes),
            ..Self::default()
        }
    }

    /// The number of nodes ever made.
    pub fn len(&self) -> usize {
        self.nodes.len()
    }

    /// Whether it has no nodes.
    pub fn is_empty(&self) -> bool {
        self.nodes.is_empty()
    }

    /// The node with these parts, or what is wrong with it.
    pub fn try_node(&mut self, op: Op, dtype: DType, sources: &[Id], arg: Arg) -> Result<Id> {
        let mut hasher = Fingerprint::default();
        hasher.write_u64((op.position() as u64) << 32 | (dtype.scalar() as u64) << 16 | u64::from(dtype.lanes()));
        arg.hash(&mut hasher);
        for source in sources {
            ensure!(source.index() < self.len(), Invalid, "{op}: a source belongs to another graph");
            hasher.write_u64(self.fingerprint(*source));
        }
        let fingerprint = hasher.finish();
        let same = |&id: &Id| {
            let node = &self.nodes[id.index()];
            node.fingerprint == fingerprint
                && (node.op, node.dtype) == (op, dtype)
                && self.sources(id) == sources
                && node.arg == arg
        };
        if let Some(&id) = self.interned.find(fingerprint, same) {
            return Ok(id);
        }
        ensure!(self.len() < limits::NODES, Limit, "the graph has more than {} nodes", limits::NODES);
        typing::check(self, op, dtype, sources, &arg)?;
        let open = self.open_set(op, sources).ok_or_else(|| {
            Error::new(ErrorKind::Limit, format!("{op}: more than {} ranges are open", limits::LOOP_NESTING))
        })?;
        let bounds = bounds::of_node(self, op, dtype, sources, &arg);
        Ok(self.push(op, dtype, sources, arg, open, fingerprint, bounds))
    }

    fn open_set(&mut self, op: Op, sources: &[Id]) -> Option<RangeSet> {
        let mut open = RangeSet::EMPTY;
        for source in sources {
            open = self.range_sets.union(open, self.nodes[source.index()].open)?;
        }
        match op {
            Op::Range => self.range_sets.with(open, Id::from_index(self.len())),
            _ if op.closes_ranges() => Some(self.range_sets.without(open, &sources[1..])),
            _ => Some(open),
        }
    }

    #[allow(clippy::too_many_arguments)]
    fn push(&mut self, op: Op, dtype: DType, sources: &[Id], arg: Arg, open: RangeSet, hash: u64, b: Bounds) -> Id {
        match (op, &arg) {
            (_, Arg::Axis { id, .. }) => self.next_axis = self.next_axis.max(id.saturating_add(1)),
            (Op::Local, Arg::Memory { slot, .. } | Arg::Placed { slot, .. }) => {
                self.next_local = self.next_local.max(slot.saturating_add(1))
            }
            _ => {}
        }
        if op != Op::Local || matches!(arg, Arg::Placed { .. }) {
            self.ops |= op_bit(op);
        }
        let id = Id::from_index(self.len());
        let (first_source, source_count) = (self.sources.len() as u32, sources.len() as u32);
        let bounds = [b.min() as u64, b.max() as u64];
        self.sources.extend_from_slice(sources);
        self.nodes.push(Node { op, dtype, first_source, source_count, open, arg, fingerprint: hash, bounds });
        self.interned.insert_unique(hash, id, |id| self.nodes[id.index()].fingerprint);
        id
    }

    /// Like [`Graph::try_node`], but an error is kept for [`Graph::take_error`] and an `invalid` node is returned, so
    /// that code which builds many nodes checks once.
    pub fn node(&mut self, op: Op, dtype: DType, sources: &[Id], arg: Arg) -> Id {
        self.try_node(op, dtype, sources, arg).unwrap_or_else(|error| self.fail(error))
    }

    /// Keeps an error for [`Graph::take_error`], unless one is kept already, and returns an `invalid` node.
    pub fn fail(&mut self, error: Error) -> Id {
        self.error.get_or_insert(error);
        match self.interned.find(0, |&id| self.op(id) == Op::Invalid) {
            Some(&id) => id,
            None => self.push(Op::Invalid, DType::VOID, &[], Arg::None, RangeSet::EMPTY, 0, Bounds::point(0)),
        }
    }

    /// The first error since the last call, if a node could not be built.
    pub fn take_error(&mut self) -> Result<()> {
        self.error.take().map_or(Ok(()), Err)
    }

    /// What the node does.
    #[inline]
    pub fn op(&self, id: Id) -> Op {
        self.nodes[id.index()].op
    }

    /// The node's type; for memory, the type of an element.
    #[inline]
    pub fn dtype(&self, id: Id) -> DType {
        self.nodes[id.index()].dtype
    }

    /// The node's sources.
    #[inline]
    pub fn sources(&self, id: Id) -> &[Id] {
        let node = &self.nodes[id.index()];
        &self.sources[node.first_source as usize..][..node.source_count as usize]
    }

    /// The node's argument.
    #[inline]
    pub fn arg(&self, id: Id) -> &Arg {
        &self.nodes[id.index()].arg
    }

    /// A hash of everything under the node. It is the same in every graph, whatever order nodes were made in.
    #[inline]
    pub fn fingerprint(&self, id: Id) -> u64 {
        self.nodes[id.index()].fingerprint
    }

    /// What every lane of an integer or `bool` node lies within. For other dtypes it says nothing.
    #[inline]
    pub fn bounds(&self, id: Id) -> Bounds {
        let node = &self.nodes[id.index()];
        let [min, max] = node.bounds.map(|bits| scalar::to_int(node.dtype.scalar(), bits));
        Bounds::new(min, max)
    }

    /// The ranges that the node depends on and does not close, sorted by handle. A range is open in itself.
    #[inline]
    pub fn open_ranges(&self, id: Id) -> &[Id] {
        self.range_sets.members(self.nodes[id.index()].open)
    }

    /// Whether `range` is open in the node.
    #[inline]
    pub fn depends_on(&self, id: Id, range: Id) -> bool {
        self.open_ranges(id).contains(&range)
    }

    /// Whether a node with one of these ops was ever made, which spares most passes a walk. Of locals, only those that
    /// have a space count.
    pub fn may_have(&self, ops: &[Op]) -> bool {
        ops.iter().any(|&op| self.ops & op_bit(op) != 0)
    }

    /// A number that no range of this graph has.
    pub fn unused_axis(&self) -> u32 {
        self.next_axis
    }

    /// A slot that no local of this graph has.
    pub fn unused_local(&self) -> u32 {
        self.next_local
    }
}

fn op_bit(op: Op) -> u128 {
    1 << op.position().min(127)
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Graph({} nodes)", self.len())
    }
}

/// Canonical forms are ordered by fingerprint, so this hash is fixed here rather than by a crate's version.
#[derive(Default)]
struct Fingerprint(u64);

impl Hasher for Fingerprint {
    fn write(&mut self, bytes: &[u8]) {
        for chunk in bytes.chunks(8) {
            self.write_u64(chunk.iter().rev().fold(0, |word, &byte| word << 8 | u64::from(byte)));
        }
    }

    #[inline]
    fn write_u64(&mut self, word: u64) {
        let product = u128::from(self.0 ^ word ^ 0x243f_6a88_85a3_08d3) * 0x9e37_79b9_7f4a_7c15;
        self.0 = (product as u64 ^ (product >> 64) as u64).wrapping_add(self.0.rotate_left(23));
    }

    #[inline]
    fn write_u32(&mut self, word: u32) {
        self.write_u64(word.into());
    }

    #[inline]
    fn write_usize(&mut self, word: usize) {
        self.write_u64(word as u64);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
