//! Lays a selected kernel out: its locals, its loops, and the spellings of its instructions.

use super::access::{Memory, Packed, Span, vector_kind};
use super::module::{Module, TRUE, Value};
use crate::backends::vulkan::limits::{Feature, Limits, MOST_GROUPS};
use crate::error::{Result, bail, ensure};
use crate::lower::analysis::kind;
use crate::lower::render::Kernel;
use crate::uop::{Access, Arg, AxisKind, DType, Graph, Id, IdMap, LaunchNeeds, NestStep, Op, Space, StepKind, scalar};

/// Late stores that may wait at once.
const MOST_LATE: usize = 4;

struct Printer<'a> {
    kernel: &'a Kernel<'a>,
    graph: &'a Graph,
    out: Module,
    /// The lanes of each step so far. Those of a reduction are its variables, and that of a param is its address.
    values: Vec<Vec<Value>>,
    /// The step that starts the reduction of each total.
    totals: IdMap<u32>,
    memories: IdMap<Memory>,
    packed: Packed,
    /// What closes each open loop, and whether the items share its points.
    loops: Vec<(String, bool)>,
    late: Vec<&'a NestStep>,
    /// The number of the group and of the item, and the address of the arguments.
    given: [Value; 3],
    needs: &'a mut LaunchNeeds,
}

pub(super) fn module(kernel: &Kernel<'_>, limits: &Limits, needs: &mut LaunchNeeds) -> Result<String> {
    let (graph, bytes, most) = (kernel.graph, kernel.shared_memory(16).1, limits.shared_bytes);
    ensure!(bytes <= most, Unsupported, "its locals take {bytes} bytes, and the target has {most}");
    let (mut out, values, totals, packed, loops, late): (Module, _, _, _, _, _) = Default::default();
    out.has_halves = limits.has(Feature::Halves);
    let given = [("Input", "u32", "WorkgroupId"), ("Input", "u32", "LocalInvocationId"), ("PushConstant", "u64", "")];
    let given = given.map(|(class, kind, built_in)| {
        let variable = out.variable(class, if built_in.is_empty() { "fixed_u64" } else { "u32x3" });
        out.lines(&if built_in.is_empty() {
            String::new()
        } else {
            format!("OpDecorate {variable} BuiltIn {built_in}")
        });
        let first = out.set(&format!("OpAccessChain %{class}_{kind} {variable} %u32_0"));
        out.set(&format!("OpLoad %{kind} {first}"))
    });
    let memories = memories(kernel, limits.has(Feature::Bytes), &mut out);
    let mut printer = Printer { kernel, graph, out, values, totals, memories, packed, loops, late, given, needs };
    for (step, repeated) in kernel.nest.steps().iter().zip(kernel.repeated_steps()) {
        let lanes = if let Some(first) = repeated { printer.values[first].clone() } else { printer.step(step)? };
        printer.values.push(lanes);
    }
    printer.flush();
    Ok(printer.out.finish(kernel.name, kernel.items, limits))
}

/// A local has one type. So it is made of the narrowest integers that are stored, in vectors of the widest access.
fn memories(kernel: &Kernel<'_>, has_bytes: bool, out: &mut Module) -> IdMap<Memory> {
    let (graph, mut all, mut moved) = (kernel.graph, IdMap::default(), IdMap::<[u64; 2]>::default());
    let nodes = || kernel.nest.steps().iter().map(NestStep::node);
    for access in nodes().filter(|&id| graph.declared(id).is_some_and(|op| op.spelling.ends_with("{move}"))) {
        let (memory, run) = (graph.storage(graph.sources(access)[0]), graph.const_bits(graph.sources(access)[4]));
        let (bytes, [unit, widest]) =
            (run.unwrap_or(1) * graph.dtype(memory).bytes() as u64, moved.entry(memory).or_insert([4, 1]));
        (*unit, *widest) =
            (if graph.dtype(access) == DType::VOID { bytes.min(*unit) } else { *unit }, bytes.max(*widest));
    }
    for &(param, access) in kernel.params {
        all.insert(param, Memory::Buffer { is_fixed: access == Access::Read, has_bytes });
    }
    for local in nodes().filter(|&id| graph.op(id) == Op::Local) {
        let (class, [unit, widest]) = match (graph.space(local), moved.get(&local)) {
            (Some(Space::Shared), Some(&[unit, widest])) => ("Workgroup", [if has_bytes { unit } else { 4 }, widest]),
            _ => ("Function", [4, 4]),
        };
        let (width, bytes) =
            ((widest / unit).clamp(1, 4), graph.size(local).max(1) * graph.dtype(local).bytes() as u64);
        let kind = format!("array_{}_{}", bytes.div_ceil(unit * width), vector_kind(unit, width));
        all.entry(local).or_insert_with(|| Memory::Array { name: out.variable(class, &kind), class, unit, width });
    }
    all
}

