//! Short ways to make and read common nodes. A node that cannot be made is reported by [`Graph::take_error`].

use std::sync::Arc;

use super::{Arg, AxisKind, BufferDecl, DType, Engine, Graph, Id, Op, Sources, Space, VarDecl, scalar, typing};
use crate::error::{Error, ErrorKind};
use crate::float_mode::with_standard_floats;

impl Graph {
    /// The dtype that a node gets from its sources and argument; `None` where it must be stated, as for `cast`.
    pub fn infer_dtype(&self, op: Op, sources: &[Id], arg: &Arg) -> Option<DType> {
        sources.iter().all(|source| source.index() < self.len()).then(|| typing::infer(self, op, sources, arg))?
    }

    /// A node with no argument, whose dtype follows from its sources.
    pub fn apply(&mut self, op: Op, sources: &[Id]) -> Id {
        self.apply_with(op, sources, Arg::None)
    }

    /// A node whose dtype follows from its sources and argument.
    pub fn apply_with(&mut self, op: Op, sources: &[Id], arg: Arg) -> Id {
        match self.infer_dtype(op, sources, &arg) {
            Some(dtype) => self.node(op, dtype, sources, arg),
            None => {
                self.fail(Error::new(ErrorKind::Invalid, format!("{op}: its dtype does not follow from its sources")))
            }
        }
    }

    /// The same op, dtype and argument over other sources.
    #[inline]
    pub fn with_sources(&mut self, id: Id, sources: &[Id]) -> Id {
        if self.sources(id).iter().eq(sources) {
            id
        } else {
            self.node(self.op(id), self.dtype(id), sources, self.arg(id).clone())
        }
    }

    /// The same node with one source replaced.
    pub fn with_source(&mut self, id: Id, position: usize, source: Id) -> Id {
        let mut sources = Sources::from_slice(self.sources(id));
        sources[position] = source;
        self.with_sources(id, &sources)
    }

    /// The constant with this encoding; see [`scalar`].
    pub fn constant(&mut self, dtype: DType, bits: u64) -> Id {
        self.node(Op::Const, dtype, &[], Arg::Bits(bits))
    }

    /// This integer, cast to the dtype.
    pub fn int(&mut self, dtype: DType, value: impl Into<i128>) -> Id {
        self.constant(dtype, with_standard_floats(|| scalar::from_int(dtype.scalar(), value.into())))
    }

    /// This float, cast to the dtype.
    pub fn float(&mut self, dtype: DType, value: f64) -> Id {
        self.constant(dtype, with_standard_floats(|| scalar::from_float(dtype.scalar(), value)))
    }

    /// An `index` constant.
    pub fn index(&mut self, value: i64) -> Id {
        self.constant(DType::INDEX, value as u64)
    }

    /// A `bool` constant.
    pub fn boolean(&mut self, value: bool) -> Id {
        self.constant(DType::BOOL, value.into())
    }

    /// An `index` variable from `min` to `max`, both included.
    pub fn var(&mut self, name: &str, min: i64, max: i64) -> Id {
        self.node(Op::Var, DType::INDEX, &[], Arg::Var(Arc::new(VarDecl::new(name, Some((min, max))))))
    }

    /// A new range, unlike every other.
    pub fn range(&mut self, count: Id, kind: AxisKind) -> Id {
        self.node(Op::Range, DType::INDEX, &[count], Arg::Axis { id: self.unused_axis(), kind })
    }

    /// A kernel's param.
    pub fn param(&mut self, dtype: DType, slot: u32, size: u64) -> Id {
        self.node(Op::Param, dtype, &[], Arg::Memory { slot, size })
    }

    /// A new local buffer, of which there is one for every point of `ranges`.
    pub fn local(&mut self, dtype: DType, size: u64, ranges: &[Id]) -> Id {
        self.node(Op::Local, dtype, ranges, Arg::Memory { slot: self.unused_local(), size })
    }

    /// Like [`Graph::local`], in a space.
    pub fn local_in(&mut self, space: Option<Space>, dtype: DType, size: u64, ranges: &[Id]) -> Id {
        self.node(Op::Local, dtype, ranges, Arg::local(self.unused_local(), size, space))
    }

    /// A buffer of a program.
    pub fn buffer(&mut self, dtype: DType, decl: BufferDecl) -> Id {
        self.node(Op::Buffer, dtype, &[], Arg::Buffer(Arc::new(decl)))
    }

    /// `value op constant`, with the integer cast to the value's dtype.
    pub fn apply_int(&mut self, op: Op, value: Id, constant: impl Into<i128>) -> Id {
        let constant = self.int(self.dtype(value), constant);
        self.apply(op, &[value, constant])
    }

    /// The value with lanes of another type; itself if they have it already.
    pub fn cast(&mut self, value: Id, to: impl Into<DType>) -> Id {
        let dtype = self.dtype(value).with_scalar(to.into().scalar());
        if dtype == self.dtype(value) { value } else { self.node(Op::Cast, dtype, &[value], Arg::None) }
    }

    /// Each lane's bits as another type of the same width.
    pub fn bitcast(&mut self, value: Id, to: impl Into<DType>) -> Id {
        let dtype = self.dtype(value).with_scalar(to.into().scalar());
        if dtype == self.dtype(value) { value } else { self.node(Op::Bitcast, dtype, &[value], Arg::None) }
    }

    /// A scalar in every lane; a value that has these lanes already is returned as it is.
    pub fn splat(&mut self, value: Id, lanes: u16) -> Id {
        let dtype = self.dtype(value).with_lanes(lanes);
        match self.const_bits(value) {
            _ if dtype == self.dtype(value) => value,
            Some(bits) => self.constant(dtype, bits),
            None => self.node(Op::Splat, dtype, &[value], Arg::None),
        }
    }

