//! The stages that one kernel goes through on its own, from its schedule to its source.

use hashbrown::HashMap;

use super::analysis::{count, number, points};
use super::calls::{Slots, compacted};
use super::decompose::{check_listed, decompositions};
use super::estimate::{Estimate, operations};
use super::passes::Passes;
use super::schedule::extract_hoisted;
use super::{
    Schedule, Scheduled, Selection, Stage, Tuning, bytes, groups, guard, launch, long_sums, narrow, partition,
    permutations, render, rounding, side_by_side, spellings, strided, vectorise, widths,
};
use crate::error::Result;
use crate::rewrite::Observer;
use crate::uop::{Access, Arg, Bounds, Code, DType, Graph, Id, LaunchNeeds, Nest, Op, Role, Space, verify_kernel};

/// The bytes below which a copy of weights is kept, however much larger than them it is.
const SMALL_COPY: u64 = 1 << 20;
/// The same for the three halves that tensor cores take for each `f32`. A model with larger matrices may fill its card.
const KEPT_PARTS: u64 = 32 << 20;

/// A kernel to lower, in a graph of its own.
pub(super) struct Job<'a> {
    pub graph: Graph,
    pub body: Id,
    /// Unique in the program, and fit for a symbol.
    pub name: String,
    /// The role of the buffer in each slot.
    pub roles: &'a [Role],
    /// Whether the program may compute one of its products twice.
    pub recomputes: bool,
    /// Whether the body is a group of independent kernels.
    pub is_joint: bool,
    pub passes: &'a Passes,
    pub tuning: &'a Tuning,
    /// The steps that the user has asked for, which must fit.
    pub steps: Option<&'a Schedule>,
}

/// A buffer that the schedule added, in the slot after those before it.
pub(super) struct Scratch {
    pub dtype: DType,
    pub size: u64,
    pub role: Role,
}

/// One of the kernels that a job turns into.
pub(super) struct Piece {
    /// A `kernel` or a `code` node.
    pub node: Id,
    /// The job's slot for each of its own.
    pub slots: Slots,
    /// The job's slot that it fills, if it is a hoisted stage.
    pub fills: Option<u32>,
    /// The same for pieces that compute the same.
    pub fingerprint: u64,
}

pub(super) struct Lowered {
    pub graph: Graph,
    pub scheduled: Scheduled,
    pub scratch: Vec<Scratch>,
    pub pieces: Vec<Piece>,
}

