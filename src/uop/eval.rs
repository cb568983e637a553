//! The reference evaluator. It defines what a graph means, at every stage of lowering.
//!
//! Loops run in order, a work group's items as a loop like any other. Float sums and products accumulate in `f64`.
//! It fails where a point of a loop reads an element of a param that another point writes.

use hashbrown::HashMap;

use super::races::Races;
use super::updates::{self, Update};
use super::{Arg, DType, Graph, Id, Meaning, Nest, Op, Scalar, StepKind, scalar};
use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::float_mode::with_standard_floats;

/// The lanes of an expression without params, encoded as in [`scalar`]. `var` gives the lanes of each `var` node.
///
/// ```
/// use uopc::uop::{Graph, Op, eval};
///
/// let mut graph = Graph::new();
/// let n = graph.var("n", 0, 9);
/// let square = graph.apply(Op::Mul, &[n, n]);
/// assert_eq!(eval::value(&graph, square, |_| Some(vec![7]))?, [49]);
/// # Ok::<(), uopc::Error>(())
/// ```
pub fn value(graph: &Graph, root: Id, var: impl Fn(Id) -> Option<Vec<u64>>) -> Result<Vec<u64>> {
    Evaluator::new(graph, root)?.run(&mut [], &[], var).map(<[u64]>::to_vec)
}

/// A kernel or an expression, ready to be run many times.
#[derive(Debug)]
pub struct Evaluator {
    instructions: Vec<Instruction>,
    registers: Vec<u64>,
    locals: Vec<Vec<u8>>,
    meanings: Vec<(Evaluator, Vec<Id>)>,
    result: Register,
    races: Option<Races>,
}

/// A run of lanes in the register file.
#[derive(Clone, Copy, Debug)]
struct Register {
    first: usize,
    dtype: DType,
}

impl Register {
    fn lanes(self) -> std::ops::Range<usize> {
        self.first..self.first + usize::from(self.dtype.lanes())
    }

    /// A scalar stands for itself in every lane.
    fn lane(self, lane: usize) -> usize {
        self.first + if self.dtype.is_vector() { lane } else { 0 }
    }
}

#[derive(Clone, Copy, Debug)]
enum Memory {
    Param { slot: usize, size: u64 },
    Local { position: usize, size: u64 },
}

#[derive(Debug)]
enum Action {
    Nothing,
    Var(Id, String),
    Lanewise(Op),
    Rearrange(Op, Arg),
    Custom(usize),
    Load(Memory),
    Store(Memory),
    Open { close: usize },
    Close { open: usize },
    Start(Op),
    Fold(Op),
}

#[derive(Debug)]
struct Instruction {
    action: Action,
    output: Register,
    inputs: Vec<Register>,
}

fn accumulator_of(fold: Op, scalar: Scalar) -> Scalar {
    if scalar.is_float() && fold != Op::Max { Scalar::F64 } else { scalar }
}

/// The updates of a statement, whichever of its slots turn out to share a buffer.
fn possible_updates(graph: &Graph, body: Id) -> Vec<Update> {
    if !graph.op(body).is_statement() {
        return Vec::new();
    }
    let written: Vec<Id> =
        updates::stores(graph, body).iter().map(|&(store, _)| graph.storage(graph.sources(store)[0])).collect();
    // To read a param again changes nothing, unless the kernel writes it in its own right.
    let is_like = |a: Id, b: Id| [a, b].map(|id| graph.op(id)) == [Op::Param; 2] && graph.size(a) == graph.size(b);
    updates::updates(graph, body, |read, stored| read == stored || (is_like(read, stored) && !written.contains(&read)))
}

impl Evaluator {
    /// Prepares a kernel, a statement or a value.
    pub fn new(graph: &Graph, root: Id) -> Result<Self> {
        let body = if graph.op(root) == Op::Kernel { graph.sources(root)[0] } else { root };
        let found = possible_updates(graph, body);
        if found.iter().all(|update| update.skipped(graph).is_empty()) {
            return Self::prepare(graph, body, &found);
        }
        let mut own = Graph::new();
        let copy = own.import(graph, body);
        let found = possible_updates(&own, copy);
        let copy = updates::tied(&mut own, copy, &found);
        let mut this = Self::prepare(&own, copy, &possible_updates(&own, copy))?;
        let vars = graph.postorder(body).into_iter().filter(|&id| graph.op(id) == Op::Var);
        let vars: HashMap<u64, Id> = vars.map(|var| (graph.fingerprint(var), var)).collect();
        for instruction in &mut this.instructions {
            if let Action::Var(var, _) = &mut instruction.action {
                *var = vars[&own.fingerprint(*var)];
            }
        }
        Ok(this)
    }

