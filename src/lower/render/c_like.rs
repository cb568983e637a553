//! The renderer for C-like languages: its loops, accumulators and locals.

use super::{Dialect, Intrinsic, Kernel, Prelude, Renderer};
use crate::error::Result;
use crate::lower::Selection;
use crate::lower::analysis::{Contraction, kind};
use crate::uop::{Arg, AxisKind, DType, Graph, Id, Meaning, Op, Scalar, Step, StepKind, scalar};

/// Renders kernels in the language that a [`Dialect`] spells.
#[derive(Clone, Debug)]
pub struct CLike<D>(D);

impl<D: Dialect> CLike<D> {
    /// The renderer for this dialect.
    pub fn new(dialect: D) -> Self {
        Self(dialect)
    }
}

impl<D: Dialect> Renderer for CLike<D> {
    fn select(&self, selection: &mut Selection<'_>) -> Result<()> {
        selection.place_barriers(1)
    }

    fn render(&self, kernel: &Kernel<'_>) -> Result<String> {
        kernel.selected_by(self, |kernel| self.print(kernel))
    }
}

impl<D: Dialect> CLike<D> {
    fn print(&self, kernel: &Kernel<'_>) -> Result<String> {
        let steps = kernel.nest.steps();
        let mut writer = Writer {
            dialect: &self.0,
            kernel,
            graph: kernel.graph,
            steps,
            prelude: Prelude::default(),
            mask_lane: commonest_mask_lane(kernel.graph, steps),
            names: Vec::with_capacity(steps.len()),
            types: Vec::new(),
            shared: String::new(),
            body: String::with_capacity(48 * steps.len()),
            depth: 1,
            item_loop: None,
            folds_of: vec![0; steps.len()],
            last_prefetch: None,
        };
        for fold in steps.iter().filter(|step| step.kind() == StepKind::Fold) {
            for operand in writer.operands(fold) {
                let load = writer.looks_through(operand, Op::Prefetch).map_or(operand, |hinted| hinted.inputs()[0]);
                writer.folds_of[load as usize] += 1;
            }
        }
        let signature = self.0.signature(&mut writer.prelude, kernel);
        for (position, is_needed) in writer.needed_steps().into_iter().enumerate() {
            let name = if is_needed { writer.step(position)? } else { String::new() };
            writer.names.push(name);
        }
        let Writer { prelude, shared, body, .. } = writer;
        Ok(format!("{}{signature}\n{shared}{body}}}\n", prelude.text))
    }
}

/// Masks all have one width, chosen so that most need no conversion.
fn commonest_mask_lane(graph: &Graph, steps: &[Step]) -> Scalar {
    let mut uses = [0; 9];
    for node in
        steps.iter().map(Step::node).filter(|&node| graph.op(node).is_comparison() || graph.op(node) == Op::Where)
    {
        let data = graph.dtype(graph.sources(node)[1]);
        uses[data.scalar().bytes()] += usize::from(data.is_vector() && !data.is_bool());
    }
    let lanes = steps.iter().map(|step| graph.dtype(step.node()).lanes()).max().unwrap_or(1);
    let preferred = if lanes > 16 { Scalar::I8 } else { Scalar::I32 };
    [Scalar::I8, Scalar::I16, Scalar::I64, Scalar::I32]
        .into_iter()
        .max_by_key(|&lane| (uses[lane.bytes()], lane == preferred))
        .unwrap_or(preferred)
}

pub(super) struct Writer<'a> {
    pub dialect: &'a dyn Dialect,
    pub kernel: &'a Kernel<'a>,
    pub graph: &'a Graph,
    pub steps: &'a [Step],
    pub prelude: Prelude,
    pub mask_lane: Scalar,
    /// How each step so far is written where it is used.
    pub names: Vec<String>,
    types: Vec<(DType, String)>,
    /// Declarations that must stand at the top of the function.
    shared: String,
    body: String,
    depth: usize,
    /// The step that opened the item loop that is being written.
    item_loop: Option<usize>,
    /// For each step, how many folds mention it.
    folds_of: Vec<u32>,
    pub last_prefetch: Option<[u32; 2]>,
}

impl<'a> Writer<'a> {
    pub fn line(&mut self, parts: &[&str]) {
        self.body.extend(std::iter::repeat_n("  ", self.depth).chain(parts.iter().copied()).chain(["\n"]));
    }

    /// The dtype that holds a value: `bool` lanes are a mask, and lanes are padded to a power of two.
    pub fn held_as(&self, dtype: DType) -> DType {
        let padded = dtype.with_lanes(dtype.lanes().next_power_of_two());
        if dtype.is_bool() && dtype.is_vector() { padded.with_scalar(self.mask_lane) } else { padded }
    }

    pub fn type_name(&mut self, dtype: DType) -> String {
        if !dtype.is_vector() {
            return self.dialect.scalar_type(dtype.scalar()).into();
        }
        let held = self.held_as(dtype);
        let known = self.types.iter().position(|(known, _)| *known == held).unwrap_or_else(|| {
            self.types.push((held, self.dialect.vector_type(&mut self.prelude, held)));
            self.types.len() - 1
        });
        self.types[known].1.clone()
    }

