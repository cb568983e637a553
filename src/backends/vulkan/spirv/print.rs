//! Lays a selected kernel out: its locals, its loops, and the spellings of its instructions.

use super::access::{Memory, Span, integers};
use super::matrix::multiply;
use super::module::{Module, Value, set};
use crate::backends::vulkan::limits::{Limits, MOST_GROUPS};
use crate::error::{Result, bail, ensure};
use crate::lower::analysis::kind;
use crate::lower::render::Kernel;
use crate::uop::scalar::{identity, wrap};
use crate::uop::{Access, Arg, AxisKind, DType, Graph, Id, IdMap, NestStep, Op, Scalar, Space, StepKind};

/// Late stores that may wait at once.
const MOST_LATE: usize = 4;

struct Printer<'a> {
    kernel: &'a Kernel<'a>,
    graph: &'a Graph,
    memories: &'a IdMap<Memory>,
    out: Module,
    /// The lanes of each step so far. Those of a reduction are its variables, and that of a param is its address.
    values: Vec<Vec<Value>>,
    /// The step that starts the reduction of each total.
    totals: IdMap<u32>,
    /// What closes each open loop, and whether the items share its points.
    loops: Vec<(String, bool)>,
    /// Stores that are not written yet, each with the blocks that were open around it.
    late: Vec<(&'a NestStep, usize)>,
}

pub(super) fn module(kernel: &Kernel<'_>, limits: &Limits) -> Result<String> {
    let (graph, bytes, most) = (kernel.graph, kernel.shared_memory(16).1, limits.shared_bytes);
    ensure!(bytes <= most, Unsupported, "its locals take {bytes} bytes, and the target has {most}");
    let (mut out, (values, totals, loops, late)) = (Module::new(limits), Default::default());
    let memories = &memories(kernel, if limits.has("bytes") { 1 } else { 4 }, &mut out);
    let mut printer = Printer { kernel, graph, memories, out, values, totals, loops, late };
    for (step, repeated) in kernel.nest.steps().iter().zip(kernel.repeated_steps()) {
        let lanes = if let Some(first) = repeated { printer.values[first].clone() } else { printer.step(step)? };
        printer.values.push(lanes);
    }
    printer.flush(|_, _| true);
    // Once such a driver has ended one loop early it ends every other, so a last one of two passes finds that out.
    printer.out.lines(if limits.counts_passes && printer.out.has_loops { include_str!("alarm.spvasm") } else { "" });
    Ok(printer.out.finish(kernel.name, kernel.items, limits))
}

fn spelling(graph: &Graph, node: Id) -> &str {
    graph.declared(node).map_or("", |op| &op.spelling)
}

/// A local has one type. So it is made of the narrowest integers that are stored, in vectors of the widest access.
fn memories(kernel: &Kernel<'_>, least_unit: u64, out: &mut Module) -> IdMap<Memory> {
    let (graph, mut all, mut moved) = (kernel.graph, IdMap::default(), IdMap::<[u64; 2]>::default());
    let nodes = || kernel.nest.steps().iter().map(NestStep::node);
    for access in nodes().filter(|&id| spelling(graph, id).ends_with("{move}")) {
        let (memory, run) = (graph.storage(graph.sources(access)[0]), graph.const_bits(graph.sources(access)[4]));
        let (size, known) = (graph.dtype(memory).bytes() as u64, moved.entry(memory).or_insert([4, 1]));
        let bytes = size * run.unwrap_or(1);
        *known = [known[0].min(if graph.dtype(access) == DType::VOID { bytes } else { 4 }), known[1].max(bytes)];
    }
    for &(param, access) in kernel.params {
        let class = if access == Access::Read { "Buffer_fixed" } else { "Buffer" };
        all.insert(param, Memory { name: Value::new(), class, unit: least_unit, width: 1 });
    }
    for local in nodes().filter(|&id| graph.op(id) == Op::Local) {
        let shared = moved.get(&local).filter(|_| graph.space(local) == Some(Space::Shared));
        let (class, unit) = shared.map_or(("Function", 4), |known| ("Workgroup", known[0].max(least_unit)));
        let width = shared.map_or(1, |known| (known[1] / unit).clamp(1, 4));
        let count = (graph.size(local).max(1) * graph.dtype(local).bytes() as u64).div_ceil(unit * width);
        let variable = format!("OpVariable %{class}_array_{count}_{} {class}", integers(unit, width));
        all.entry(local).or_insert_with(|| Memory { name: out.set(&variable), class, unit, width });
    }
    all
}