impl Job<'_> {
    pub fn run(mut self, last: Stage, observer: &mut dyn Observer) -> Result<Lowered> {
        let plain = self.body;
        self.body = self.passes.give_effects(&mut self.graph, plain, observer)?;
        let (mut scheduled, body) = self.schedule()?;
        if last == Stage::Schedule && !self.is_joint {
            scheduled.keep_source(&self.graph, self.body, self.roles);
        }
        let body = self.passes.rewrite(Stage::Schedule, &mut self.graph, body, observer)?;
        let first_scratch = self.roles.len() as u32;
        let bodies = extract_hoisted(&mut self.graph, body, first_scratch);
        let (mut scratch, mut pieces): (Vec<Scratch>, Vec<Piece>) = (Vec::new(), Vec::new());
        for (position, &body) in bodies.iter().enumerate() {
            let is_hoisted = position + 1 < bodies.len();
            let fills = is_hoisted.then(|| self.declare_scratch(body, &mut scratch)).flatten();
            let name = if is_hoisted { format!("{}__stage{position}", self.name) } else { self.name.clone() };
            let (body, mut slots) = compacted(&mut self.graph, body);
            let mut node = self.finish(&name, body, last, observer)?;
            if last >= Stage::Select {
                let guarded = Guarded::new(&mut self.graph, node, self.passes)?;
                let selected = self.select(&guarded, None, observer)?;
                node = self.graph.kernel(&name, selected.body);
                observer.stage(Stage::Select.name(), &self.graph, node);
                if last == Stage::Source {
                    let own = |&(param, _): &(Id, Access)| Some(slots[self.graph.slot(param)? as usize]);
                    slots = guarded.params.iter().filter_map(own).collect();
                    node = self.code(&name, &guarded, selected, observer)?;
                }
            }
            pieces.push(Piece { node, slots, fills, fingerprint: self.graph.fingerprint(body) });
        }
        if last == Stage::Schedule {
            let is_replayed = |piece: &Piece| {
                piece.fills.is_none_or(|slot| scratch[(slot - first_scratch) as usize].role == Role::Temp)
            };
            let launches: Vec<Id> = pieces.iter().filter(|piece| is_replayed(piece)).map(|piece| piece.node).collect();
            scheduled.estimate = Estimate::of(&self.graph, plain, &launches, &self.passes.target);
        }
        Ok(Lowered { graph: self.graph, scheduled, scratch, pieces })
    }

    /// The schedule, which for a joint kernel is that of its first part, and the body under it.
    fn schedule(&mut self) -> Result<(Scheduled, Id)> {
        let (graph, target) = (&mut self.graph, &self.passes.target);
        if !self.is_joint {
            return Scheduled::new(&self.name, graph, self.body, self.roles, target, self.tuning, self.steps);
        }
        let (parts, untuned) = (graph.sources(self.body).to_vec(), Tuning::default());
        let work = parts.iter().map(|&part| points(graph, graph.open_ranges(graph.sources(part)[0]))).sum();
        let each =
            parts.iter().map(|&part| Scheduled::new(&self.name, graph, part, self.roles, target, &untuned, None));
        let (mut schedules, bodies): (Vec<Scheduled>, Vec<Id>) = each.collect::<Result<_>>()?;
        schedules[0].choices.clear();
        Ok((schedules.swap_remove(0), side_by_side::join(graph, &bodies, work, target)?))
    }

    /// Notes the buffer that a hoisted stage fills, and returns its slot.
    fn declare_scratch(&self, fill: Id, scratch: &mut Vec<Scratch>) -> Option<u32> {
        let graph = &self.graph;
        let order = graph.postorder(fill);
        let param = order
            .iter()
            .filter(|&&id| graph.op(id) == Op::Store)
            .map(|&store| graph.sources(store)[0])
            .rfind(|&id| graph.op(id) == Op::Param)?;
        let position = |param: Id| Some((graph.slot(param)? as usize).wrapping_sub(self.roles.len()));
        let role = |param: Id| {
            self.roles.get(graph.slot(param)? as usize).copied().or_else(|| Some(scratch.get(position(param)?)?.role))
        };
        let is_fixed = order.iter().all(|&id| match graph.op(id) {
            Op::Var => false,
            Op::Param => id == param || matches!(role(id), Some(Role::Weight | Role::Derived)),
            _ => true,
        });
        // Keeping a much larger copy of large weights would take more memory than the model does.
        let bytes = |&param: &Id| graph.size(param).saturating_mul(graph.dtype(param).bytes() as u64);
        let read: u64 = order.iter().filter(|&&id| graph.op(id) == Op::Param && id != param).map(bytes).sum();
        let is_parts = self.passes.target.matrix_unit().is_some() && bytes(&param) <= KEPT_PARTS.min(read + read / 2);
        let is_fixed = is_fixed && (read == 0 || is_parts || bytes(&param) < SMALL_COPY.max(read + read / 2));
        let at = position(param)?;
        scratch.resize_with(scratch.len().max(at + 1), || Scratch { dtype: DType::U8, size: 0, role: Role::Temp });
        scratch[at] = Scratch {
            dtype: graph.dtype(param),
            size: graph.size(param),
            role: if is_fixed { Role::Derived } else { Role::Temp },
        };
        graph.slot(param)
    }

    /// The `kernel` node of a scheduled body after the stages up to `last`.
    fn finish(&mut self, name: &str, mut body: Id, last: Stage, observer: &mut dyn Observer) -> Result<Id> {
        let mut kernel = body;
        for stage in [Stage::Schedule, Stage::Vectorise, Stage::Decompose, Stage::Guard]
            .into_iter()
            .filter(|&stage| stage <= last)
        {
            body = self.stage(stage, body, observer)?;
            kernel = self.graph.kernel(name, body);
            self.graph.take_error()?;
            observer.stage(stage.name(), &self.graph, kernel);
        }
        Ok(kernel)
    }

    fn stage(&mut self, stage: Stage, body: Id, observer: &mut dyn Observer) -> Result<Id> {
        let Self { graph, passes, recomputes, .. } = self;
        let mut target = passes.target.clone();
        match stage {
            Stage::Vectorise => {
                let blocked = long_sums::in_blocks(graph, body);
                let parted = if target.partitions_loops() { partition::loops(graph, blocked) } else { blocked };
                let expanded = vectorise::expand(graph, parted, target.dot_products())?;
                let aligned = match target.warps() {
                    Some(_) => strided::from_aligned_vectors(graph, expanded, target.vector_bytes()),
                    None => expanded,
                };
                let shuffled = strided::shuffle_strided_loads(graph, aligned, target.work_group_items() == 1);
                graph.take_error()?;
                let simple = passes.rewrite(stage, graph, shuffled, observer)?;
                if !target.partitions_loops() {
                    return Ok(simple);
                }
                let shared = permutations::delay(graph, simple);
                Ok(partition::constant_masks(graph, shared))
            }
            Stage::Decompose => {
                let fenced = rounding::fence(graph, body, *recomputes, &target);
                let has_fences = fenced != body;
                let mut body = passes.rewrite(stage, graph, fenced, observer)?;
                body = passes.expand_meanings(graph, body, observer)?;
                let body = decompositions()?.ops.bottom_up(graph, body, &mut target, observer)?;
                let body = if has_fences { rounding::unfence(graph, body) } else { body };
                Ok(widths::at_most(graph, body, target.most_lanes()))
            }
            Stage::Guard => {
                let guarded = guard::guard(graph, body);
                let flat = launch::flatten(graph, guarded)?;
                let placed = self.place(flat, observer)?;
                let graph = &mut self.graph;
                let held = bytes::for_fp8(graph, placed, &target);
                let narrow = narrow::narrow_indices(graph, held, target.narrows_indices());
                graph.take_error()?;
                decompositions()?.floor.bottom_up(graph, narrow, &mut target, observer)
            }
            _ => Ok(body),
        }
    }

    /// Rewrites the group nodes that the target lacks, and moves what it can into registers.
    fn place(&mut self, mut body: Id, observer: &mut dyn Observer) -> Result<Id> {
        let (graph, target) = (&mut self.graph, &self.passes.target);
        let is_plain_local = |&id: &Id| graph.op(id) == Op::Local && graph.space(id).is_none();
        let promotes = target.has_space(Space::Registers) && graph.postorder(body).iter().any(is_plain_local);
        if !promotes && !graph.may_have(groups::OPS) {
            return Ok(body);
        }
        let (nest, kernel) = (Nest::new(graph, body)?, graph.kernel("", body));
        let kept = groups::kept_by(graph, &nest, target, &verify_kernel(graph, kernel)?);
        if promotes && kept.registers {
            body = groups::promote(graph, body, &nest, kept.items);
        }
        let plain = groups::without(graph, body, &kept);
        if plain == body || !graph.may_have(&[Op::Tile, Op::Shuffle]) {
            return Ok(plain);
        }
        let decomposed = self.stage(Stage::Decompose, plain, observer)?;
        Ok(guard::guard(&mut self.graph, decomposed))
    }

    fn select(&mut self, kernel: &Guarded, aligned: Option<Id>, observer: &mut dyn Observer) -> Result<Selected> {
        let (graph, target) = (&mut self.graph, &self.passes.target);
        let body = self.passes.rewrite(Stage::Select, graph, kernel.body, observer)?;
        let body = spellings::translate(graph, body, target);
        let mut selection = Selection::new(graph, body, &kernel.params, kernel.items, target, observer);
        (selection.assumes_alignment, selection.aligned) = (aligned.is_none(), aligned);
        target.renderer().select(&mut selection)?;
        let Selection { graph, body, needs, is_skipped, .. } = selection;
        graph.take_error().map(|()| Selected { body, needs, is_skipped })
    }

    fn render(&self, name: &str, kernel: &Guarded, mut selected: Selected) -> Result<(String, LaunchNeeds)> {
        let (graph, target, Guarded { params, vars, counts, .. }) = (&self.graph, &self.passes.target, kernel);
        let (body, is_selected, items) = (selected.body, !selected.is_skipped, kernel.items);
        let nest = &Nest::new(graph, body)?;
        let kernel = render::Kernel { graph, name, params, vars, items, body, nest, target, is_selected, counts };
        target.renderer().render_with_needs(&kernel, &mut selected.needs).map(|source| (source, selected.needs))
    }

    /// The `code` node of a selected kernel.
    fn code(&mut self, name: &str, kernel: &Guarded, selected: Selected, observer: &mut dyn Observer) -> Result<Id> {
        let (name, aligned) = (format!("uop_{name}"), selected.body);
        let (source, mut needs) = self.render(&name, kernel, selected)?;
        if !needs.aligned.is_empty() {
            let unaligned = self.select(kernel, Some(aligned), observer)?;
            let (source, own) = self.render(&name, kernel, unaligned)?;
            (needs.unaligned, needs.shared_bytes) = (source, needs.shared_bytes.max(own.shared_bytes));
        }
        let (graph, params) = (&mut self.graph, kernel.params.iter().map(|&(_, access)| access).collect());
        let code = Code { name, source, params, operations: kernel.operations, needs };
        let (one, items) = (graph.index(1), graph.index(kernel.items as i64));
        let sources = [&[kernel.groups, one, one, items, one, one], &kernel.vars[..]].concat();
        graph.try_node(Op::Code, DType::VOID, &sources, Arg::Code(code.into()))
    }
}

