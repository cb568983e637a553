//! Loads and stores: as wide as their alignment allows, and never of a lane whose gate is false.

use super::emitter::Class::{Double, Word};
use super::emitter::Operand::Integer;
use super::emitter::{Class, Lanes, Operand, braced, emit, pure};
use super::indices::is_exact;
use super::layout::Place;
use super::writer::Writer;
use crate::lower::analysis::Linear;
use crate::uop::{Access, DType, Op, Scalar, StepKind};

/// Stores that may wait, so that the loads of later ones are under way first.
const MOST_DELAYED: usize = 4;

/// Some consecutive lanes of an access, which one instruction moves.
struct Run {
    first: usize,
    lanes: usize,
    address: String,
    gate: Option<Operand>,
}

fn predicated(gate: Option<Operand>) -> String {
    gate.map(|gate| format!("@{gate} ")).unwrap_or_default()
}

/// The type and the operand of an instruction that moves these words, or fewer than four bytes of one.
fn moved(words: &[Operand], bytes: usize) -> (String, String) {
    match words {
        [word] => (format!("b{}", 8 * bytes), word.to_string()),
        _ => (format!("v{}.b32", words.len()), braced(words)),
    }
}

impl Writer<'_> {
    fn moved_type(&self, step: usize) -> DType {
        let node = self.steps[step].node();
        self.graph.dtype(if self.graph.op(node) == Op::Store { self.graph.sources(node)[2] } else { node })
    }

    /// The step of an access's index without its casts, and the constant that is added to it.
    pub fn base_of(&self, step: usize) -> (usize, i64) {
        let (graph, mut index, mut offset) = (self.graph, self.steps[step].inputs()[1] as usize, 0);
        loop {
            let (node, inputs) = (self.steps[index].node(), self.steps[index].inputs());
            let is_plain = self.steps[index].kind() == StepKind::Compute;
            let added = (is_plain && graph.op(node) == Op::Add && is_exact(graph, node))
                .then(|| graph.const_int(graph.sources(node)[1]));
            match added.flatten().filter(|added| (added + offset).unsigned_abs() < 1 << 24) {
                Some(added) => offset += added,
                None if is_plain
                    && Linear::keeps_value(graph, node)
                    && graph.dtype(graph.sources(node)[0]).scalar() == Scalar::I32 => {}
                None => return (index, offset as i64),
            }
            index = inputs[0] as usize;
        }
    }

    /// The register and the byte offset of an element, where `lane` picks the index of a gather.
    pub fn address(&mut self, step: usize, lane: usize) -> (Operand, i64) {
        let ((index, offset), size) = (self.base_of(step), self.moved_type(step).scalar().bytes() as i64);
        let (scalar, lanes) = (self.graph.dtype(self.steps[index].node()).scalar(), &self.values[index]);
        let (position, offset) = if lanes.len() > 1 { (lanes[lane], offset) } else { (lanes[0], offset + lane as i64) };
        let start = self.values[self.steps[step].inputs()[0] as usize][0];
        let register = match (self.layout.place(step), position) {
            (_, Integer(position)) if position.unsigned_abs() < 1 << 24 => return (start, (position + offset) * size),
            (Place::Global(_), _) if scalar == Scalar::I32 => {
                pure!(self.out, Double, "mad.wide.s32", "{position}, {size}, {start}")
            }
            (Place::Global(_), _) => pure!(self.out, Double, "mad.lo.s64", "{position}, {size}, {start}"),
            _ => {
                let position = self.out.cast(scalar, Scalar::I32, position);
                pure!(self.out, Word, "mad.lo.s32", "{position}, {size}, {start}")
            }
        };
        (register, offset * size)
    }

    /// The most lanes that one instruction of an access can move.
    fn widest(&self, step: usize) -> usize {
        let (graph, node) = (self.graph, self.steps[step].node());
        let index = graph.sources(node)[1];
        let is_scattered =
            graph.dtype(index).is_vector() || graph.gate(node).is_some_and(|gate| graph.dtype(gate).is_vector());
        if is_scattered || (!self.assumes_alignment && matches!(self.layout.place(step), Place::Global(_))) {
            return 1;
        }
        (1 << self.layout.zeros.get(&index).map_or(0, |&zeros| zeros.min(4)))
            .min(16 / self.moved_type(step).scalar().bytes())
    }

    fn runs(&mut self, step: usize) -> Vec<Run> {
        let (total, widest) = (usize::from(self.moved_type(step).lanes()), self.widest(step));
        let (mut runs, mut first) = (Vec::new(), 0);
        while first < total {
            let lanes = widest.min(1 << (total - first).ilog2());
            if let (Place::Global(slot), 2..) = (self.layout.place(step), lanes) {
                self.aligned.insert(slot);
            }
            let (register, offset) = self.address(step, first);
            let gate = self.layout.gate_of(step).map(|gate| self.values[gate][first % self.values[gate].len()]);
            runs.push(Run { first, lanes, address: format!("[{register}+{offset}]"), gate });
            first += lanes;
        }
        runs
    }

    fn space(&self, step: usize) -> &'static str {
        match self.layout.place(step) {
            Place::Global(_) => "global",
            Place::Shared(_) => "shared",
            _ => "local",
        }
    }

    fn has_access(&self, step: usize, access: Access) -> bool {
        matches!(self.layout.place(step), Place::Global(slot) if self.kernel.params[slot].1 == access)
    }

    /// The register of one of an item's elements of a local.
    pub fn register(&mut self, memory: usize, slot: u64) -> Operand {
        let class = Class::of(self.graph.dtype(self.steps[memory].node()).scalar());
        *self.registers.entry((memory, slot)).or_insert_with(|| self.out.fresh(class))
    }

    /// The registers that an access means, and the mask that gives the item which has them.
    fn owned(&mut self, step: usize) -> (Lanes, u64) {
        let (memory, (mask, _, slot)) =
            (self.steps[step].inputs()[0] as usize, self.layout.owner(step).unwrap_or_default());
        if self.multiplying.contains(&memory) {
            self.finish_products();
        }
        ((0..self.moved_type(step).lanes()).map(|lane| self.register(memory, slot + u64::from(lane))).collect(), mask)
    }

    fn load_registers(&mut self, step: usize) -> Lanes {
        let (scalar, (registers, mask)) = (self.moved_type(step).scalar(), self.owned(step));
        let mut lanes: Lanes = registers.iter().map(|&register| self.out.copy(Class::of(scalar), register)).collect();
        if mask != 0 {
            let words = self.out.pack(scalar, &lanes);
            let words: Lanes = words
                .iter()
                .map(|word| pure!(self.out, Word, "shfl.sync.bfly.b32", "{word}, {mask}, 31, -1"))
                .collect();
            lanes = self.out.unpack(scalar, &words);
            lanes.truncate(registers.len());
        }
        if let Some(gate) = self.layout.gate_of(step) {
            let zero = self.out.constant(scalar, 0);
            for (lane, &gate) in lanes.iter_mut().zip(self.values[gate].iter().cycle()) {
                *lane = self.out.select(Class::of(scalar), gate, *lane, zero);
            }
        }
        lanes
    }

    pub fn load(&mut self, step: usize) -> Lanes {
        if self.layout.place(step) == Place::Registers {
            return self.load_registers(step);
        }
        let (scalar, space, mut lanes) = (self.moved_type(step).scalar(), self.space(step), Lanes::new());
        // Memory that the kernel never writes need not be read twice.
        let version = if self.has_access(step, Access::Read) { 0 } else { step };
        for Run { lanes: count, address, gate, .. } in self.runs(step) {
            let (bytes, gate) = (count * scalar.bytes(), predicated(gate));
            let words = self.out.once(format!("{gate}load {bytes} {address} {version}"), |out| {
                let word = |_| if gate.is_empty() { out.fresh(Word) } else { out.copy(Word, Integer(0)) };
                let words: Lanes = (0..bytes.div_ceil(4)).map(word).collect();
                let (kind, operand) = moved(&words, bytes);
                emit!(out, "{gate}ld.{space}.{kind} {operand}, {address}");
                words
            });
            lanes.extend(self.out.unpack(scalar, &words).into_iter().take(count));
        }
        lanes
    }

    /// The load that a store only passes on, if an asynchronous copy can do both.
    pub fn copied_load(&self, store: usize) -> Option<usize> {
        let (inputs, phase) = (self.steps[store].inputs(), self.layout.phases[store]?);
        let (memory, load, dtype) = (inputs[0] as usize, inputs[2] as usize, self.moved_type(store));
        let is_copy = self.layout.streamed.contains(&memory)
            && self.graph.op(self.steps[load].node()) == Op::Load
            && self.has_access(load, Access::Read)
            && matches!(dtype.bytes(), 4 | 8 | 16)
            && self.widest(load).min(self.widest(store)) >= dtype.lanes().into()
            && self.layout.touches(self.layout.body(phase)).iter().all(|touch| touch.writes || touch.memory != memory);
        is_copy.then_some(load)
    }

    /// Writes a store that also waits on `condition`.
    pub fn store(&mut self, step: usize, condition: Option<Operand>) {
        let (dtype, value) = (self.moved_type(step), self.steps[step].inputs()[2] as usize);
        if self.layout.place(step) == Place::Registers {
            let (registers, class) = (self.owned(step).0, Class::of(dtype.scalar()));
            for (lane, register) in registers.into_iter().enumerate() {
                let gate = self.layout.gate_of(step).map(|gate| self.values[gate][lane % self.values[gate].len()]);
                emit!(self.out, "{}mov.{} {register}, {}", predicated(gate), class.name(), self.values[value][lane]);
            }
        } else if let Some(load) = self.copied_load(step) {
            let (to, from, bytes) = (self.runs(step).remove(0), self.runs(load).remove(0), dtype.bytes());
            let read =
                from.gate.map(|gate| format!(", {}", self.out.select(Word, gate, Integer(bytes as i64), Integer(0))));
            let (cache, gate) = (if bytes == 16 { "cg" } else { "ca" }, predicated(to.gate));
            emit!(
                self.out,
                "{gate}cp.async.{cache}.shared.global {}, {}, {bytes}{}",
                to.address,
                from.address,
                read.unwrap_or_default()
            );
            self.is_copying = true;
        } else {
            for Run { first, lanes, address, gate } in self.runs(step) {
                let words = self.out.pack(dtype.scalar(), &self.values[value][first..first + lanes]);
                let gate = match (gate, condition) {
                    (Some(gate), Some(condition)) => {
                        Some(pure!(self.out, Class::Predicate, "and.pred", "{gate}, {condition}"))
                    }
                    _ => gate.or(condition),
                };
                let (kind, operand) = moved(&words, lanes * dtype.scalar().bytes());
                self.delayed.push(format!("{}st.{}.{kind} {address}, {operand}", predicated(gate), self.space(step)));
            }
            if !self.has_access(step, Access::Write) || self.delayed.len() >= MOST_DELAYED || condition.is_some() {
                self.flush_stores();
            }
        }
    }

    pub fn flush_stores(&mut self) {
        std::mem::take(&mut self.delayed).iter().for_each(|store| self.out.line(store));
    }
}