impl<'a> Printer<'a> {
    fn input(&mut self, position: u32) -> Vec<Value> {
        let (step, lanes) = (&self.kernel.nest.steps()[position as usize], &self.values[position as usize]);
        let (kind, is_total) = (self.out.kind(self.graph.dtype(step.node()).scalar()), step.kind() == StepKind::Start);
        lanes.iter().map(|lane| if is_total { set!(self.out, "OpLoad %{kind} {lane}") } else { lane.clone() }).collect()
    }

    fn inputs(&mut self, step: &NestStep) -> Vec<Vec<Value>> {
        step.inputs().iter().map(|&position| self.input(position)).collect()
    }

    fn assign(&mut self, variables: &[Value], values: &[Value]) -> Vec<Value> {
        variables.iter().zip(values).for_each(|(to, value)| self.out.lines(&format!("OpStore {to} {value}")));
        variables.into()
    }

    fn step(&mut self, step: &'a NestStep) -> Result<Vec<Value>> {
        let (graph, node, inputs) = (self.graph, step.node(), step.inputs());
        let (scalar, lanes) = (graph.dtype(node).scalar(), usize::from(graph.dtype(node).lanes()));
        let constants = |out: &Module, bits: u64| vec![out.constant(scalar, bits); lanes];
        Ok(match (step.kind(), graph.op(node), graph.arg(node)) {
            (StepKind::Open, ..) => vec![self.open(step)],
            (StepKind::Close, ..) => {
                let (blocks, close) = (self.blocks(), self.loops.pop().unwrap_or_default().0);
                self.flush(|is_copy, own| !is_copy || (own == blocks && !close.is_empty()));
                self.out.lines(&close);
                Vec::new()
            }
            (StepKind::Start, _, &Arg::Fold(fold)) => {
                self.totals.extend(self.kernel.total(node).map(|total| (total, self.values.len() as u32)));
                let variable = |_| set!(self.out, "OpVariable %Function_{} Function", self.out.kind(scalar));
                let variables: Vec<Value> = (0..lanes).map(variable).collect();
                self.assign(&variables, &constants(&self.out, identity(fold, scalar)))
            }
            (StepKind::Fold, ..) => {
                let (variables, values) = (self.values[inputs[0] as usize].clone(), self.input(inputs[1]));
                self.assign(&variables, &values)
            }
            (StepKind::Enter, ..) | (_, Op::Local, _) => Vec::new(),
            (_, Op::Effect, _) => self.statement(step),
            (_, _, &Arg::Bits(bits)) => constants(&self.out, bits),
            (_, Op::Param | Op::Var, _) => {
                let mut arguments = self.kernel.params.iter().map(|(param, _)| param).chain(self.kernel.vars);
                let offset = arguments.position(|&argument| argument == node).unwrap_or(0) as i64;
                let memory = &Memory { name: Value::new(), class: "Buffer_fixed", unit: 4, width: 1 };
                self.out.load(&Span { memory, at: "%arguments", offset, scalar: Scalar::U64, lanes: 1 }, "%true")
            }
            (_, Op::Tile, _) => self.input(inputs[1]),
            (_, Op::Splat, _) => vec![self.input(inputs[0]).remove(0); lanes],
            (_, Op::Iota, _) => (0..lanes).map(|at| self.out.constant(scalar, wrap(scalar, at as u64))).collect(),
            (_, Op::Concat, _) => self.inputs(step).concat(),
            (_, _, Arg::Lanes(picked)) => {
                let all = self.input(inputs[0]);
                picked.iter().map(|&lane| all[usize::from(lane)].clone()).collect()
            }
            (_, Op::Bitcast, _) => {
                let all = self.input(inputs[0]);
                let words = self.out.pack(graph.dtype(graph.sources(node)[0]).scalar(), &all, 4);
                self.out.unpack(scalar, &words, 4, lanes)
            }
            (_, _, Arg::Custom(_)) if self.totals.contains_key(&node) => self.input(self.totals[&node]),
            (_, _, Arg::Custom(op)) if op.spelling.is_empty() => self.input(inputs[0]),
            (_, _, Arg::Custom(_)) => self.instruction(step),
            (_, op, _) => bail!(Unsupported, "vulkan has no {op} on {scalar}"),
        })
    }