impl<'a> Printer<'a> {
    fn input(&mut self, position: u32) -> Vec<Value> {
        let (step, lanes) = (&self.kernel.nest.steps()[position as usize], &self.values[position as usize]);
        if step.kind() != StepKind::Start {
            return lanes.clone();
        }
        let kind = self.out.kind(self.graph.dtype(step.node()).scalar());
        lanes.iter().map(|variable| self.out.set(&format!("OpLoad %{kind} {variable}"))).collect()
    }

    fn inputs(&mut self, step: &NestStep) -> Vec<Vec<Value>> {
        step.inputs().iter().map(|&position| self.input(position)).collect()
    }

    fn step(&mut self, step: &'a NestStep) -> Result<Vec<Value>> {
        let (graph, node, inputs) = (self.graph, step.node(), step.inputs());
        let (scalar, lanes) = (graph.dtype(node).scalar(), usize::from(graph.dtype(node).lanes()));
        match (step.kind(), graph.op(node), graph.arg(node)) {
            (StepKind::Open, ..) => return Ok(vec![self.open(step)]),
            (StepKind::Close, ..) => {
                self.flush();
                self.out.lines(&self.loops.pop().unwrap_or_default().0);
            }
            (StepKind::Start, _, &Arg::Fold(fold)) => {
                let (kind, identity) =
                    (self.out.kind(scalar), self.out.constant(scalar, scalar::identity(fold, scalar)));
                let variables: Vec<Value> = (0..lanes).map(|_| self.out.variable("Function", kind)).collect();
                variables.iter().for_each(|variable| self.out.line(&format!("OpStore {variable} {identity}")));
                self.totals.extend(self.kernel.total(node).map(|total| (total, self.values.len() as u32)));
                return Ok(variables);
            }
            (StepKind::Fold, ..) => {
                for (value, variable) in self.input(inputs[1]).iter().zip(&self.values[inputs[0] as usize]) {
                    self.out.line(&format!("OpStore {variable} {value}"));
                }
            }
            (_, Op::Local, _) => {}
            (_, Op::Effect, Arg::Custom(decl)) if decl.spelling == "late {move}" && self.is_in_phase() => {
                self.late.push(step);
                if self.late.len() >= MOST_LATE {
                    self.flush();
                }
            }
            (_, Op::Effect, Arg::Custom(decl)) => {
                let is_private = graph.sources(node).first().is_some_and(|&first| self.is_private(first));
                if !is_private {
                    self.flush();
                }
                // Outside an item loop every item would do the same store.
                let is_repeated = !is_private && !graph.accesses(node).is_empty() && !self.is_in_phase();
                let is_first = if is_repeated {
                    self.out.set(&format!("OpIEqual %bool {} %u32_0", self.given[1]))
                } else {
                    TRUE.into()
                };
                let close = self.out.open_if(&is_first);
                self.instruction(step, &decl.spelling)?;
                self.out.lines(&close);
            }
            _ => return self.value(step),
        }
        Ok(Vec::new())
    }

    fn is_in_phase(&self) -> bool {
        self.kernel.items == 1 || self.loops.iter().any(|&(_, is_shared)| is_shared)
    }

    fn is_private(&self, memory: Id) -> bool {
        matches!(self.memories.get(&self.graph.storage(memory)), Some(Memory::Array { class: "Function", .. }))
    }