    /// These lanes of a vector.
    pub fn pick(&mut self, vector: Id, lanes: impl IntoIterator<Item = u16>) -> Id {
        self.apply_with(Op::Pick, &[vector], Arg::Lanes(lanes.into_iter().collect()))
    }

    /// Folds `value` over the ranges with `add`, `mul` or `max`.
    pub fn reduce(&mut self, fold: Op, value: Id, ranges: &[Id]) -> Id {
        let sources: Sources = [value].iter().chain(ranges).copied().collect();
        self.apply_with(Op::Reduce, &sources, Arg::Fold(fold))
    }

    /// Runs `statement` at every point of the ranges, of which the first is the outermost.
    pub fn end(&mut self, statement: Id, ranges: &[Id]) -> Id {
        let sources: Sources = [statement].iter().chain(ranges).copied().collect();
        self.apply(Op::End, &sources)
    }

    /// One batch of an engine, which does these statements in turn.
    pub fn start(&mut self, engine: Engine, statements: &[Id]) -> Id {
        let batch = if let [only] = statements { *only } else { self.apply(Op::Group, statements) };
        self.apply_with(Op::Async, &[batch], Arg::Engine(engine))
    }

    /// Once `earlier` has run, waits for all batches of an engine but the last `left`.
    pub fn wait(&mut self, engine: Engine, left: u64, earlier: &[Id]) -> Id {
        let left = self.index(left as i64);
        self.apply_with(Op::Wait, &[&[left], earlier].concat(), Arg::Engine(engine))
    }

    /// A kernel that runs `body`.
    pub fn kernel(&mut self, name: &str, body: Id) -> Id {
        self.apply_with(Op::Kernel, &[body], Arg::Name(name.into()))
    }

    /// The encoded value of a `const`.
    #[inline]
    pub fn const_bits(&self, id: Id) -> Option<u64> {
        match self.arg(id) {
            Arg::Bits(bits) if self.op(id) == Op::Const => Some(*bits),
            _ => None,
        }
    }

    /// The value of an integer or `bool` constant.
    #[inline]
    pub fn const_int(&self, id: Id) -> Option<i128> {
        let dtype = self.dtype(id);
        self.const_bits(id).filter(|_| !dtype.is_float()).map(|bits| scalar::to_int(dtype.scalar(), bits))
    }

    /// The value of a float constant.
    pub fn const_float(&self, id: Id) -> Option<f64> {
        let dtype = self.dtype(id);
        self.const_bits(id)
            .filter(|_| dtype.is_float())
            .map(|bits| with_standard_floats(|| scalar::to_float(dtype.scalar(), bits)))
    }

    /// The number and kind of a range.
    pub fn axis(&self, id: Id) -> Option<(u32, AxisKind)> {
        if let Arg::Axis { id, kind } = self.arg(id) { Some((*id, *kind)) } else { None }
    }

    /// Whether it is a range whose points run in order.
    pub fn is_serial(&self, id: Id) -> bool {
        self.axis(id).is_some_and(|(_, kind)| kind == AxisKind::Serial)
    }

    /// Whether it is a `reduce` that adds.
    pub fn is_sum(&self, id: Id) -> bool {
        self.op(id) == Op::Reduce && self.fold_op(id) == Some(Op::Add)
    }

    /// The op that a `reduce` or an `across` folds with.
    pub fn fold_op(&self, id: Id) -> Option<Op> {
        if let Arg::Fold(op) = self.arg(id) { Some(*op) } else { None }
    }

    /// The name of a variable, buffer, kernel, code, declared op or program.
    pub fn name(&self, id: Id) -> Option<&str> {
        match self.arg(id) {
            Arg::Var(var) => Some(&var.name),
            Arg::Buffer(buffer) => Some(&buffer.name),
            Arg::Code(code) => Some(&code.name),
            Arg::Custom(decl) => Some(&decl.name),
            Arg::Name(name) => Some(name),
            _ => None,
        }
    }

    /// The `param`, `local` or `buffer` under any `after` nodes, views and tiles.
    pub fn storage(&self, mut id: Id) -> Id {
        while matches!(self.op(id), Op::After | Op::View | Op::Tile | Op::TileBox) {
            id = self.sources(id)[0];
        }
        id
    }

    /// The declaration of a `buffer`, or of the buffer under a `view`.
    pub fn buffer_decl(&self, id: Id) -> Option<&BufferDecl> {
        if let Arg::Buffer(decl) = self.arg(self.storage(id)) { Some(decl) } else { None }
    }

    /// The slot of a `param` or `local`, also under `after`.
    pub fn slot(&self, id: Id) -> Option<u32> {
        if let Arg::Memory { slot, .. } | Arg::Placed { slot, .. } = self.arg(self.storage(id)) {
            Some(*slot)
        } else {
            None
        }
    }

    /// The space of a `local` that has one, also under `after` and tiles.
    pub fn space(&self, id: Id) -> Option<Space> {
        if let Arg::Placed { space, .. } = self.arg(self.storage(id)) { Some(*space) } else { None }
    }

    /// The number of elements of a `param`, `local`, `after`, `buffer` or `view`; 0 for any other node.
    pub fn size(&self, id: Id) -> u64 {
        match self.arg(if self.op(id) == Op::After { self.storage(id) } else { id }) {
            Arg::Memory { size, .. } | Arg::Placed { size, .. } | Arg::Span { size, .. } => *size,
            Arg::Buffer(decl) => decl.size(),
            _ => 0,
        }
    }

    /// The gate of a `load` or a `store`, if it has one.
    pub fn gate(&self, access: Id) -> Option<Id> {
        self.sources(access).get(if self.op(access).is_store() { 3 } else { 2 }).copied()
    }
}