    fn prepare(graph: &Graph, root: Id, updates: &[Update]) -> Result<Self> {
        let nest = Nest::new(graph, root)?;
        let races = Races::new(graph, root, &nest, updates);
        let nothing = Register { first: 0, dtype: DType::VOID };
        let mut this =
            Self { instructions: vec![], registers: vec![0], locals: vec![], meanings: vec![], result: nothing, races };
        let mut memories: HashMap<u32, Memory> = HashMap::new();
        for (position, step) in nest.steps().iter().enumerate() {
            let (node, inputs) = (step.node(), step.inputs());
            let (op, dtype) = (graph.op(node), graph.dtype(node));
            let output = Register { first: this.registers.len(), dtype };
            // An accumulator keeps its wide value behind its rounded one.
            let copies = if step.kind() == StepKind::Start { 2 } else { 1 };
            this.registers
                .resize(output.first + copies * usize::from(dtype.lanes()), graph.const_bits(node).unwrap_or(0));
            let action = match (step.kind(), op) {
                (StepKind::Open, _) => Action::Open { close: 0 },
                (StepKind::Close, _) => {
                    this.instructions[inputs[0] as usize].action = Action::Open { close: position };
                    Action::Close { open: inputs[0] as usize }
                }
                (StepKind::Start, _) => Action::Start(graph.fold_op(node).unwrap_or(Op::Add)),
                (StepKind::Fold, _) => Action::Fold(graph.fold_op(node).unwrap_or(Op::Add)),
                (_, Op::Param | Op::Local) => {
                    memories.insert(position as u32, this.declare(graph, node));
                    Action::Nothing
                }
                (_, Op::Load) => Action::Load(memories[&inputs[0]]),
                (_, Op::Store) => Action::Store(memories[&inputs[0]]),
                _ => this.pure_action(graph, node)?,
            };
            let inputs = inputs.iter().map(|&input| this.instructions[input as usize].output).collect();
            this.instructions.push(Instruction { action, output, inputs });
        }
        this.result = nest.result().map_or(nothing, |step| this.instructions[step as usize].output);
        Ok(this)
    }

    fn declare(&mut self, graph: &Graph, node: Id) -> Memory {
        let size = graph.size(node);
        if graph.op(node) == Op::Param {
            return Memory::Param { slot: graph.slot(node).unwrap_or(0) as usize, size };
        }
        self.locals.push(vec![0; size as usize * graph.dtype(node).bytes()]);
        Memory::Local { position: self.locals.len() - 1, size }
    }

    fn pure_action(&mut self, graph: &Graph, node: Id) -> Result<Action> {
        Ok(match (graph.op(node), graph.arg(node)) {
            (Op::Const, _) => Action::Nothing,
            (Op::Var, _) => Action::Var(node, graph.name(node).unwrap_or_default().into()),
            (_, Arg::Custom(decl)) => {
                let Some(Meaning { graph, operands, result }) = &decl.meaning else {
                    bail!(Unsupported, "op `{}` is declared without a meaning", decl.name)
                };
                ensure!(
                    graph.dtype(*result) == decl.result,
                    Invalid,
                    "the meaning of `{}` has another dtype",
                    decl.name
                );
                self.meanings.push((Evaluator::new(graph, *result)?, operands.clone()));
                Action::Custom(self.meanings.len() - 1)
            }
            (op @ (Op::Bitcast | Op::Splat | Op::Iota | Op::Concat | Op::Pick | Op::Across | Op::Prefetch), arg) => {
                Action::Rearrange(op, arg.clone())
            }
            (op, _) if op.lanewise_arity().is_some() => Action::Lanewise(op),
            (op, _) => bail!(Unsupported, "{op} has no value"),
        })
    }