    fn value(&mut self, step: &NestStep) -> Result<Vec<Value>> {
        let (graph, node, inputs) = (self.graph, step.node(), step.inputs());
        let (scalar, lanes) = (graph.dtype(node).scalar(), usize::from(graph.dtype(node).lanes()));
        Ok(match (graph.op(node), graph.arg(node)) {
            (_, &Arg::Bits(bits)) => vec![self.out.constant(scalar, bits); lanes],
            (Op::Param | Op::Var, _) => {
                let mut arguments = self.kernel.params.iter().map(|(param, _)| param).chain(self.kernel.vars);
                let offset = 8 * arguments.position(|&argument| argument == node).unwrap_or(0) as i64;
                let (memory, at) = (Memory::Buffer { is_fixed: true, has_bytes: false }, self.given[2].clone());
                let (words, _) = self.out.load(&memory, &Span { at, offset, bytes: 8 }, TRUE);
                self.out.unpack(DType::U64.scalar(), &words, 4, 1, &mut self.packed)
            }
            (Op::Splat, _) => vec![self.input(inputs[0]).remove(0); lanes],
            (Op::Iota, _) => {
                (0..lanes as u64).map(|lane| self.out.constant(scalar, scalar::wrap(scalar, lane))).collect()
            }
            (Op::Concat, _) => self.inputs(step).concat(),
            (_, Arg::Lanes(picked)) => {
                let all = self.input(inputs[0]);
                picked.iter().map(|&lane| all[usize::from(lane)].clone()).collect()
            }
            (Op::Bitcast, _) => {
                let (from, all) = (graph.dtype(graph.sources(node)[0]).scalar(), self.input(inputs[0]));
                let words = self.out.pack(from, &all, 4, &self.packed);
                self.out.unpack(scalar, &words, 4, lanes, &mut self.packed)
            }
            (_, Arg::Custom(decl)) if decl.spelling.is_empty() => {
                self.input(*self.totals.get(&node).unwrap_or(&inputs[0]))
            }
            (_, Arg::Custom(decl)) => self.instruction(step, &decl.spelling)?,
            (op, _) => bail!(Unsupported, "vulkan has no {op} on {scalar}"),
        })
    }

    /// Writes the late stores.
    fn flush(&mut self) {
        std::mem::take(&mut self.late).into_iter().for_each(|step| _ = self.access(step));
    }

    /// A load or a store, whose operands are a memory, a place, an offset, a gate, the lanes in a run, and any value.
    fn access(&mut self, step: &NestStep) -> Vec<Value> {
        let (graph, sources, inputs) = (self.graph, self.graph.sources(step.node()), self.inputs(step));
        let (memory, dtype) =
            (&self.memories[&graph.storage(sources[0])], graph.dtype(*sources.get(5).unwrap_or(&step.node())));
        let (run, size) = (graph.const_bits(sources[4]).unwrap_or(1) as usize, dtype.scalar().bytes() as i64);
        let (out, mut lanes) = (&mut self.out, Vec::new());
        for first in (0..dtype.lanes().into()).step_by(run) {
            let [at, gate] = [1, 3].map(|operand| &inputs[operand][first.min(inputs[operand].len() - 1)]);
            let element =
                graph.const_int(sources[2]).unwrap_or(0) as i64 + if inputs[1].len() > 1 { 0 } else { first as i64 };
            let at = if matches!(memory, Memory::Array { .. }) { out.word("OpIMul", at, size) } else { at.clone() };
            let span = Span { at, offset: element * size, bytes: run as u64 * size as u64 };
            if let Some(stored) = inputs.get(5) {
                let close = out.open_if(gate);
                out.store(memory, &span, dtype.scalar(), &stored[first..first + run], &self.packed);
                out.lines(&close);
            } else {
                let (words, unit) = out.load(memory, &span, gate);
                lanes.extend(out.unpack(dtype.scalar(), &words, unit, run, &mut self.packed));
            }
        }
        lanes
    }

