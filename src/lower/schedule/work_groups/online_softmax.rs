//! The softmax between the products of flash attention, a block of keys at a time.

use super::flash_attention::Block;
use super::group::Group;
use crate::error::Result;
use crate::uop::{Arg, AxisKind, DType, Id, Op, Sources, scalar};

/// Weights are two to this power too large. Then all that a half can hold are normal in `f32`, and the subnormal powers,
/// which cost a GPU more than the product, can be left out.
pub(super) const LIFT: f64 = 8.0;
/// The powers of two by which a weight may pass that of its row's base. An `f16` still holds it then.
const SLACK: f64 = 7.0;
/// An offset below this is rounded by far less than a weight is.
const LARGEST_OFFSET: f64 = 256.0;

fn lowest() -> u64 {
    scalar::identity(Op::Max, DType::F32.scalar())
}

/// The registers of an online softmax. A row's weights are relative to its base, a maximum of some earlier step. That
/// seldom has to change, and then the sums are not scaled either.
pub(super) struct State {
    pub maxima: Id,
    pub bases: Id,
    /// The score past which a row needs a new base, and what is added to a scaled score to make its exponent.
    pub limits: Id,
    pub offsets: Id,
    /// What the results must yet be scaled by.
    pub decays: Id,
    pub totals: Id,
    pub weights: Id,
    pub results: Id,
}

impl State {
    pub fn all(&self) -> [Id; 8] {
        [self.maxima, self.bases, self.limits, self.offsets, self.decays, self.totals, self.weights, self.results]
    }

    /// The one with these registers at each position of [`Self::all`].
    fn of(registers: impl FnMut(usize) -> Id) -> Self {
        let [maxima, bases, limits, offsets, decays, totals, weights, results] = std::array::from_fn(registers);
        Self { maxima, bases, limits, offsets, decays, totals, weights, results }
    }
}

impl Group<'_, '_> {
    /// The state before any key.
    pub fn start_softmax(&mut self, block: &Block) -> State {
        let rows = DType::F32.with_lanes(block.sweep.scores.own_rows());
        let halves = self.read().dtype(block.panels[2].factor.value);
        let mut start = |dtype: DType, value: f64| self.keep(|group, _| group.graph().float(dtype, value));
        State {
            maxima: start(rows, f64::NEG_INFINITY),
            bases: start(rows, f64::NEG_INFINITY),
            limits: start(rows, f64::NEG_INFINITY),
            offsets: start(rows, LIFT),
            decays: start(rows, 1.0),
            totals: start(rows, 0.0),
            weights: start(halves.with_lanes(block.sweep.scores.slots as u16), 0.0),
            results: start(DType::F32.with_lanes(block.results.slots as u16), 0.0),
        }
    }

    /// What is left of sums with an earlier maximum.
    pub fn decay(&mut self, earlier: Id, shift: Id, slope: f64) -> Id {
        let (difference, graph) = (self.apply(Op::Sub, earlier, shift), self.graph());
        let slope = graph.float(graph.dtype(earlier), slope);
        let exponent = graph.apply(Op::Mul, &[difference, slope]);
        graph.apply(Op::Exp2, &[exponent])
    }

    /// What to take from the scores. While all of a row's are minus infinity, their weights must still be zeros.
    pub fn shift(&mut self, greatest: Id) -> Id {
        let dtype = self.read().dtype(greatest);
        let nothing = self.graph().constant(dtype, lowest());
        let has_score = self.apply(Op::Ne, greatest, nothing);
        self.or_else(greatest, &[has_score], 0)
    }

    /// A loop that runs once if any lane is true.
    fn branch_if_any(&mut self, lanes: Id) -> Id {
        let any = self.graph().apply_with(Op::Across, &[lanes], Arg::Fold(Op::Max));
        let count = self.graph().cast(any, DType::INDEX);
        self.range_to(count, AxisKind::Loop)
    }

    fn scale_results(&mut self, block: &Block, results: Id, item: Id, decay: Id) -> Id {
        let (sums, decays) = (self.own(results, item), self.graph().pick(decay, block.results.rows()));
        let sums = self.apply(Op::Mul, sums, decays);
        self.set_own(results, item, sums)
    }

    /// The stores that make each row's maximum its base, and bring its total to that. The results follow at once, unless
    /// a product that `lags` still has them.
    pub fn rebase(&mut self, block: &Block, state: &State, item: Id, lags: bool) -> Sources {
        let [greatest, base, total] = [state.maxima, state.bases, state.totals].map(|memory| self.own(memory, item));
        let shift = self.shift(greatest);
        let decay = self.decay(base, shift, block.found.slope);
        let total = self.apply(Op::Mul, total, decay);
        let results = if lags {
            self.set_own(state.decays, item, decay)
        } else {
            self.scale_results(block, state.results, item, decay)
        };
        [self.set_own(state.totals, item, total), results, self.set_own(state.bases, item, greatest)][..].into()
    }

