//! Turns what the queue rules leave into a command buffer, binding every value as early as it can be.

mod statements;
mod streams;
mod values;

use std::collections::BTreeMap;

use hashbrown::HashMap;

use super::command_buffer::{CommandBuffer, Fixed, Input, InputSlot, Slot, Step};
use crate::error::{Result, bail};
use crate::uop::{Command, Graph, Id, IdMap, Op, Role, Scalar};

/// When a value is known.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Time {
    Encode,
    Link,
    /// In the first replay, and again when an input of this mask changes.
    Change(u64),
    Replay,
}

impl Time {
    fn join(self, other: Time) -> Time {
        match (self, other) {
            (Time::Replay, _) | (_, Time::Replay) => Time::Replay,
            (Time::Change(a), Time::Change(b)) => Time::Change(a | b),
            (Time::Change(mask), _) | (_, Time::Change(mask)) => Time::Change(mask),
            (Time::Link, _) | (_, Time::Link) => Time::Link,
            _ => Time::Encode,
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Value {
    slot: Slot,
    time: Time,
}

/// Weights seldom change, so they share the bits from here on and leave the others to what does.
const FIRST_WEIGHT_BIT: u32 = 48;

struct Assembler<'a> {
    graph: &'a Graph,
    out: CommandBuffer,
    /// By node. The slot of a void node means nothing.
    values: Vec<Value>,
    /// The size in bytes of each node as a part of `words`.
    lengths: Vec<u64>,
    /// The steps of each node that is made in every replay, kept until a statement needs it.
    deferred: IdMap<Vec<Step>>,
    /// The steps of the node at hand that belong there.
    pending: Vec<Step>,
    /// Steps by the mask that they wait for. A mask sorts after its subsets, so values precede their uses.
    on_change: BTreeMap<u64, Vec<Step>>,
    constants: HashMap<u64, Slot>,
    fixed: HashMap<Fixed, Slot>,
    inputs: HashMap<Input, Value>,
    computed: HashMap<(Op, Slot, Slot), Value>,
    buffers: HashMap<String, usize>,
    /// The `code` or `kernel` node of each of `out.kernels`.
    callees: Vec<Id>,
    bits_given: [u32; 2],
}

/// Fills in the host programs of `tables`, and returns them with the node of each kernel.
pub(super) fn assemble(graph: &Graph, root: Id, tables: CommandBuffer) -> Result<(CommandBuffer, Vec<Id>)> {
    let mut this = Assembler {
        graph,
        buffers: tables.buffers.iter().enumerate().map(|(position, buffer)| (buffer.name.clone(), position)).collect(),
        out: tables,
        values: vec![Value { slot: 0, time: Time::Encode }; graph.len()],
        lengths: vec![0; graph.len()],
        deferred: IdMap::default(),
        pending: Vec::new(),
        on_change: BTreeMap::new(),
        constants: HashMap::new(),
        fixed: HashMap::new(),
        inputs: HashMap::new(),
        computed: HashMap::new(),
        callees: Vec::new(),
        bits_given: [0; 2],
    };
    this.constant(0);
    for id in graph.postorder_where(root, |id| !matches!(graph.op(id), Op::Kernel | Op::Code | Op::Buffer)) {
        this.values[id.index()] = this.node(id)?;
        this.measure(id);
        if !this.pending.is_empty() {
            this.deferred.insert(id, std::mem::take(&mut this.pending));
        }
    }
    this.write_changes();
    this.write_statements(root)?;
    // Each release was written backwards, so that all of them now run in the reverse order of their making.
    this.out.drop.reverse();
    Ok((this.out, this.callees))
}

impl Assembler<'_> {
    fn value(&self, id: Id) -> Value {
        self.values[id.index()]
    }

    fn latest(&self, sources: &[Id]) -> Time {
        sources.iter().fold(Time::Encode, |time, &source| time.join(self.value(source).time))
    }

    fn new_slot(&mut self, first_value: u64) -> Slot {
        self.out.slots.push(first_value);
        self.out.slots.len() as Slot - 1
    }

    fn emit(&mut self, time: Time, step: Step) {
        match time {
            Time::Encode | Time::Link => self.out.link.push(step),
            Time::Change(mask) => self.on_change.entry(mask).or_default().push(step),
            Time::Replay => self.pending.push(step),
        }
    }

    fn constant(&mut self, bits: u64) -> Value {
        let slot = self.constants.get(&bits).copied().unwrap_or_else(|| self.new_slot(bits));
        self.constants.insert(bits, slot);
        Value { slot, time: Time::Encode }
    }

    fn fixed(&mut self, source: Fixed) -> Value {
        let slot = self.fixed.get(&source).copied().unwrap_or_else(|| {
            let slot = self.new_slot(0);
            self.out.fixed.push((slot, source.clone()));
            self.fixed.insert(source, slot);
            slot
        });
        Value { slot, time: Time::Link }
    }

    fn input(&mut self, input: Input) -> Value {
        if let Some(&value) = self.inputs.get(&input) {
            return value;
        }
        let time = match input {
            Input::Timeline(_) | Input::Turn => Time::Replay,
            Input::Handle(buffer) | Input::Offset(buffer) => {
                let twin = [Input::Handle(buffer), Input::Offset(buffer)].iter().find_map(|twin| self.inputs.get(twin));
                let stays = matches!(self.out.buffers[buffer].role, Role::Weight | Role::Derived);
                twin.map(|twin| twin.time).unwrap_or_else(|| self.next_bit(stays))
            }
            Input::Variable(_) => self.next_bit(false),
        };
        let slot = self.new_slot(0);
        self.out.inputs.push(InputSlot { slot, input, mask: if let Time::Change(mask) = time { mask } else { 0 } });
        *self.inputs.entry(input).or_insert(Value { slot, time })
    }

    fn next_bit(&mut self, weight: bool) -> Time {
        let given = &mut self.bits_given[usize::from(weight)];
        let bit = if weight { FIRST_WEIGHT_BIT + *given % (64 - FIRST_WEIGHT_BIT) } else { *given % FIRST_WEIGHT_BIT };
        *given += 1;
        Time::Change(1 << bit)
    }

    /// `a op b` on 64 bits, for `add` and `mul`.
    fn arithmetic(&mut self, op: Op, a: Value, b: Value) -> Value {
        let is_zero = |value: Value| value.time == Time::Encode && self.out.slots[value.slot as usize] == 0;
        if op == Op::Add && (is_zero(a) || is_zero(b)) {
            return if is_zero(a) { b } else { a };
        }
        if let Some(&value) = self.computed.get(&(op, a.slot, b.slot)) {
            return value;
        }
        let value = Value { slot: self.new_slot(0), time: a.time.join(b.time).join(Time::Link) };
        let (result, operand) = (Scalar::U64, Scalar::U64);
        self.emit(value.time, Step::Compute { op, result, operand, to: value.slot, from: [a.slot, b.slot, 0] });
        // A deferred step belongs to one node, so others cannot lean on it.
        if value.time != Time::Replay {
            self.computed.insert((op, a.slot, b.slot), value);
        }
        value
    }

    fn queue(&self, id: Id) -> Result<usize> {
        let name = self.graph.name(id).filter(|_| self.graph.op(id) == Op::Command(Command::Queue));
        match self.out.queues.iter().position(|queue| Some(queue.name.as_str()) == name) {
            Some(position) => Ok(position),
            None => bail!(Rewrite, "a queue rule names queue {:?}, which the program lacks", name.unwrap_or_default()),
        }
    }

    /// Starts the replay program with the steps that run only after a change.
    fn write_changes(&mut self) {
        let groups = std::mem::take(&mut self.on_change);
        if groups.len() > 1 {
            let mask = groups.keys().fold(0, |all, mask| all | mask);
            let steps = groups.values().map(|steps| steps.len() as u32 + 1).sum();
            self.out.replay.push(Step::SkipUnchanged { mask, steps });
        }
        for (mask, steps) in groups {
            self.out.replay.push(Step::SkipUnchanged { mask, steps: steps.len() as u32 });
            self.out.replay.extend(steps);
        }
    }
}