    /// Runs once, and returns the lanes of the root if it is a value. Slot `s` is `buffers[slots[s]]`, in
    /// little-endian bytes, so one buffer can fill several slots. `var` gives the lanes of each `var` node.
    pub fn run(
        &mut self,
        buffers: &mut [&mut [u8]],
        slots: &[usize],
        var: impl Fn(Id) -> Option<Vec<u64>>,
    ) -> Result<&[u64]> {
        with_standard_floats(|| self.run_dyn(buffers, slots, &var))?;
        Ok(if self.result.dtype == DType::VOID { &[] } else { &self.registers[self.result.lanes()] })
    }

    fn run_dyn(
        &mut self,
        buffers: &mut [&mut [u8]],
        slots: &[usize],
        var: &dyn Fn(Id) -> Option<Vec<u64>>,
    ) -> Result<()> {
        let Self { instructions, registers, locals, meanings, races, .. } = self;
        let mut races = races.as_mut().and_then(|races| races.start(slots).then_some(races));
        let mut next = 0;
        while let Some(Instruction { action, output, inputs }) = instructions.get(next) {
            next += 1;
            match action {
                Action::Nothing => {}
                Action::Var(node, name) => {
                    let lanes = var(*node).filter(|lanes| lanes.len() == output.lanes().len());
                    let Some(lanes) = lanes else {
                        bail!(Binding, "variable {name:?} has no value of {}", output.dtype)
                    };
                    registers[output.lanes()].copy_from_slice(&lanes);
                }
                Action::Lanewise(op) => lanewise(*op, registers, *output, inputs),
                Action::Rearrange(op, arg) => rearrange(*op, arg, registers, *output, inputs),
                Action::Custom(position) => {
                    let (meaning, operands) = &mut meanings[*position];
                    let operand = |node| {
                        Some(registers[inputs.get(operands.iter().position(|&id| id == node)?)?.lanes()].to_vec())
                    };
                    meaning.run_dyn(&mut [], &[], &operand)?;
                    registers[output.lanes()].copy_from_slice(&meaning.registers[meaning.result.lanes()]);
                }
                Action::Load(memory) | Action::Store(memory) => {
                    let bytes = bytes_of(*memory, inputs[0].dtype, buffers, slots, locals)?;
                    let touches = access(matches!(action, Action::Store(_)), bytes, registers, *output, inputs);
                    if let Some(races) = races.as_mut().filter(|_| touches) {
                        races.touch(next - 1, registers[inputs[1].first] as usize)?;
                    }
                }
                Action::Open { close } => {
                    registers[output.first] = 0;
                    if registers[inputs[0].first] as i64 <= 0 {
                        next = close + 1;
                    } else if let Some(races) = &mut races {
                        races.enter(next - 1, true);
                    }
                }
                Action::Close { open } => {
                    registers[inputs[0].first] += 1;
                    if registers[inputs[0].first] < registers[instructions[*open].inputs[0].first] {
                        next = open + 1;
                        races.iter_mut().for_each(|races| races.enter(*open, false));
                    } else if let Some(races) = &mut races {
                        races.leave(*open);
                    }
                }
                Action::Start(fold) => {
                    let (lanes, narrow) = (output.lanes(), output.dtype.scalar());
                    registers[lanes.end..][..lanes.len()].fill(scalar::identity(*fold, accumulator_of(*fold, narrow)));
                    registers[lanes].fill(scalar::identity(*fold, narrow));
                }
                Action::Fold(fold) => accumulate(*fold, registers, inputs[0], inputs[1]),
            }
        }
        Ok(())
    }
}

fn bytes_of<'a>(
    memory: Memory,
    dtype: DType,
    buffers: &'a mut [&mut [u8]],
    slots: &[usize],
    locals: &'a mut [Vec<u8>],
) -> Result<&'a mut [u8]> {
    match memory {
        Memory::Local { position, size } => Ok(&mut locals[position][..size as usize * dtype.bytes()]),
        Memory::Param { slot, size } => {
            let buffer = slots.get(slot).and_then(|&position| buffers.get_mut(position));
            let bytes = buffer.and_then(|buffer| buffer.get_mut(..size as usize * dtype.bytes()));
            bytes
                .ok_or_else(|| Error::new(ErrorKind::Binding, format!("slot {slot} needs a buffer of {dtype}[{size}]")))
        }
    }
}