struct Selected {
    body: Id,
    needs: LaunchNeeds,
    is_skipped: bool,
}

/// What is known of a kernel before its ops become instructions.
struct Guarded {
    body: Id,
    params: Vec<(Id, Access)>,
    vars: Vec<Id>,
    groups: Id,
    items: u64,
    /// What the count of each range lies within, by its number.
    counts: HashMap<u32, Bounds>,
    operations: u64,
}

impl Guarded {
    fn new(graph: &mut Graph, kernel: Id, passes: &Passes) -> Result<Self> {
        let (body, mut counts) = (graph.sources(kernel)[0], HashMap::<u32, Bounds>::new());
        let (order, params) = (graph.postorder(body), verify_kernel(graph, kernel)?);
        let (groups, items) = launch::sizes(graph, &order, &passes.target)?;
        order.iter().try_for_each(|&id| check_listed(graph, &passes.target, id))?;
        let (graph, order) = (&*graph, &order);
        let with_op = |op: Op| order.iter().copied().filter(move |&id| graph.op(id) == op);
        for range in with_op(Op::Range) {
            let own = graph.bounds(count(graph, range));
            counts.entry(number(graph, range)).and_modify(|all| *all = all.hull(own)).or_insert(own);
        }
        Ok(Self {
            body,
            params,
            vars: with_op(Op::Var).collect(),
            groups,
            items,
            counts,
            operations: operations(graph, order),
        })
    }
}
