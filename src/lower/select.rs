//! The `select` stage: from a kernel's ops to the instructions of its target.

use std::sync::{Arc, LazyLock};

use super::analysis::kind;
use super::decompose::decompositions;
use super::groups::{self, Kept};
use super::{Target, narrow};
use crate::error::Result;
use crate::rewrite::{Observer, PatternMatcher};
use crate::uop::{Access, Arg, AxisKind, Graph, Id, LaunchNeeds, Meaning, Nest, Op, OpDecl, StepKind, scalar};

/// A kernel whose instructions are being selected; see [`super::render::Renderer::select`].
#[non_exhaustive]
pub struct Selection<'a> {
    /// Owns the nodes.
    pub graph: &'a mut Graph,
    /// The statement that the kernel runs, so far.
    pub body: Id,
    /// The params in the order of the arguments.
    pub params: &'a [(Id, Access)],
    /// The items in each work group.
    pub items: u64,
    /// What it is lowered for.
    pub target: &'a Target,
    /// Whether params may be taken to start at multiples of 16 bytes. If [`LaunchNeeds::aligned`] then lists any, the
    /// kernel is selected and rendered once more without.
    pub assumes_alignment: bool,
    /// That second time, what was selected the first time.
    pub aligned: Option<Id>,
    /// What the instructions need of their launch.
    pub needs: LaunchNeeds,
    /// Is told of each rule that fires.
    pub observer: &'a mut dyn Observer,
    pub(super) is_skipped: bool,
}

/// The instructions `total` and `fold`.
pub(super) fn total_ops() -> Result<&'static [Arc<OpDecl>]> {
    static RULES: LazyLock<Result<PatternMatcher>> =
        LazyLock::new(|| PatternMatcher::parse("totals.rules", include_str!("rules/totals.rules")));
    RULES.as_ref().map(PatternMatcher::declared_ops).map_err(Clone::clone)
}

/// A reduction with its fold as a node, unless it has that already. `totals` counts them.
pub(super) fn expose_fold(graph: &mut Graph, reduce: Id, target: &Target, totals: &mut i64) -> Option<Id> {
    let is_plain = graph.op(reduce) == Op::Reduce && graph.name(graph.sources(reduce)[0]) != Some("fold");
    let (fold, dtype, ops) = (graph.fold_op(reduce).filter(|_| is_plain)?, graph.dtype(reduce), total_ops().ok()?);
    let declared = |name: &str| ops.iter().find(|op| op.name == name).cloned().map_or(Arg::None, Arg::Custom);
    let (identity, term) = (graph.constant(dtype, scalar::identity(fold, dtype.scalar())), graph.sources(reduce)[0]);
    let [_, .., innermost] = *graph.sources(reduce) else { return Some(graph.apply(fold, &[identity, term])) };
    *totals += 1;
    let number = graph.index(*totals);
    let total = graph.apply_with(Op::Custom, &[identity, innermost, number], declared("total"));
    let fuses = fold == Op::Add && dtype.is_float() && !target.lacks(Op::Fma, dtype, dtype);
    let value = match *graph.sources(term) {
        [a, b] if fuses && graph.op(term) == Op::Mul => graph.apply(Op::Fma, &[a, b, total]),
        _ if fold == Op::Add && Selection::accumulates(graph, term) => graph.with_source(term, 0, total),
        _ => graph.apply(fold, &[total, term]),
    };
    let folded = graph.apply_with(Op::Custom, &[value, total], declared("fold"));
    Some(graph.with_source(reduce, 0, folded))
}

impl<'a> Selection<'a> {
    pub(super) fn new(
        graph: &'a mut Graph,
        body: Id,
        params: &'a [(Id, Access)],
        items: u64,
        target: &'a Target,
        observer: &'a mut dyn Observer,
    ) -> Self {
        let needs = LaunchNeeds::default();
        Self {
            graph,
            body,
            params,
            items,
            target,
            assumes_alignment: false,
            aligned: None,
            needs,
            observer,
            is_skipped: false,
        }
    }

    /// Whether a node is a declared op that adds to its first source, and is given zero there.
    pub fn accumulates(graph: &Graph, term: Id) -> bool {
        let meaning = |id: Id| graph.declared(id)?.meaning.as_ref();
        let (Some(Meaning { graph: inside, operands, result }), Some(&first)) =
            (meaning(term), graph.sources(term).first())
        else {
            return false;
        };
        let adds = matches!((inside.op(*result), inside.sources(*result)),
        (Op::Add, &[start, rest]) if start == operands[0] && !inside.postorder(rest).contains(&start));
        adds && meaning(first).map_or(graph.const_bits(first), |first| first.graph.const_bits(first.result)) == Some(0)
    }