    fn blocks(&self) -> usize {
        self.loops.iter().filter(|(close, _)| !close.is_empty()).count()
    }

    /// Writes the late stores that are picked by whether they are a part of a copy, and by their blocks.
    fn flush(&mut self, is_due: impl Fn(bool, usize) -> bool) {
        let is_copy = |step: &NestStep| spelling(self.graph, step.node()) == "copy {move}";
        let due: Vec<_> = self.late.extract_if(.., |&mut (step, blocks)| is_due(is_copy(step), blocks)).collect();
        due.into_iter().for_each(|(step, _)| _ = self.instruction(step));
    }

    fn statement(&mut self, step: &'a NestStep) -> Vec<Value> {
        let (graph, sources, text) = (self.graph, self.graph.sources(step.node()), spelling(self.graph, step.node()));
        let is_in_phase = self.kernel.items == 1 || self.loops.iter().any(|&(_, is_shared)| is_shared);
        let memory = sources.first().and_then(|&first| self.memories.get(&graph.storage(first)));
        if is_in_phase && matches!(text, "late {move}" | "copy {move}") {
            self.late.push((step, self.blocks()));
            let is_full = self.late.len() >= MOST_LATE;
            self.flush(|is_copy, _| is_full && !is_copy);
        } else if memory.is_some_and(|memory| memory.class == "Function") {
            self.instruction(step);
        } else {
            self.flush(|is_copy, _| !is_copy || text == "{wait}");
            // Outside an item loop every item would do the same store.
            let is_first = (memory.is_some() && !is_in_phase).then(|| set!(self.out, "OpIEqual %bool %item %u32_0"));
            let close = self.out.open_if(is_first.as_deref().unwrap_or("%true"));
            self.instruction(step);
            self.out.lines(&close);
        }
        Vec::new()
    }

    /// A load or a store, whose operands are a memory, a place, an offset, a gate, the lanes in a run, and any value.
    fn access(&mut self, node: Id, inputs: &[Vec<Value>]) -> Vec<Value> {
        let (graph, sources, mut loaded) = (self.graph, self.graph.sources(node), Vec::new());
        let (memory, moved) = (&self.memories[&graph.storage(sources[0])], *sources.get(5).unwrap_or(&node));
        let [offset, lanes] = [2, 4].map(|at| graph.const_bits(sources[at]).unwrap_or(1));
        for first in (0..graph.dtype(moved).lanes().into()).step_by(lanes as usize) {
            let [at, gate] = [1, 3].map(|operand| &inputs[operand][first.min(inputs[operand].len() - 1)]);
            let offset = offset as i64 + if inputs[1].len() > 1 { 0 } else { first as i64 };
            let span = Span { memory, at, offset, scalar: graph.dtype(moved).scalar(), lanes };
            match inputs.get(5) {
                Some(stored) => self.out.store(&span, &stored[first..][..lanes as usize], gate),
                None => loaded.extend(self.out.load(&span, gate)),
            }
        }
        loaded
    }

    fn product(&mut self, node: Id, inputs: &[Vec<Value>]) -> Option<()> {
        let starts = [0, 1, 2].map(|at| set!(self.out, "OpUConvert %u32 {}", inputs[at][0]));
        let tiles = [0, 1, 2].map(|at| {
            let (local, at) = (self.graph.storage(self.graph.sources(node)[at]), &starts[at]);
            Span { memory: &self.memories[&local], at, offset: 0, scalar: self.graph.dtype(local).scalar(), lanes: 1 }
        });
        multiply(&mut self.out, self.graph, node, tiles, inputs[3][0] == "%true")
    }