    /// The phase in which an item gives its rows new bases, if one of their `greatest` scores has passed its limit.
    /// A base that is too large for an offset is taken from the scores here, and so again at every step.
    fn rebase_if_due(&mut self, block: &Block, state: &State, [scores, greatest]: [Id; 2], lags: bool) -> Id {
        let (item, slope) = (self.item(), block.found.slope);
        let [greatest, limit] = [greatest, state.limits].map(|memory| self.own(memory, item));
        let is_past = self.apply(Op::Lt, limit, greatest);
        let branch = self.branch_if_any(is_past);
        let mut inside = |memory: Id| self.graph().apply(Op::After, &[memory, branch]);
        let (state, scores) = (State::of(|at| inside(state.all()[at])), inside(scores));
        let (mut stores, greatest, own) =
            (self.rebase(block, &state, item, lags), self.own(state.maxima, item), self.own(scores, item));
        let (shift, graph) = (self.shift(greatest), self.graph());
        let [falling, lift, slack, most, never, zero] =
            [-slope, LIFT, SLACK / slope, LARGEST_OFFSET / slope, f64::NEG_INFINITY, 0.0]
                .map(|value| graph.float(graph.dtype(shift), value));
        let opposite = graph.apply(Op::Neg, &[shift]);
        let size = graph.apply(Op::Max, &[shift, opposite]);
        let (is_small, limit) = (graph.apply(Op::Lt, &[size, most]), graph.apply(Op::Add, &[greatest, slack]));
        let [small, large, limit] =
            [[shift, zero], [zero, shift], [limit, never]].map(|[a, b]| graph.apply(Op::Where, &[is_small, a, b]));
        let (offset, large) =
            (graph.apply(Op::Fma, &[small, falling, lift]), graph.pick(large, block.sweep.scores.rows()));
        let updates = [(state.offsets, offset), (state.limits, limit), (scores, self.apply(Op::Sub, own, large))];
        stores.extend(updates.map(|(memory, value)| self.set_own(memory, item, value)));
        self.end(&stores, &[item, branch])
    }

    /// The phase that turns scores into weights, and adds those to the totals.
    fn weigh(&mut self, block: &Block, state: &State, memory: Id) -> Id {
        let item = self.item();
        let [scores, offset, total] = [memory, state.offsets, state.totals].map(|memory| self.own(memory, item));
        let graph = self.graph();
        let [slope, least, zero] =
            [block.found.slope, f32::MIN_POSITIVE.into(), 0.0].map(|value| graph.float(graph.dtype(scores), value));
        let offsets = graph.pick(offset, block.sweep.scores.rows());
        let exponents = graph.apply(Op::Fma, &[scores, slope, offsets]);
        let powers = graph.apply(Op::Exp2, &[exponents]);
        let is_subnormal = graph.apply(Op::Lt, &[powers, least]);
        let powers = graph.apply(Op::Where, &[is_subnormal, zero, powers]);
        let added = self.by_row(powers, &block.sweep.scores, Op::Add);
        let updates = [(state.totals, self.apply(Op::Add, total, added)), (memory, powers)];
        let stores = updates.map(|(memory, value)| self.set_own(memory, item, value));
        self.end(&stores, &[item])
    }

    pub fn state_after(&mut self, state: &State, earlier: &[Id]) -> State {
        State::of(|at| self.after(state.all()[at], earlier))
    }

    /// Turns a step's dot products into weights, still in `f32`. Returns the last phase of that.
    pub fn softmax(&mut self, block: &Block, state: &State, dots: Id, step: Id, lags: bool) -> Result<Id> {
        let scores =
            self.map_scores(&block.sweep, step, &[(block.found.dot, dots)], (block.found.score, Op::Max), dots)?;
        let greatest = self.keep(|group, item| {
            let own = group.own(scores, item);
            group.by_row(own, &block.sweep.scores, Op::Max)
        });
        let (greatest, item) = (self.butterfly(greatest, Op::Max, block.sweep.scores.row_mates()), self.item());
        let [own, earlier] = [greatest, state.maxima].map(|memory| self.own(memory, item));
        let maximum = self.apply(Op::Max, earlier, own);
        let raised = self.set_own(state.maxima, item, maximum);
        let raised = self.end(&[raised], &[item]);
        let (state, scores) = (self.state_after(state, &[raised]), self.after(scores, &[raised]));
        let rebased = self.rebase_if_due(block, &state, [scores, greatest], lags);
        let (state, scores) = (self.state_after(&state, &[rebased]), self.after(scores, &[rebased]));
        Ok(self.weigh(block, &state, scores))
    }

    /// The phase that brings the results to their rows' bases, once a product that lags has `added` to them.
    pub fn catch_up(&mut self, block: &Block, state: &State, added: Id) -> Id {
        let item = self.item();
        let decay = self.own(state.decays, item);
        let dtype = self.read().dtype(decay);
        let one = self.graph().float(dtype, 1.0);
        let is_due = self.apply(Op::Ne, decay, one);
        let branch = self.branch_if_any(is_due);
        let [results, decays] = [state.results, state.decays].map(|memory| self.after(memory, &[added, branch]));
        let stores = [self.scale_results(block, results, item, decay), self.set_own(decays, item, one)];
        self.end(&stores, &[item, branch])
    }
}
