//! The stages that one kernel goes through on its own, from its schedule to its source.

use super::analysis::points;
use super::calls::{Slots, compacted};
use super::decompose::{check_listed, decompositions};
use super::passes::Passes;
use super::schedule::extract_hoisted;
use super::{Scheduled, Stage, Tuning, guard, launch, long_sums, narrow, render, rounding, strided, vectorise, widths};
use crate::error::Result;
use crate::rewrite::Observer;
use crate::uop::{Access, Code, DType, Graph, Id, Nest, Op, Role, StepKind, verify_kernel};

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
    pub passes: &'a Passes,
    pub tuning: &'a Tuning,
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
        let (mut scheduled, body) =
            Scheduled::new(&self.name, &mut self.graph, self.body, self.roles, &self.passes.target, self.tuning)?;
        if last == Stage::Schedule {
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
            if last == Stage::Source {
                node = self.render(&name, node, &mut slots)?;
            }
            pieces.push(Piece { node, slots, fills, fingerprint: self.graph.fingerprint(body) });
        }
        Ok(Lowered { graph: self.graph, scheduled, scratch, pieces })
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
                let expanded = vectorise::expand(graph, blocked)?;
                let shuffled = strided::shuffle_strided_loads(graph, expanded);
                graph.take_error()?;
                passes.rewrite(stage, graph, shuffled, observer)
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
                let narrow = narrow::narrow_indices(graph, flat, target.narrows_indices());
                graph.take_error()?;
                decompositions()?.floor.bottom_up(graph, narrow, &mut target, observer)
            }
            _ => Ok(body),
        }
    }

    /// The `code` node of a finished kernel. `slots` loses the params that it no longer uses.
    fn render(&mut self, name: &str, kernel: Id, slots: &mut Slots) -> Result<Id> {
        let (graph, target) = (&mut self.graph, &self.passes.target);
        let (groups, items) = launch::sizes(graph, graph.sources(kernel)[0], target)?;
        let (params, nest) = (verify_kernel(graph, kernel)?, Nest::new(graph, kernel)?);
        *slots = params.iter().filter_map(|&(param, _)| Some(slots[graph.slot(param)? as usize])).collect();
        let nodes = || nest.steps().iter().map(|step| step.node());
        nodes().try_for_each(|id| check_listed(graph, target, id))?;
        let vars: Vec<Id> = nodes().filter(|&id| graph.op(id) == Op::Var).collect();
        let name = format!("uop_{name}");
        let source = target.renderer().render(&render::Kernel {
            graph,
            name: &name,
            params: &params,
            vars: &vars,
            items,
            body: graph.sources(kernel)[0],
            nest: &nest,
            target,
        })?;
        let accesses: Vec<Access> = params.iter().map(|&(_, access)| access).collect();
        let mut code = Code::new(name, source, accesses);
        code.operations = operations(graph, &nest);
        let (one, items) = (graph.index(1), graph.index(items as i64));
        let sources = [&[groups, one, one, items, one, one], &vars[..]].concat();
        graph.try_node(Op::Code, DType::VOID, &sources, crate::uop::Arg::Code(code.into()))
    }
}

/// The arithmetic on data that one launch does.
fn operations(graph: &Graph, nest: &Nest) -> u64 {
    let (mut loops, mut total, mut from_memory) = (Vec::new(), 0u64, Vec::new());
    for step in nest.steps() {
        let (op, dtype) = (graph.op(step.node()), graph.dtype(step.node()));
        let is_loaded =
            matches!(op, Op::Load | Op::Reduce) || step.inputs().iter().any(|&input| from_memory[input as usize]);
        from_memory.push(is_loaded);
        let is_data = is_loaded && !dtype.is_bool();
        let each = match step.kind() {
            StepKind::Open => {
                loops.push(step.node());
                0
            }
            StepKind::Close => loops.pop().map_or(0, |_| 0),
            StepKind::Fold => 1,
            StepKind::Compute if op == Op::Fma => 2,
            StepKind::Compute => {
                u64::from(is_data && op.lanewise_arity().is_some() && !matches!(op, Op::Cast | Op::Where))
            }
            _ => 0,
        };
        total = total.saturating_add(points(graph, &loops).saturating_mul(each * u64::from(dtype.lanes())));
    }
    total
}
