//! What the three sets of queue rules have in common: named constants, checked kernels, and batches cut for a ring.

use super::bindings::Constant;
use super::code_object::{self, GROUP_BYTES, PRIVATE_BYTES, RSRC3};
use super::services::LAST_ERROR;
use crate::rewrite::Helpers;
use crate::uop::{Command, DType, Graph, Id, Op};

/// Makes the nodes of one queue's commands.
pub(super) struct Builder<'a> {
    pub graph: &'a mut Graph,
    pub queue: Id,
}

/// A function for rules, whose first argument is the queue.
pub(super) fn on_queue(helpers: Helpers, name: &str, function: fn(&mut Builder, &[Id]) -> Id) -> Helpers {
    helpers.with_function(name, move |found, nodes| {
        Some(function(&mut Builder { graph: found.graph, queue: nodes[0] }, &nodes[1..]))
    })
}

/// Each constant as `NAME()`, a `u32`, and the functions that every set calls.
pub(super) fn helpers(constants: &[Constant]) -> Helpers {
    let fields = [("GROUP_BYTES", GROUP_BYTES), ("PRIVATE_BYTES", PRIVATE_BYTES), ("RSRC3", RSRC3)];
    let all = constants.iter().chain(code_object::CONSTANTS).map(|&(name, _, value)| (name, value));
    let mut helpers = Helpers::new();
    for (name, value) in all.chain(fields.map(|(name, offset)| (name, offset.into()))) {
        helpers = helpers.with_function(name, move |found, _| Some(found.graph.constant(DType::U32, value)));
    }
    helpers = on_queue(helpers, "checked_entry", |build, nodes| {
        let [buffers, variables] =
            [nodes[1], nodes[2]].map(|list| build.number(build.graph.sources(list).len() as u64));
        let (error, items) = (build.symbol(LAST_ERROR), nodes[3]);
        build.value(Command::Prepare, "checked_entry", &[error, nodes[0], buffers, variables, items])
    });
    helpers = on_queue(helpers, "descriptor", |build, nodes| {
        let word = build.value(Command::Prepare, "descriptor_word", nodes);
        build.graph.cast(word, DType::U32)
    });
    on_queue(helpers, "pinned", |build, nodes| {
        let [pins, error, unpin] = ["pins", LAST_ERROR, "unpin"].map(|name| build.symbol(name));
        let pin = build.value(Command::Prepare, "pin", &[pins, error, nodes[0], nodes[1]]);
        let pin = build.graph.command(Command::Owned, &[pin, unpin]);
        build.value(Command::Prepare, "pinned_address", &[pin])
    })
}

/// A packet or a statement of a batch, and the number of the command that it is a part of.
#[derive(Clone, Copy)]
pub(super) struct Part {
    pub number: Id,
    pub node: Id,
}

impl Builder<'_> {
    pub fn symbol(&mut self, name: &str) -> Id {
        self.graph.symbol(self.queue, name)
    }

    pub fn number(&mut self, value: u64) -> Id {
        self.graph.constant(DType::U64, value)
    }

    pub fn word(&mut self, value: u32) -> Id {
        self.graph.constant(DType::U32, value.into())
    }

    pub fn words(&mut self, parts: &[Id]) -> Id {
        self.graph.command(Command::Words, parts)
    }

    pub fn apply(&mut self, op: Op, a: Id, b: Id) -> Id {
        self.graph.apply(op, &[a, b])
    }

    pub fn call(&mut self, command: Command, function: &str, arguments: &[Id]) -> Id {
        let function = self.symbol(function);
        self.graph.command(command, &[&[function], arguments].concat())
    }

    /// What a call writes through its last argument.
    pub fn value(&mut self, command: Command, function: &str, arguments: &[Id]) -> Id {
        let result = self.graph.command(Command::Result, &[]);
        self.call(command, function, &[arguments, &[result]].concat())
    }

    pub fn marked(&mut self, part: Part) -> Id {
        self.graph.command(Command::Mark, &[part.number, part.node])
    }

    pub fn bytes(&self, node: Id) -> u64 {
        match self.graph.op(node) {
            Op::Command(Command::Words) => self.graph.sources(node).iter().map(|&part| self.bytes(part)).sum(),
            _ => self.graph.dtype(node).bytes() as u64,
        }
    }

    /// The parts of these commands, in order.
    pub fn parts(&mut self, commands: &[Id]) -> Vec<Part> {
        let (mut parts, mut number) = (Vec::new(), self.number(0));
        let mut stack: Vec<Id> = commands.iter().rev().copied().collect();
        while let Some(node) = stack.pop() {
            match (self.graph.op(node), self.graph.sources(node)) {
                (Op::Seq, sources) => stack.extend(sources.iter().rev()),
                (Op::Command(Command::Mark), &[own, command]) => {
                    number = own;
                    stack.push(command);
                }
                _ => parts.push(Part { number, node }),
            }
        }
        parts
    }

    /// Packets in runs of at most this many bytes.
    pub fn runs<'p>(&self, mut packets: &'p [Part], most_bytes: u64) -> Vec<&'p [Part]> {
        let mut runs = Vec::new();
        while !packets.is_empty() {
            let mut total = 0;
            let fitting = packets.iter().take_while(|packet| {
                total += self.bytes(packet.node);
                total <= most_bytes
            });
            let (run, rest) = packets.split_at(fitting.count().max(1));
            runs.push(run);
            packets = rest;
        }
        runs
    }

    /// How far the ring has been written when this batch starts.
    pub fn write_position(&mut self, batch: &[Part]) -> Id {
        let sources: Vec<Id> =
            [self.symbol("write_pointer")].into_iter().chain(batch.first().map(|part| part.number)).collect();
        self.graph.command(Command::Peek, &sources)
    }

    /// Waits until the ring can be written up to `end` and still not be full. It holds `size` units of the positions.
    pub fn wait_for_room(&mut self, progress: &str, end: Id, size: Id) -> Id {
        let (progress, past) = (self.symbol(progress), self.graph.apply_int(Op::Add, end, 1));
        let past = self.apply(Op::Max, past, size);
        let oldest = self.apply(Op::Sub, past, size);
        self.graph.command(Command::Until, &[progress, oldest])
    }

    /// Where a position in bytes lies in the ring, and how many bytes are left from there.
    pub fn place(&mut self, position: Id) -> [Id; 2] {
        let [ring, size] = ["ring", "ring_bytes"].map(|name| self.symbol(name));
        let mask = self.graph.apply_int(Op::Sub, size, 1);
        let offset = self.apply(Op::And, position, mask);
        [self.apply(Op::Add, ring, offset), self.apply(Op::Sub, size, offset)]
    }
}