    /// Applies rules, users first, so that a pattern sees its sources and their bounds before they are selected.
    pub fn rewrite<C>(&mut self, rules: &PatternMatcher<C>, context: &mut C) -> Result<()> {
        self.body = rules.top_down(self.graph, self.body, context, self.observer)?;
        Ok(())
    }

    /// Puts a `group.barrier` wherever one item could notice what another does. `most_groups` is the number of groups
    /// past which the renderer runs one after another with the same locals.
    pub fn place_barriers(&mut self, most_groups: u64) -> Result<()> {
        if self.target.work_group_items() > 1 {
            self.body = groups::place_barriers(self.graph, self.body, self.params, most_groups)?;
        }
        Ok(())
    }

    /// Whether a barrier can come after an access to a param that is written. Otherwise barriers need to order only locals.
    pub fn barriers_order_params(&self) -> Result<bool> {
        if !self.graph.may_have(&[Op::Barrier]) {
            return Ok(false);
        }
        let (graph, mut depth, mut is_touched, mut has_barrier) = (&*self.graph, 0, false, false);
        let is_written = |memory: Id| self.params.iter().any(|&(own, access)| own == memory && access != Access::Read);
        for step in Nest::new(graph, self.body)?.steps() {
            let (node, sources) = (step.node(), graph.sources(step.node()));
            match step.kind() {
                StepKind::Open | StepKind::Close if kind(graph, node) == AxisKind::Thread => {}
                StepKind::Open => depth += 1,
                StepKind::Close => depth -= 1,
                _ => is_touched |= graph.accesses(node).iter().any(|&(at, _)| is_written(graph.storage(sources[at]))),
            }
            // A barrier in a loop also comes after all else in that loop.
            has_barrier = graph.op(node) == Op::Barrier || (has_barrier && depth > 0);
            if is_touched && has_barrier {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Rewrites the copies of boxes as loops of the items, and lets nothing run asynchronously.
    pub fn expand_boxes(&mut self) -> Result<()> {
        let kept = Kept { barriers: false, registers: true, engines: Default::default(), items: self.items };
        let body = groups::without(self.graph, self.body, &kept);
        let body = narrow::narrow_indices(self.graph, body, self.target.narrows_indices());
        self.body = decompositions()?.floor.bottom_up(self.graph, body, &mut self.target.clone(), self.observer)?;
        Ok(())
    }

    /// An `across` as a fold of one half of its lanes with the other, again and again: a function for rules.
    pub fn by_halves(graph: &mut Graph, across: Id) -> Option<Id> {
        let (fold, mut value) = (graph.fold_op(across)?, graph.sources(across)[0]);
        while let lanes @ 2.. = graph.dtype(value).lanes() {
            let halves = [0, lanes / 2].map(|first| graph.pick(value, first..first + lanes / 2));
            let folded = graph.apply(fold, &halves);
            let odd = (lanes % 2 == 1).then(|| graph.pick(value, [lanes - 1]));
            value = odd.map_or(folded, |odd| graph.apply(Op::Concat, &[folded, odd]));
        }
        Some(value)
    }

    /// Whether all of some flags are true, in each of their lanes: a function for rules.
    pub fn in_all_lanes(graph: &mut Graph, flags: Id) -> Option<Id> {
        let lanes = graph.dtype(flags).lanes();
        let all = if lanes > 1 { graph.apply_with(Op::Across, &[flags], Arg::Fold(Op::Mul)) } else { flags };
        graph.dtype(flags).is_bool().then(|| graph.splat(all, lanes))
    }

    /// Makes each reduction's fold a node: its term `x` becomes `fold(total + x, total)`, or an `fma` where that is a
    /// product. A declared op that adds to its first source, and is given zero there, gets the total.
    ///
    /// A renderer gives `total` the accumulator's place ([`super::render::Kernel::total`]), writes nothing for `fold`,
    /// and moves that value into the accumulator at the [`crate::uop::StepKind::Fold`] step.
    pub fn expose_folds(&mut self) -> Result<()> {
        let (target, mut number) = (self.target, 0);
        let expose = |graph: &mut Graph, id: Id, sources: &[Id]| {
            let node = graph.with_sources(id, sources);
            expose_fold(graph, node, target, &mut number).unwrap_or(node)
        };
        if self.graph.may_have(&[Op::Reduce]) {
            self.body = self.graph.transform(self.body, |graph, id| graph.op(id) != Op::Range, expose);
        }
        self.graph.take_error()
    }
}
