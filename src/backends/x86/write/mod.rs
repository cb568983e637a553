//! Lays selected instructions out in loops, as assembly with any number of registers.

mod access;
mod loops;
mod pointers;
mod template;

use std::fmt::{self, Write};

use hashbrown::HashMap;

use self::loops::Level;
use self::pointers::Pointer;
use super::isa::Isa;
use super::select::{ACCUMULATOR, ADDRESS, BROADCAST, BYTES, FOLD, INTERLEAVE, SAME, STREAM, WORD, in_vector_register};
use crate::error::{Result, bail};
use crate::lower::render::Kernel;
use crate::uop::{DType, Graph, Id, Nest, NestStep, Op, StepKind};

/// Adds a line to the innermost open loop, or to the one at a depth.
macro_rules! emit {
    ($writer:expr, at $depth:expr, $($line:tt)*) => {{
        let (depth, text) = ($depth, format_args!($($line)*));
        _ = std::fmt::Write::write_fmt(&mut $writer.levels[depth].text, format_args!("{text}\n"));
    }};
    ($writer:expr, $($line:tt)*) => { emit!($writer, at $writer.depth(), $($line)*) };
}
use emit;

/// The start of the frame is for accesses that go byte by byte. Locals follow, aligned to a cache line.
const LINE_BYTES: u64 = 64;

/// A register under one of its names: `z`, `y`, `x`, `k`, `q`, `d`, `w` or `b`, and its number.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Register(u8, u32);

const ARGUMENTS: Register = Register(b'q', 0);
const FIRST_TASK: Register = Register(b'q', 1);
const END_OF_TASKS: Register = Register(b'q', 2);

impl Register {
    fn letter(dtype: DType) -> u8 {
        match dtype.bytes() {
            _ if !in_vector_register(dtype) => b'q',
            64 => b'z',
            32 => b'y',
            _ => b'x',
        }
    }

    fn named(self, letter: u8) -> Self {
        Self(letter, self.1)
    }

    fn is_vector(self) -> bool {
        matches!(self.0, b'x' | b'y' | b'z')
    }
}

impl fmt::Display for Register {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char(self.0.into()).and_then(|()| self.1.fmt(f))
    }
}

/// Where the value of a step is.
#[derive(Clone, Copy)]
enum Place {
    Nowhere,
    Register(Register),
    /// It is made where it is needed.
    Constant,
    /// The counter of an unrolled loop.
    Point(i32),
    /// A load that is left to its only user.
    Loaded(Pointer),
    /// The same for one lane that stands for all.
    Broadcast(Pointer),
    /// The start of a buffer.
    Buffer(Pointer),
}

struct Writer<'a> {
    isa: Isa,
    kernel: &'a Kernel<'a>,
    graph: &'a Graph,
    nest: &'a Nest,
    steps: &'a [NestStep],
    places: Vec<Place>,
    /// For each step, how many loops are around it.
    depths: Vec<usize>,
    /// For each step, how often it is used, and by which step last.
    uses: Vec<(u32, u32)>,
    /// For each step, how many stores and edges of loops come before it.
    epochs: Vec<u32>,
    levels: Vec<Level>,
    registers: u32,
    accumulators: HashMap<u64, Register>,
    data: HashMap<String, usize>,
    frame_bytes: u64,
}

pub(super) fn write(kernel: &Kernel<'_>, isa: Isa) -> Result<String> {
    let (graph, nest, steps) = (kernel.graph, kernel.nest, kernel.nest.steps());
    let (mut uses, mut epochs, mut epoch) = (vec![(0, 0); steps.len()], Vec::with_capacity(steps.len()), 0);
    for (position, step) in steps.iter().enumerate() {
        step.inputs().iter().for_each(|&input| uses[input as usize] = (uses[input as usize].0 + 1, position as u32));
        epochs.push(epoch);
        epoch += u32::from(matches!(graph.op(step.node()), Op::Store | Op::Range));
    }
    let mut writer = Writer {
        isa,
        kernel,
        graph,
        nest,
        steps,
        places: Vec::with_capacity(steps.len()),
        depths: Vec::with_capacity(steps.len()),
        uses,
        epochs,
        levels: vec![Level::outside_loops(LINE_BYTES)],
        registers: END_OF_TASKS.1,
        accumulators: HashMap::new(),
        data: HashMap::new(),
        frame_bytes: LINE_BYTES,
    };
    writer.write_steps(steps.len())?;
    // No other fence orders streaming stores before what tells other threads that they are done.
    if steps.iter().any(|step| spelling(graph, step.node()) == STREAM) {
        emit!(writer, "sfence");
    }
    let mut text = format!("; {}\n.isa {}\n.frame {}\n", kernel.name, isa.name(), writer.frame_bytes);
    let mut data: Vec<_> = writer.data.into_iter().collect();
    data.sort_unstable_by_key(|&(_, number)| number);
    data.iter().for_each(|(bytes, _)| text.extend([".data ", bytes, "\n"]));
    Ok(text + &writer.levels[0].text)
}