    /// Fills in a spelling for each lane. docs/vulkan.md lists what can stand in it.
    fn instruction(&mut self, step: &NestStep, spelling: &str) -> Result<Vec<Value>> {
        if spelling.ends_with("{move}") {
            return Ok(self.access(step));
        }
        let (graph, node, inputs) = (self.graph, step.node(), self.inputs(step));
        let results: Vec<Value> = (0..graph.dtype(node).lanes().max(1)).map(|_| self.out.fresh()).collect();
        for (lane, result) in results.iter().enumerate() {
            let hole = |hole: &str| {
                let (name, flag) = hole.split_at_checked(1)?;
                let (own, value) = match name.parse::<usize>() {
                    Ok(at) => (*graph.sources(node).get(at)?, inputs.get(at)?.get(lane).or(inputs[at].first())),
                    Err(_) => (Some(node).filter(|_| name == "r")?, Some(result)),
                };
                let scalar = graph.dtype(own).scalar();
                Some(match flag {
                    "" => value?.clone(),
                    "t" => self.out.kind(scalar).into(),
                    "s" => if scalar.is_signed() { "S" } else { "U" }.into(),
                    "b" => scalar.bits().to_string(),
                    "z" => scalar.bytes().to_string(),
                    _ => return None,
                })
            };
            let mut parts = spelling.split('{');
            let mut text = parts.next().unwrap_or_default().to_string();
            for part in parts {
                let Some((filled, rest)) = part.split_once('}').and_then(|(name, rest)| Some((hole(name)?, rest)))
                else {
                    bail!(
                        Compile,
                        "`{{{}}}` stands for nothing in {spelling:?}",
                        part.split('}').next().unwrap_or(part)
                    )
                };
                text.extend([&filled, rest]);
            }
            self.out.lines(&text.replace("%_", &format!("{result}_")));
        }
        Ok(results)
    }

    fn open(&mut self, step: &NestStep) -> Value {
        self.flush();
        let (range, limit, items) = (step.node(), self.input(step.inputs()[0]).remove(0), self.kernel.items);
        let (points, kind, out) = (self.kernel.points(range), kind(self.graph, range), &mut self.out);
        let is_shared = kind == AxisKind::Item && self.loops.iter().all(|&(_, is_shared)| !is_shared);
        let (first, stride) = match kind {
            AxisKind::Thread => (self.given[0].as_str(), MOST_GROUPS),
            _ if is_shared => (self.given[1].as_str(), items),
            _ => ("%u32_0", 1),
        };
        let (counter, first, limit) = match points.min() >= i32::MIN.into() && points.max() <= 1 << 30 {
            true => (
                "u32",
                first.into(),
                points
                    .value()
                    .map_or_else(|| out.set(&format!("OpUConvert %u32 {limit}")), |all| format!("%u32_{}", all as u32)),
            ),
            false => ("u64", out.set(&format!("OpUConvert %u64 {first}")), limit),
        };
        let (value, close) = if points.max() > stride.into() {
            self.needs.loops_over_groups |= kind == AxisKind::Thread;
            let (before, [head, body, again, after, value, next, test]) = (out.block(), [(); 7].map(|()| out.fresh()));
            out.lines(&format!(
                "OpBranch {head}; {head} = OpLabel; {value} = OpPhi %{counter} {first} {before} {next} {again};
                 {test} = OpSLessThan %bool {value} {limit}; OpLoopMerge {after} {again} None;
                 OpBranchConditional {test} {body} {after}; {body} = OpLabel"
            ));
            let step = format!("{next} = OpIAdd %{counter} {value} %{counter}_{stride}");
            (value, format!("OpBranch {again}; {again} = OpLabel; {step}; OpBranch {head}; {after} = OpLabel"))
        } else if points.min() < if is_shared { items.into() } else { 1 } {
            let test = out.set(&format!("OpSLessThan %bool {first} {limit}"));
            (first, out.open_if(&test))
        } else {
            (first, String::new())
        };
        self.loops.push((close, is_shared));
        if counter == "u64" { value } else { out.set(&format!("OpUConvert %u64 {value}")) }
    }
}
