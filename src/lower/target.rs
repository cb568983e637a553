//! What a backend says about itself.

use std::fmt;
use std::sync::Arc;

use smallvec::SmallVec;

use super::analysis::{Linear, extent};
use super::render::Renderer;
use super::units::Units;
use super::{DotProduct, MatrixUnit, OpSet, Options, Scheduler, Stage, Warps};
use crate::error::Result;
use crate::rewrite::{Helpers, PatternMatcher};
use crate::uop::text::undeclared_calls;
use crate::uop::{DType, Engine, Graph, Id, Op, OpDecl, Space};

/// The bytes in a row from which streaming stores gain.
pub(super) const STREAMED_RUN: u64 = 256;

type Lacks = dyn Fn(Op, DType, DType) -> bool + Send + Sync;
type Heuristic = dyn Fn(&mut Scheduler<'_>) -> Result<()> + Send + Sync;

/// A description of a device, enough to lower for it with no device present.
///
/// A new one is a single scalar thread that has [`OpSet::standard`]. Each `with_` method adds something.
#[derive(Clone)]
pub struct Target {
    name: Arc<str>,
    language: Arc<str>,
    renderer: Arc<dyn Renderer>,
    vector_bytes: u64,
    vector_registers: u64,
    most_lanes: u64,
    dot_products: Vec<DotProduct>,
    streamed_bytes: u64,
    panel_streams: u64,
    units: Units,
    most_arguments: u64,
    largest_buffer: u64,
    has_threads: bool,
    work_group_items: u64,
    warps: Option<Arc<Warps>>,
    spaces: SmallVec<[Space; 2]>,
    engines: SmallVec<[Engine; 3]>,
    allows_tf32: bool,
    is_deterministic: bool,
    weights_in_place: bool,
    local_bytes: u64,
    local_alignment: u64,
    cache_bytes: u64,
    narrow_indices: bool,
    partitions_loops: bool,
    ops: Arc<OpSet>,
    lacks: Option<Arc<Lacks>>,
    heuristic: Option<Arc<Heuristic>>,
    rules: Vec<(Stage, PatternMatcher)>,
    barred_spellings: Vec<Arc<OpDecl>>,
}

impl Target {
    /// The name tells tuning results apart, so it should change with whatever the best schedule depends on.
    pub fn new(name: &str, renderer: impl Renderer + 'static) -> Self {
        Self {
            name: name.into(),
            language: name.split(':').next().unwrap_or(name).into(),
            renderer: Arc::new(renderer),
            vector_bytes: 0,
            vector_registers: 16,
            most_lanes: u64::MAX,
            dot_products: Vec::new(),
            streamed_bytes: u64::MAX,
            panel_streams: 1,
            units: Units::default(),
            most_arguments: u64::MAX,
            largest_buffer: u64::MAX,
            has_threads: false,
            work_group_items: 1,
            warps: None,
            spaces: SmallVec::new(),
            engines: SmallVec::new(),
            allows_tf32: false,
            is_deterministic: false,
            weights_in_place: false,
            local_bytes: 32 << 10,
            local_alignment: 1,
            cache_bytes: 256 << 10,
            narrow_indices: false,
            partitions_loops: false,
            ops: Arc::new(OpSet::standard()),
            lacks: None,
            heuristic: None,
            rules: Vec::new(),
            barred_spellings: Vec::new(),
        }
    }

    /// The same device, with kernels written by another renderer.
    #[must_use]
    pub fn with_renderer(self, renderer: impl Renderer + 'static) -> Self {
        Self { renderer: Arc::new(renderer), ..self }
    }

    /// Ops are written by the spelling that they have `on` this name. By default that is its own, up to any `:`.
    #[must_use]
    pub fn with_language(self, language: &str) -> Self {
        Self { language: language.into(), ..self }
    }

    /// It has these declared ops. Schedules tile, stage and pack for those whose meaning is a loop nest that adds up
    /// products, fill locals by one whose meaning is a copy, and prefer one that means a [`DotProduct`] to those that it has.
    #[must_use]
    pub fn with_declared_ops(mut self, ops: &[Arc<OpDecl>]) -> Self {
        ops.iter().for_each(|op| self.units.add(op));
        let is_new = |op: &&Arc<OpDecl>| self.spells(op) && self.dot_products.iter().all(|dot| dot.op != **op);
        let dots: Vec<DotProduct> = ops.iter().filter(is_new).filter_map(DotProduct::by_meaning).collect();
        let known = std::mem::take(&mut self.dot_products);
        dots.into_iter().chain(known).fold(self, Self::with_dot_product)
    }

    /// It has this many vector registers of this many bytes.
    #[must_use]
    pub fn with_vectors(self, bytes: u64, registers: u64) -> Self {
        Self {
            vector_bytes: bytes.min(1024).checked_ilog2().map_or(0, |power| 1 << power),
            vector_registers: registers,
            ..self
        }
    }

    /// Its language has no vectors of more lanes than this power of two, however narrow they are. Longer ones are cut,
    /// and with 1 there are only scalars.
    #[must_use]
    pub fn with_most_lanes(self, most_lanes: u64) -> Self {
        Self { most_lanes, ..self }
    }

    /// It has this instruction. Of those that fit a sum, the first with the most terms is taken.
    #[must_use]
    pub fn with_dot_product(mut self, dot_product: DotProduct) -> Self {
        self.dot_products.push(dot_product);
        self.dot_products.sort_by_key(|dot| std::cmp::Reverse(dot.terms()));
        self
    }

    /// Its renderer can store past the caches, which repays in buffers of at least this many bytes.
    #[must_use]
    pub fn with_streaming_stores(self, streamed_bytes: u64) -> Self {
        Self { streamed_bytes, ..self }
    }

    /// A core fetches packed weights fastest as this many streams that lie far apart.
    #[must_use]
    pub fn with_panel_streams(self, streams: u64) -> Self {
        Self { panel_streams: streams.max(1), ..self }
    }

    /// A kernel takes at most this many buffers and variables. Where a call has more, small buffers are copied into one.
    #[must_use]
    pub fn with_most_arguments(self, most_arguments: u64) -> Self {
        Self { most_arguments, ..self }
    }

    /// One allocation has at most this many bytes, so no schedule adds a larger buffer.
    #[must_use]
    pub fn with_largest_buffer(self, largest_buffer: u64) -> Self {
        Self { largest_buffer, ..self }
    }

    /// A launch can run many tasks side by side.
    #[must_use]
    pub fn with_threads(self) -> Self {
        Self { has_threads: true, ..self }
    }

    /// A launch runs work groups of up to this many items, which share their locals.
    #[must_use]
    pub fn with_work_groups(self, items: u64) -> Self {
        Self { has_threads: true, work_group_items: items.max(1), ..self }
    }

    /// The items of its work groups run in warps.
    #[must_use]
    pub fn with_warps(self, warps: Warps) -> Self {
        Self { warps: Some(Arc::new(warps)), ..self }
    }

    /// Its renderer writes locals in these spaces. With [`Space::Shared`] comes `group.barrier`, and with
    /// [`Space::Registers`] come `group.shuffle` and its [`MatrixUnit`]. What it does not list is rewritten as item loops
    /// over plain locals.
    #[must_use]
    pub fn with_spaces(self, spaces: &[Space]) -> Self {
        Self { spaces: spaces.into(), ..self }
    }

    /// Its renderer writes `async.start` and `async.wait` for these engines. The work of any other is done at once.
    #[must_use]
    pub fn with_engines(self, engines: &[Engine]) -> Self {
        Self { engines: engines.into(), ..self }
    }

    /// A kernel's locals may take this many bytes.
    #[must_use]
    pub fn with_local_bytes(self, local_bytes: u64) -> Self {
        Self { local_bytes, ..self }
    }

    /// Each local starts at a multiple of this many bytes, which schedules leave room for.
    pub fn with_local_alignment(self, bytes: u64) -> Self {
        Self { local_alignment: bytes.max(1), ..self }
    }

    /// Each core has a cache of this many bytes to itself.
    #[must_use]
    pub fn with_cache_bytes(self, cache_bytes: u64) -> Self {
        Self { cache_bytes, ..self }
    }

    /// 32-bit scalar arithmetic is cheaper than 64-bit.
    #[must_use]
    pub fn with_narrow_indices(self) -> Self {
        Self { narrow_indices: true, ..self }
    }

    /// A masked access costs more than a few short ones, so the points of a loop that need masks get code of their own.
    #[must_use]
    pub fn with_partitioned_loops(self) -> Self {
        Self { partitions_loops: true, ..self }
    }

    /// It has these ops. Of the others, lowering can rewrite `floordiv` and `floormod`, `exp2`, `log2` and `sin` on `f32`,
    /// and all arithmetic and casts on `f16` and `bf16`; [`super::library_rules`] has more. It refuses the rest.
    #[must_use]
    pub fn with_ops(self, ops: OpSet) -> Self {
        Self { ops: Arc::new(ops), lacks: None, ..self }
    }

    /// It has [`OpSet::standard`], but `lacks(op, result, operand)` says which of those to rewrite wherever that can be
    /// done; `operand` is the last source's dtype. No `fma` is made for a dtype that lacks it.
    #[must_use]
    pub fn with_lacks(self, lacks: impl Fn(Op, DType, DType) -> bool + Send + Sync + 'static) -> Self {
        Self { lacks: Some(Arc::new(lacks)), ..self.with_ops(OpSet::standard()) }
    }

    /// Schedules kernels with this function, which can pass those that it has no use for to [`Scheduler::by_default`].
    #[must_use]
    pub fn with_heuristic(self, heuristic: impl Fn(&mut Scheduler<'_>) -> Result<()> + Send + Sync + 'static) -> Self {
        Self { heuristic: Some(Arc::new(heuristic)), ..self }
    }

    /// Applies these rules at a stage, after the user's and ahead of the built-in ones.
    #[must_use]
    pub fn with_rules(mut self, stage: Stage, rules: PatternMatcher) -> Self {
        rules.declared_ops().iter().for_each(|op| self.units.add(op));
        self.rules.push((stage, rules));
        self
    }

    /// What writes its kernels.
    pub fn renderer(&self) -> &Arc<dyn Renderer> {
        &self.renderer
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The name after `on` in the spellings that it takes.
    pub fn language(&self) -> &str {
        &self.language
    }

    /// The ops that its rules and its renderer's declare, which added rules can use too.
    pub fn declared_ops(&self) -> Vec<Arc<OpDecl>> {
        let selection = self.renderer.rules();
        let declared = self.rules().map(|(_, rules)| rules).chain([&selection]).flat_map(PatternMatcher::declared_ops);
        declared.chain(self.dot_products.iter().map(|dot| &dot.op)).cloned().collect()
    }

    /// Reads rules to add to it. They can use its [ops](Target::declared_ops), unless they declare one of that name.
    pub fn parse_rules(&self, file_name: &str, text: &str) -> Result<PatternMatcher> {
        PatternMatcher::parse_with(file_name, text, Helpers::new().with_ops(self.ops_called_in(text)))
    }

    /// Those of its declared ops that the text of some rules calls.
    pub fn ops_called_in(&self, text: &str) -> Vec<Arc<OpDecl>> {
        let mut names = undeclared_calls(text);
        self.declared_ops().into_iter().filter(|op| names.remove(op.name.as_str())).collect()
    }

    /// The size of a vector register; 0 if it has none.
    pub fn vector_bytes(&self) -> u64 {
        self.vector_bytes
    }

    /// The most lanes in a vector.
    pub fn most_lanes(&self) -> u64 {
        self.most_lanes
    }

    /// The most buffers and variables that a kernel takes.
    pub fn most_arguments(&self) -> u64 {
        self.most_arguments
    }

    /// The most bytes in one buffer.
    pub fn largest_buffer(&self) -> u64 {
        self.largest_buffer
    }

    /// The number of vector registers.
    pub fn vector_registers(&self) -> u64 {
        self.vector_registers
    }

    /// Whether a launch can run many tasks or work groups.
    pub fn has_threads(&self) -> bool {
        self.has_threads
    }

    /// The most items in a work group; 1 if it has no work groups.
    pub fn work_group_items(&self) -> u64 {
        self.work_group_items
    }

    /// The most bytes that a kernel's locals may take.
    pub fn local_bytes(&self) -> u64 {
        self.local_bytes
    }

    /// The room that a local of this many bytes takes.
    pub(super) fn room_for(&self, bytes: u64) -> u64 {
        bytes.div_ceil(self.local_alignment).saturating_mul(self.local_alignment)
    }

    /// The size of a core's own cache.
    pub fn cache_bytes(&self) -> u64 {
        self.cache_bytes
    }

    /// Whether the op must be rewritten into others.
    pub fn lacks(&self, op: Op, result: DType, operand: DType) -> bool {
        !self.ops.has(op, result, operand) || self.lacks.as_ref().is_some_and(|lacks| lacks(op, result, operand))
    }

    /// The ops that it lists.
    pub fn ops(&self) -> &OpSet {
        &self.ops
    }

    /// The rules that it brings, each set with its stage.
    pub fn rules(&self) -> impl Iterator<Item = (Stage, &PatternMatcher)> {
        self.rules.iter().map(|(stage, rules)| (*stage, rules))
    }

    /// Whether it lists a space.
    pub fn has_space(&self, space: Space) -> bool {
        self.spaces.contains(&space)
    }

    /// Whether it lists an engine.
    pub fn has_engine(&self, engine: Engine) -> bool {
        self.engines.contains(&engine)
    }

    /// Its tensor cores.
    pub fn matrix_unit(&self) -> Option<&MatrixUnit> {
        self.warps()?.matrix_unit.as_ref()
    }

    /// Whether a store that moves along a range fills whole lines of a buffer that is worth streaming stores.
    pub fn streams(&self, graph: &Graph, store: Id, along: Id) -> bool {
        const LINE_BYTES: u64 = 64;
        let (Op::Store, &[memory, index, _]) = (graph.op(store), graph.sources(store)) else { return false };
        let bytes = |elements: u64| elements.saturating_mul(graph.dtype(memory).bytes() as u64);
        if graph.op(memory) != Op::Param || bytes(graph.size(memory)) < self.streamed_bytes {
            return false;
        }
        let index = Linear::of(graph, index);
        let run = index.stride(graph, along).and_then(|step| u64::try_from(step).ok()).unwrap_or(0);
        bytes(run.saturating_mul(extent(graph, along))) >= STREAMED_RUN
            && index.without(along).terms.iter().all(|term| bytes(term.1.unsigned_abs()).is_multiple_of(LINE_BYTES))
    }

    /// Whether it has [instructions](DotProduct) that make products of narrow integers faster than those of floats.
    pub fn has_dot_products(&self) -> bool {
        !self.dot_products.is_empty()
    }

    pub(super) fn panel_streams(&self) -> u64 {
        self.panel_streams
    }

    pub(super) fn dot_products(&self) -> &[DotProduct] {
        &self.dot_products
    }

    pub(super) fn units(&self) -> &Units {
        &self.units
    }

    /// Whether it has a declared op that multiplies tiles, whose factors must come from params.
    pub(super) fn packs_products(&self) -> bool {
        self.work_group_items == 1 && self.units.products.iter().any(|unit| self.spells(&unit.op))
    }

    pub(super) fn warps(&self) -> Option<&Warps> {
        self.warps.as_deref()
    }

    /// Whether its tensor cores may take factors of this dtype.
    pub(super) fn multiplies(&self, factor: DType) -> bool {
        let is_listed = self.matrix_unit().is_some_and(|unit| unit.factors.contains(&factor.scalar()));
        is_listed && (factor != DType::F32 || self.allows_tf32)
    }

    /// Whether a group can have these bytes of other locals, and of registers. Those are not all live at once.
    pub(super) fn holds(&self, others: u64, registers: u64) -> bool {
        const REGISTER_FILE: u64 = 256 << 10;
        let is_apart = self.warps().is_some_and(|warps| others <= warps.shared_bytes && registers <= REGISTER_FILE);
        is_apart || others + registers <= self.local_bytes()
    }

    pub(super) fn has_atomics(&self, dtype: DType) -> bool {
        self.ops.has(Op::Atomic, DType::VOID, dtype) && !(self.is_deterministic && dtype.is_float())
    }

    pub(super) fn under(self, options: &Options) -> Self {
        Self {
            allows_tf32: options.tf32,
            is_deterministic: options.deterministic,
            weights_in_place: options.weights_in_place,
            ..self
        }
    }

    pub(super) fn keeps_weights_in_place(&self) -> bool {
        self.weights_in_place
    }

    pub(super) fn partitions_loops(&self) -> bool {
        self.partitions_loops
    }

    pub(super) fn narrows_indices(&self) -> bool {
        self.narrow_indices
    }

    pub(super) fn without_spellings(self, barred_spellings: Vec<Arc<OpDecl>>) -> Self {
        Self { barred_spellings, ..self }
    }

    /// Whether a declared op is written by its spelling, rather than replaced with its meaning.
    pub(super) fn spells(&self, op: &Arc<OpDecl>) -> bool {
        let own = op.in_language(&self.language);
        !own.spelling.is_empty()
            && (!op.is_generic() || op.has_effects())
            && !self.barred_spellings.contains(op)
            && self.renderer.spells(&own)
    }

    pub(super) fn heuristic(&self) -> Option<&Heuristic> {
        self.heuristic.as_deref()
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Target({})", self.name)
    }
}