/// The text with two more hexadecimal digits.
pub(super) fn with_hex(mut text: String, byte: u8) -> String {
    text.extend([byte >> 4, byte & 15].map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)])));
    text
}

/// Empty for what is no declared op.
fn spelling(graph: &Graph, node: Id) -> &str {
    graph.declared(node).map_or("", |op| &op.spelling)
}

impl Writer<'_> {
    fn depth(&self) -> usize {
        self.levels.len() - 1
    }

    fn node(&self, step: u32) -> Id {
        self.steps[step as usize].node()
    }

    fn dtype(&self, step: u32) -> DType {
        self.graph.dtype(self.node(step))
    }

    fn bits(&self, step: u32) -> Option<u64> {
        self.graph.const_bits(self.node(step))
    }

    /// The value of a constant that an instruction can hold.
    fn immediate(&self, step: u32) -> Option<i32> {
        i32::try_from(self.bits(step)? as i64).ok()
    }

    /// The letter of a result's register. A mask is as wide as its first source.
    fn letter(&self, dtype: DType, inputs: &[u32]) -> u8 {
        let is_mask = dtype.is_bool() && dtype.is_vector();
        Register::letter(inputs.first().filter(|_| is_mask).map_or(dtype, |&first| self.dtype(first)))
    }

    fn fresh(&mut self, letter: u8) -> Register {
        self.registers += 1;
        Register(letter, self.registers)
    }

    /// Writes the steps that have no place yet, up to this one.
    fn write_steps(&mut self, end: usize) -> Result<()> {
        while self.places.len() < end {
            let position = self.places.len();
            let Some((points, close)) = self.unrolled(position) else {
                let place = self.step(position)?;
                self.settle(place);
                continue;
            };
            for point in 0..points {
                self.places.truncate(position);
                self.depths.truncate(position);
                self.settle(Place::Point(point));
                self.write_steps(close)?;
            }
            self.settle(Place::Nowhere);
        }
        Ok(())
    }

    fn settle(&mut self, place: Place) {
        self.places.push(place);
        self.depths.push(self.depth());
    }

    fn step(&mut self, position: usize) -> Result<Place> {
        let (graph, step) = (self.graph, &self.steps[position]);
        let (node, inputs) = (step.node(), step.inputs());
        let text = spelling(graph, node);
        Ok(match (step.kind(), graph.op(node)) {
            (StepKind::Open, _) => Place::Register(self.open(position)),
            (StepKind::Close, _) => self.close(),
            (StepKind::Start, _) => {
                let &[_, number, identity] = graph.sources(graph.sources(node)[0]) else { return Ok(Place::Nowhere) };
                let accumulator = self.constant(identity, self.depth());
                self.accumulators.insert(graph.const_bits(number).unwrap_or(0), accumulator);
                Place::Register(accumulator)
            }
            (StepKind::Fold, _) => {
                let (accumulator, value) = (self.register(inputs[0]), self.register(inputs[1]));
                emit!(self, "{} {accumulator}, {value}", if value.is_vector() { "vmovaps" } else { "mov" });
                Place::Nowhere
            }
            (_, Op::Const) => Place::Constant,
            (_, Op::Param) => {
                let position = self.kernel.params.iter().position(|&(param, _)| param == node);
                Place::Buffer(Pointer::at(self.argument(position)))
            }
            (_, Op::Var) => {
                let var = self.kernel.vars.iter().position(|&var| var == node);
                Place::Register(self.argument(var.map(|var| self.kernel.params.len() + var)))
            }
            (_, Op::Local) => self.local(graph.size(node) * graph.dtype(node).bytes() as u64)?,
            (_, Op::Load) => self.load(position as u32),
            (_, Op::Store) => self.store(inputs),
            (_, Op::Prefetch) => self.prefetch(position as u32),
            (_, Op::Custom) => match text {
                ADDRESS => Place::Nowhere,
                ACCUMULATOR => Place::Register(self.accumulators[&self.bits(inputs[1]).unwrap_or(0)]),
                SAME if self.is_another_view(position as u32) => self.reread(position as u32),
                INTERLEAVE => {
                    emit!(self, "{INTERLEAVE}");
                    Place::Register(self.register(inputs[0]))
                }
                SAME | FOLD | STREAM => {
                    Place::Register(self.register(inputs[0]).named(self.letter(graph.dtype(node), inputs)))
                }
                _ if text.starts_with(BYTES) => Place::Constant,
                BROADCAST => match self.places[inputs[0] as usize] {
                    Place::Loaded(from) if self.isa.has_evex() && self.may_defer(position as u32) => {
                        Place::Broadcast(from)
                    }
                    _ => Place::Register(self.fill(text, graph.dtype(node), inputs)?),
                },
                WORD if matches!(self.places[inputs[0] as usize], Place::Loaded(_)) => self.reread(position as u32),
                _ => Place::Register(self.fill(text, graph.dtype(node), inputs)?),
            },
            _ => bail!(Unsupported, "no rule selects an instruction for `{}`", graph.brief(node)),
        })
    }

    fn argument(&mut self, position: Option<usize>) -> Register {
        let register = self.fresh(b'q');
        emit!(self, "mov {register}, [{ARGUMENTS} + {}]", 8 * position.unwrap_or(0));
        register
    }

    /// A local's bytes are free again when its loop closes.
    fn local(&mut self, bytes: u64) -> Result<Place> {
        let (depth, most) = (self.depth(), self.kernel.target.local_bytes() * 3 / 2);
        let start = self.levels[depth].frame_bytes;
        self.levels[depth].frame_bytes += bytes.max(1).next_multiple_of(LINE_BYTES);
        self.frame_bytes = self.frame_bytes.max(self.levels[depth].frame_bytes);
        if self.frame_bytes > most {
            bail!(Limit, "its locals take more than {most} bytes of stack");
        }
        Ok(Place::Buffer(Pointer::in_frame(start as i32)))
    }

    /// The value of a step in a register. A constant is made before the innermost loop, once.
    fn register(&mut self, step: u32) -> Register {
        match self.places[step as usize] {
            Place::Register(register) => self.used(register),
            Place::Point(point) => {
                let register = self.fresh(b'q');
                emit!(self, "mov {register}, {point}");
                register
            }
            Place::Loaded(pointer) => {
                let register = self.read(self.dtype(step), pointer);
                self.places[step as usize] = Place::Register(register);
                register
            }
            Place::Broadcast(pointer) => {
                let register = self.fresh(Register::letter(self.dtype(step)));
                emit!(self, "vbroadcastss {register}, {pointer}");
                self.places[step as usize] = Place::Register(register);
                register
            }
            _ => {
                let (node, depth) = (self.node(step), self.depth());
                if let Some(&register) = self.levels[depth].constants.get(&node) {
                    return register;
                }
                let register = self.constant(node, depth - usize::from(self.levels[depth].is_innermost));
                self.levels[depth].constants.insert(node, register);
                register
            }
        }
    }

    fn constant(&mut self, node: Id, depth: usize) -> Register {
        let register = self.fresh(Register::letter(self.graph.dtype(node)));
        match self.graph.const_bits(node) {
            Some(bits) if !register.is_vector() => emit!(self, at depth, "mov {register}, {}", bits as i64),
            Some(0) => emit!(self, at depth, "vxorps {register}, {register}, {register}"),
            _ => {
                let number = self.data(node);
                emit!(self, at depth, "vmovups {register}, [c{number}]");
            }
        }
        register
    }

    /// The number of a constant in memory, where it fills a register.
    fn data(&mut self, node: Id) -> usize {
        match self.graph.const_bits(node) {
            Some(bits) => {
                let lane = &bits.to_le_bytes()[..self.graph.dtype(node).scalar().bytes()];
                self.repeated(lane.iter().copied().fold(String::new(), with_hex))
            }
            None => self.repeated(spelling(self.graph, node)[BYTES.len()..].into()),
        }
    }

    fn repeated(&mut self, hexadecimal: String) -> usize {
        let next = self.data.len();
        *self.data.entry(hexadecimal).or_insert(next)
    }
}