fn lanewise(op: Op, registers: &mut [u64], output: Register, inputs: &[Register]) {
    let operand = inputs[inputs.len() - 1].dtype.scalar();
    for (lane, at) in output.lanes().enumerate() {
        let lanes = [0, 1, 2].map(|position| inputs.get(position).map_or(0, |input| registers[input.first + lane]));
        registers[at] = scalar::apply_in_mode(op, output.dtype.scalar(), operand, lanes).unwrap_or(0);
    }
}

fn rearrange(op: Op, arg: &Arg, registers: &mut [u64], output: Register, inputs: &[Register]) {
    let (earlier, rest) = registers.split_at_mut(output.first);
    let (lanes, kind) = (&mut rest[..output.lanes().len()], output.dtype.scalar());
    let first = inputs.first().map_or(&[][..], |input| &earlier[input.lanes()]);
    let mut fill =
        |values: &mut dyn Iterator<Item = u64>| lanes.iter_mut().zip(values).for_each(|(lane, value)| *lane = value);
    match (op, arg) {
        (Op::Splat, _) => fill(&mut std::iter::repeat(first[0])),
        (Op::Iota, _) => fill(&mut (0..).map(|lane| scalar::wrap(kind, lane))),
        (Op::Bitcast, _) => {
            let width = inputs[0].dtype.scalar().bytes();
            let bytes: Vec<u8> = first.iter().flat_map(|lane| lane.to_le_bytes().into_iter().take(width)).collect();
            fill(&mut bytes.chunks(kind.bytes()).map(|bytes| read_lane(kind, bytes)));
        }
        (_, Arg::Lanes(picked)) => fill(&mut picked.iter().map(|&lane| first[usize::from(lane)])),
        (_, Arg::Fold(fold)) => {
            let step = |a, b| scalar::apply_in_mode(*fold, kind, kind, [a, b, 0]).unwrap_or(0);
            fill(&mut first.iter().copied().reduce(step).into_iter());
        }
        // A `prefetch` is its first source, and `fill` stops after that one's lanes.
        _ => fill(&mut inputs.iter().flat_map(|input| earlier[input.lanes()].iter().copied())),
    }
}

fn read_lane(kind: Scalar, bytes: &[u8]) -> u64 {
    scalar::wrap(kind, bytes.iter().rev().fold(0, |lane, &byte| lane << 8 | u64::from(byte)))
}

/// Returns whether any lane touched memory.
fn access(stores: bool, bytes: &mut [u8], registers: &mut [u64], output: Register, inputs: &[Register]) -> bool {
    let (moved, gate) = if stores { (inputs[2], inputs.get(3)) } else { (output, inputs.get(2)) };
    let (index, kind, mut touches) = (inputs[1], moved.dtype.scalar(), false);
    for (lane, at) in moved.lanes().enumerate() {
        let element = registers[index.lane(lane)].wrapping_add(if index.dtype.is_vector() { 0 } else { lane as u64 });
        let open =
            gate.is_none_or(|gate| registers[gate.lane(lane)] != 0) && element < (bytes.len() / kind.bytes()) as u64;
        touches |= open;
        let place = open.then(|| &mut bytes[element as usize * kind.bytes()..][..kind.bytes()]);
        match place {
            Some(place) if stores => place.copy_from_slice(&registers[at].to_le_bytes()[..kind.bytes()]),
            None if stores => {}
            place => registers[at] = place.map_or(0, |place| read_lane(kind, place)),
        }
    }
    touches
}

fn accumulate(fold: Op, registers: &mut [u64], accumulator: Register, value: Register) {
    let narrow = accumulator.dtype.scalar();
    let (wide, lanes) = (accumulator_of(fold, narrow), accumulator.lanes().len());
    for (at, from) in accumulator.lanes().zip(value.lanes()) {
        let term = scalar::cast(narrow, wide, registers[from]);
        registers[at + lanes] = scalar::apply_in_mode(fold, wide, wide, [registers[at + lanes], term, 0]).unwrap_or(0);
        registers[at] = scalar::cast(wide, narrow, registers[at + lanes]);
    }
}