    /// Names a value, so that it can be mentioned several times.
    pub fn bind(&mut self, name: String, dtype: DType, value: &str) -> String {
        let type_name = self.type_name(dtype);
        self.line(&[&type_name, " ", &name, " = ", value, ";"]);
        name
    }

    /// Names a part of the step that is being written.
    pub fn temporary(&mut self, dtype: DType, value: &str) -> String {
        self.bind(format!("t{}_{}", self.names.len(), self.body.len()), dtype, value)
    }

    pub fn node_of(&self, step: u32) -> Id {
        self.steps[step as usize].node()
    }

    /// The step under `step` if that is an `op`, for spellings that cover two steps.
    pub fn looks_through(&self, step: u32, op: Op) -> Option<&'a Step> {
        let step = &self.steps[step as usize];
        (step.kind() == StepKind::Compute && self.graph.op(step.node()) == op).then_some(step)
    }

    /// Whether a fold adds a declared op that means `first + rest` and is given zero, where the accumulator can go.
    fn accumulates(&self, fold: &Step) -> bool {
        let (graph, term) = (self.graph, self.node_of(fold.inputs()[1]));
        let meaning = |id: Id| if let Arg::Custom(decl) = graph.arg(id) { decl.meaning.as_ref() } else { None };
        let (Some(Meaning { graph: inside, operands, result }), Some(&first)) =
            (meaning(term), graph.sources(term).first())
        else {
            return false;
        };
        let adds = matches!((inside.op(*result), inside.sources(*result)),
            (Op::Add, &[start, rest]) if start == operands[0] && !inside.postorder(rest).contains(&start));
        let value = meaning(first).map_or(graph.const_bits(first), |first| first.graph.const_bits(first.result));
        adds && value == Some(0) && graph.fold_op(fold.node()) == Some(Op::Add)
    }

    /// The steps whose names a step mentions.
    pub fn operands(&self, step: &'a Step) -> smallvec::SmallVec<[u32; 4]> {
        let inputs = step.inputs();
        let mut operands = smallvec::SmallVec::from_slice(inputs);
        match (step.kind(), self.graph.op(step.node())) {
            (StepKind::Fold, _) if self.accumulates(step) => {
                operands = self.steps[inputs[1] as usize].inputs().into();
                operands[0] = inputs[0];
            }
            (StepKind::Fold, _) => {
                if let Some(factors) = self.kernel.fused_factors(step) {
                    operands = factors.iter().copied().chain([inputs[0]]).collect();
                }
            }
            (StepKind::Compute, Op::Pick) => {
                let is_pair = |concat: &&Step| matches!(*self.graph.sources(concat.node()), [a, b] if self.graph.dtype(a) == self.graph.dtype(b) && self.graph.dtype(a).is_vector());
                if let Some(concat) = self.looks_through(inputs[0], Op::Concat).filter(is_pair) {
                    operands = concat.inputs().into();
                }
            }
            (StepKind::Compute, Op::Load | Op::Store) => {
                let is_narrow = |cast: &&Step| self.graph.dtype(self.node_of(cast.inputs()[0])).scalar() == Scalar::I32;
                let is_gather = self.graph.dtype(self.node_of(inputs[1])).is_vector();
                if let Some(cast) = self.looks_through(inputs[1], Op::Cast).filter(|cast| is_gather && is_narrow(cast))
                {
                    operands[1] = cast.inputs()[0];
                }
                if let (Op::Load, Some(gates)) =
                    (self.graph.op(step.node()), inputs.get(2).and_then(|&gate| self.gates(gate)))
                {
                    operands.truncate(2);
                    operands.extend(gates);
                }
            }
            _ => {}
        }
        operands
    }

    /// A gate that joins one mask with scalar conditions, as that mask and then those. The mask can often be hoisted.
    fn gates(&self, mut gate: u32) -> Option<Vec<u32>> {
        let scalar = |step: u32| self.looks_through(step, Op::Splat).map(|splat| splat.inputs()[0]);
        let (mut masks, mut conditions) = (Vec::new(), Vec::new());
        while let Some(&[rest, last]) = self.looks_through(gate, Op::And).map(Step::inputs).filter(|_| masks.len() < 2)
        {
            match scalar(last) {
                Some(condition) => conditions.push(condition),
                None => masks.push(last),
            }
            gate = rest;
        }
        match scalar(gate) {
            Some(condition) => conditions.push(condition),
            None => masks.push(gate),
        }
        (masks.len() == 1).then(|| [masks, conditions].concat())
    }

    fn needed_steps(&self) -> Vec<bool> {
        let mut needed = vec![false; self.steps.len()];
        for (position, step) in self.steps.iter().enumerate().rev() {
            needed[position] |= step.kind() != StepKind::Compute || self.graph.op(step.node()).is_statement();
            if needed[position] {
                self.operands(step).into_iter().for_each(|operand| needed[operand as usize] = true);
            }
        }
        needed
    }

    /// Writes a step, and returns how it is mentioned.
    fn step(&mut self, position: usize) -> Result<String> {
        let (graph, step) = (self.graph, &self.steps[position]);
        let (node, dtype) = (step.node(), graph.dtype(step.node()));
        let fold = graph.fold_op(node).unwrap_or(Op::Add);
        let operands = self.operands(step);
        Ok(match (step.kind(), graph.op(node)) {
            (StepKind::Open, _) => self.open(position),
            (StepKind::Close, _) => {
                self.depth -= 1;
                self.line(&["}"]);
                self.item_loop.take_if(|open| *open == operands[0] as usize);
                String::new()
            }
            (StepKind::Start, _) => {
                let identity = self.constant(dtype, scalar::identity(fold, dtype.scalar()));
                // A tile's totals over blocks belong in memory: GCC would rather spill in the loop over a block.
                let is_total = dtype.is_float() && Contraction::of(graph, graph.sources(node)[0]).is_some();
                let in_memory = is_total && dtype.is_vector() && self.kernel.target.work_group_items() == 1;
                let (name, type_name) = (format!("acc{position}"), self.type_name(dtype));
                self.line(&[if in_memory { "volatile " } else { "" }, &type_name, " ", &name, " = ", &identity, ";"]);
                name
            }
            (StepKind::Fold, _) if self.accumulates(step) => {
                let folded = self.value(self.node_of(step.inputs()[1]), &operands)?;
                let accumulator = self.names[operands[0] as usize].clone();
                self.line(&[&accumulator, " = ", &folded, ";"]);
                String::new()
            }
            (StepKind::Fold, _) => {
                let arguments = self.arguments(&operands);
                let folded =
                    self.lanewise(if operands.len() == 3 { Op::Fma } else { fold }, dtype, &arguments, true)?;
                let accumulator = self.names[step.inputs()[0] as usize].clone();
                self.line(&[&accumulator, " = ", &folded, ";"]);
                String::new()
            }
            (_, Op::Const) => self.constant(dtype, graph.const_bits(node).unwrap_or(0)),
            (_, Op::Param) => {
                format!("p{}", self.kernel.params.iter().position(|&(param, _)| param == node).unwrap_or(0))
            }
            (_, Op::Var) => format!("v{}", self.kernel.vars.iter().position(|&var| var == node).unwrap_or(0)),
            (_, Op::Local) => self.local(position),
            (_, Op::Store) => {
                // Outside an item loop every item would do the same store.
                let is_repeated = self.kernel.items > 1 && self.item_loop.is_none();
                let condition = is_repeated.then(|| format!("{} == 0", self.dialect.item_index()));
                self.store(&operands, condition);
                String::new()
            }
            (_, Op::Barrier) => {
                if self.kernel.items > 1 {
                    self.line(&[self.dialect.barrier()]);
                }
                String::new()
            }
            (_, Op::Prefetch) => self.prefetch(&operands),
            _ => {
                let mut value = self.value(node, &operands)?;
                if graph.op(node) == Op::Load && dtype.is_vector() && self.folds_of[position] > 1 {
                    value = self.intrinsic(Intrinsic::InRegister, dtype, &[&value]).unwrap_or(value);
                }
                self.bind(format!("t{position}"), dtype, &value)
            }
        })
    }

    fn local(&mut self, position: usize) -> String {
        let (node, name) = (self.steps[position].node(), format!("local{position}"));
        let is_shared = self.kernel.items > 1 && self.item_loop.is_none();
        let declaration =
            self.dialect.local(&name, self.graph.dtype(node).scalar(), self.graph.size(node).max(1), is_shared);
        if is_shared {
            self.shared.extend(["  ", &declaration, "\n"])
        } else {
            self.line(&[&declaration])
        }
        name
    }

    fn open(&mut self, position: usize) -> String {
        let (range, name) = (self.steps[position].node(), format!("r{position}"));
        let (count, index) =
            (self.names[self.steps[position].inputs()[0] as usize].clone(), self.dialect.scalar_type(Scalar::Index));
        match kind(self.graph, range) {
            AxisKind::Thread => self.line(&[&self.dialect.thread_block(&name, &count)]),
            AxisKind::Item if self.kernel.items > 1 && self.item_loop.is_none() => {
                self.item_loop = Some(position);
                let (first, items) = (self.dialect.item_index(), self.kernel.items);
                self.line(&[&format!("for ({index} {name} = {first}; {name} < {count}; {name} += {items}) {{")]);
            }
            _ => {
                if let Some((points, _)) = self.kernel.nest.short_loop(self.graph, position) {
                    self.line(&[&self.dialect.unroll_hint(points)]);
                }
                self.line(&[&format!("for ({index} {name} = 0; {name} < {count}; {name}++) {{")]);
            }
        }
        self.depth += 1;
        name
    }
}