    /// Fills in a spelling for each lane. docs/vulkan.md lists what can stand in it.
    fn instruction(&mut self, step: &NestStep) -> Vec<Value> {
        let (graph, node, inputs) = (self.graph, step.node(), self.inputs(step));
        let text = match spelling(graph, node) {
            "{move}" | "late {move}" | "copy {move}" => return self.access(node, &inputs),
            "{product}" if self.product(node, &inputs).is_some() => "",
            "{wait}" => "",
            text => text,
        };
        let results = Vec::from_iter((0..graph.dtype(node).lanes().max(1)).map(|_| self.out.fresh()));
        let hole = |part: &str, lane: usize| {
            let (hole, rest) = part.split_once('}')?;
            let (own, value) = match hole.get(..1)?.parse::<usize>() {
                Ok(at) => (*graph.sources(node).get(at)?, inputs.get(at)?.get(lane).or(inputs[at].first())),
                Err(_) => (Some(node).filter(|_| hole.starts_with('r'))?, results.get(lane)),
            };
            let filled = match (&hole[1..], graph.dtype(own).scalar()) {
                ("", _) => value?.clone(),
                ("t", scalar) => self.out.kind(scalar).into(),
                ("s", scalar) => if scalar.is_signed() { "S" } else { "U" }.into(),
                ("b", scalar) => scalar.bits().to_string(),
                (flag, scalar) => Some(scalar.bytes().to_string()).filter(|_| flag == "z")?,
            };
            Some(filled + rest)
        };
        let mut all = String::new();
        for part in text.split(" | ") {
            let is_for_each = part.contains("{r}") || part.contains("%_");
            for (lane, result) in results.iter().enumerate().filter(|&(lane, _)| is_for_each || lane == 0) {
                // The assembler names a hole that stands for nothing.
                let (first, rest) = part.split_once('{').unwrap_or((part, ""));
                let rest = rest.split_terminator('{').map(|own| hole(own, lane).unwrap_or_else(|| format!("{{{own}")));
                all += &rest.fold(format!(";{first}"), |all, own| all + &own).replace("%_", &format!("{result}_"));
            }
        }
        self.out.lines(&all.replace("%^", &format!("{}_", results[0])));
        results
    }

    fn open(&mut self, step: &NestStep) -> Value {
        let (range, later) = (step.node(), &self.kernel.nest.steps()[self.values.len() + 1..]);
        let body = later.iter().map(NestStep::node).take_while(|&node| node != range);
        let count = |text: &str| body.clone().filter(|&node| spelling(self.graph, node) == text).count();
        // Unrolled, the steps of attention spill registers.
        let (waits, control) = (count("{wait}") > 0, if count("{product}") > 1 { "DontUnroll" } else { "None" });
        self.flush(|is_copy, _| !is_copy || waits);
        let (limit, points) = (self.input(step.inputs()[0]).remove(0), self.kernel.points(range));
        let (kind, items, out) = (kind(self.graph, range), self.kernel.items, &mut self.out);
        let is_shared = kind == AxisKind::Item && self.loops.iter().all(|&(_, is_shared)| !is_shared);
        let (first, stride) = match kind {
            AxisKind::Thread => ("%group", MOST_GROUPS),
            _ if is_shared => ("%item", items),
            _ => ("%u32_0", 1),
        };
        let (word, first, limit) = match points.min() >= i32::MIN.into() && points.max() <= 1 << 30 {
            true => ("u32", first.into(), set!(out, "OpUConvert %u32 {limit}")),
            false => ("u64", set!(out, "OpUConvert %u64 {first}"), limit),
        };
        let (value, close) = if points.max() > stride.into() {
            let (before, at) = (out.block.clone(), out.fresh());
            out.lines(&format!(
                "OpBranch {at}_head; {at}_head = OpLabel; {at} = OpPhi %{word} {first} {before} {at}_next {at}_again
                 {at}_test = OpSLessThan %bool {at} {limit}; OpLoopMerge {at}_end {at}_again {control}
                 OpBranchConditional {at}_test {at}_body {at}_end; {at}_body = OpLabel"
            ));
            let next = format!("{at}_again = OpLabel; {at}_next = OpIAdd %{word} {at} %{word}_{stride}");
            (at.clone(), format!("OpBranch {at}_again; {next}; OpBranch {at}_head; {at}_end = OpLabel"))
        } else {
            let may_skip = points.min() < if is_shared { items.into() } else { 1 };
            let test = if may_skip { set!(out, "OpSLessThan %bool {first} {limit}") } else { "%true".into() };
            (first, out.open_if(&test))
        };
        self.loops.push((close, is_shared));
        if word == "u64" { value } else { set!(out, "OpUConvert %u64 {value}") }
    }
}
