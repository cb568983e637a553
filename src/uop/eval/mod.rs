//! The reference evaluator. It defines what a graph means, at every stage of lowering.
//!
//! Loops run in order, a work group's items as a loop like any other. Float sums and products accumulate in `f64`.
//! It fails where a point of a loop reads an element of a param that another point writes, and where a work group
//! lacks a barrier or a wait.

mod group;
mod memory;
mod prepare;
mod races;
mod tiles;

use group::Group;
use memory::{Elements, Memories, Memory, read_lane};
use races::Races;
use tiles::View;

use super::{Arg, DType, Engine, Graph, Id, Op, Scalar, scalar};
use crate::error::{Result, bail};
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
    /// Only where there is something to check.
    group: Option<Group>,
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

#[derive(Debug)]
enum Action {
    Nothing,
    Var(Id, String),
    Lanewise(Op),
    Rearrange(Op, Arg),
    Custom(usize),
    Access { op: Op, fold: Option<Op>, memory: Memory, item: Option<usize> },
    Copy(Box<[View; 2]>),
    Multiply(Box<[View; 3]>),
    Barrier,
    OpenBatch(Engine),
    CloseBatch,
    Wait(Engine),
    Open { close: usize },
    Close { open: usize, ends_group: bool },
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

impl Evaluator {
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
        let Self { instructions, registers, locals, meanings, races, group, .. } = self;
        group.iter_mut().for_each(Group::reset);
        let mut memories = Memories { buffers, slots, locals, group: group.as_mut() };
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
                &Action::Access { op, fold, memory, item } => {
                    let item = item.map(|item| registers[item]);
                    let mask = if op == Op::Shuffle { registers[inputs[2].first] } else { 0 };
                    let part = if memory.parts > 1 { (item.unwrap_or(0) ^ mask).min(memory.parts) } else { 0 };
                    // Outside the item loops every item loads, and the first one stores.
                    let (agent, engine) =
                        if op == Op::Store { (item.or(Some(0)), Some(Engine::Copy)) } else { (item, None) };
                    let elements = memories.open(memory, agent, engine)?;
                    let touches =
                        access((op, fold), elements, [part * memory.size, memory.size], registers, *output, inputs)?;
                    if let Some(races) = races.as_mut() {
                        races.touch(next - 1, touches.then(|| registers[inputs[1].first] as usize))?;
                    }
                }
                Action::Copy(views) => tiles::copy(&mut memories, registers, views)?,
                Action::Multiply(views) => {
                    tiles::multiply(&mut memories, registers, views, registers[inputs[3].first] != 0)?
                }
                Action::Barrier => memories.group.iter_mut().for_each(|group| group.barrier()),
                Action::OpenBatch(engine) => memories.group.iter_mut().for_each(|group| group.open_batch(*engine)),
                Action::CloseBatch => memories.group.iter_mut().for_each(|group| group.close_batch()),
                Action::Wait(engine) => {
                    memories.group.iter_mut().for_each(|group| group.wait(*engine, registers[inputs[0].first]))
                }
                Action::Open { close } => {
                    registers[output.first] = 0;
                    if registers[inputs[0].first] as i64 <= 0 {
                        next = close + 1;
                    } else if let Some(races) = &mut races {
                        races.enter(next - 1, true);
                    }
                }
                Action::Close { open, ends_group } => {
                    memories.group.iter_mut().filter(|_| *ends_group).try_for_each(|group| group.finish())?;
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
        memories.group.map_or(Ok(()), Group::finish)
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

/// A load, a store or a shuffle among `size` elements from `first` on. Returns whether any lane touched one.
fn access(
    (op, fold): (Op, Option<Op>),
    mut elements: Elements,
    [first, size]: [u64; 2],
    registers: &mut [u64],
    output: Register,
    inputs: &[Register],
) -> Result<bool> {
    let (moved, gate) = if op.is_store() { (inputs[2], inputs.get(3)) } else { (output, inputs.get(2)) };
    let (index, gate, mut touches) = (inputs[1], gate.filter(|_| op != Op::Shuffle), false);
    for (lane, at) in moved.lanes().enumerate() {
        let element = registers[index.lane(lane)].wrapping_add(if index.dtype.is_vector() { 0 } else { lane as u64 });
        let is_open = gate.is_none_or(|gate| registers[gate.lane(lane)] != 0) && element < size;
        touches |= is_open;
        match (op, is_open) {
            (Op::Store, true) => elements.write(first + element, registers[at])?,
            (Op::Atomic, true) => {
                let (kind, terms) = (moved.dtype.scalar(), [elements.read(first + element)?, registers[at], 0]);
                elements.write(
                    first + element,
                    fold.and_then(|fold| scalar::apply_in_mode(fold, kind, kind, terms)).unwrap_or(0),
                )?
            }
            (Op::Store | Op::Atomic, false) => {}
            _ => registers[at] = if is_open { elements.read(first + element)? } else { 0 },
        }
    }
    Ok(touches)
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
