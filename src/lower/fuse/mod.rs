//! Fusion across calls. It knows targets only by their description.

mod bands;
mod common_axes;
mod inline;
mod layout;
mod recompute;
mod redundant;
mod rows;
mod shape;
mod stages;
mod tables;
mod unread;

use std::rc::Rc;

use super::calls::{Call, Calls, Entry};
use super::forms;
use super::pipeline::Devices;
use crate::error::Result;
use crate::rewrite::Observer;
use crate::uop::{Id, IdMap, Op, Role};
use shape::Shape;

pub(super) fn fuse(calls: &mut Calls, devices: &Devices, observer: &mut dyn Observer) -> Result<()> {
    let mut fuser = Fuser { calls, devices, observer, shapes: IdMap::default(), splits: Default::default() };
    fuser.drop_dead_calls();
    fuser.drop_repeated_calls();
    fuser.drop_unread_points()?;
    fuser.inline_producers()?;
    if forms::normalise(fuser.calls, devices, fuser.observer)? {
        fuser.drop_repeated_calls();
        fuser.inline_producers()?;
    }
    fuser.derive_from_weights();
    let usage = fuser.usage();
    fuser.share_axes_around_softmaxes(&usage)?;
    fuser.recompute_short_products()?;
    fuser.precompute_from_weights();
    fuser.choose_layouts();
    fuser.tabulate_for_tensor_cores();
    let usage = fuser.usage();
    fuser.split_grouped_axes(&usage)?;
    fuser.fuse_rows(&usage)?;
    fuser.split_into_bands()?;
    fuser.calls.graph.take_error()
}

struct Fuser<'a> {
    calls: &'a mut Calls,
    devices: &'a Devices,
    observer: &'a mut dyn Observer,
    shapes: IdMap<Rc<Shape>>,
    splits: common_axes::Splits,
}

/// The positions of the entries that read and write a buffer, rising.
#[derive(Clone, Debug, Default)]
struct Usage {
    readers: Vec<usize>,
    writers: Vec<usize>,
    /// It is used through a view, or by something that is not a kernel.
    is_opaque: bool,
}

impl Usage {
    fn add_reader(&mut self, position: usize) {
        self.readers.binary_search(&position).map_or_else(|at| self.readers.insert(at, position), drop);
    }

    fn is_written_within(&self, positions: std::ops::RangeInclusive<usize>) -> bool {
        let first = self.writers.partition_point(|writer| writer < positions.start());
        self.writers.get(first).is_some_and(|writer| positions.contains(writer))
    }
}

impl Fuser<'_> {
    fn shape(&mut self, body: Id) -> Rc<Shape> {
        self.shapes.entry(body).or_insert_with(|| Rc::new(Shape::of(&self.calls.graph, body))).clone()
    }

    fn call(&self, position: usize) -> Option<&Call> {
        if let Entry::Call(call) = &self.calls.entries[position] { Some(call) } else { None }
    }

    /// Each buffer that an entry uses, with whether it reads it and whether it writes it.
    fn touched(&mut self, position: usize) -> Vec<(Id, bool, bool)> {
        match self.calls.entries[position].clone() {
            Entry::Call(call) => {
                let shape = self.shape(call.body);
                call.args
                    .iter()
                    .zip(&shape.slots)
                    .map(|(&buffer, slot)| (buffer, !slot.loads.is_empty() || slot.is_opaque, slot.is_written))
                    .collect()
            }
            Entry::Fixed(step) => {
                let graph = &self.calls.graph;
                let buffers = graph.postorder(step).into_iter().filter(|&id| graph.op(id) == Op::Buffer);
                buffers
                    .map(|buffer| (buffer, true, !matches!(self.calls.role(buffer), Role::Input | Role::Weight)))
                    .collect()
            }
        }
    }

    /// By whole buffer.
    fn usage(&mut self) -> IdMap<Usage> {
        let mut all: IdMap<Usage> = IdMap::default();
        for position in 0..self.calls.entries.len() {
            for (buffer, reads, writes) in self.touched(position) {
                let usage = all.entry(self.calls.graph.storage(buffer)).or_default();
                usage.readers.extend(reads.then_some(position));
                usage.writers.extend(writes.then_some(position));
                usage.is_opaque |= self.call(position).is_none() || self.calls.graph.op(buffer) == Op::View;
            }
        }
        all
    }

    /// The one call that writes a temporary, if every use of it is a later kernel's read.
    fn producer(&self, usage: &IdMap<Usage>, buffer: Id) -> Option<usize> {
        let usage = usage.get(&buffer).filter(|usage| !usage.is_opaque && self.calls.role(buffer) == Role::Temp)?;
        let &[writer] = usage.writers.as_slice() else { return None };
        usage.readers.iter().all(|&reader| reader > writer).then_some(writer)
    }

    /// The slot and the buffer that a call fills, if that is a temporary of its own and all that it writes.
    fn own_result(&mut self, usage: &IdMap<Usage>, position: usize) -> Option<(usize, Id)> {
        let call = self.call(position)?.clone();
        let shape = self.shape(call.body);
        let slot = shape.written_slot().filter(|_| shape.nest.is_some())?;
        (self.producer(usage, call.args[slot]) == Some(position)).then_some((slot, call.args[slot]))
    }

    /// Whether a value of a call's kernel reads weights, and nothing else.
    fn is_fixed(&self, call: &Call, value: Id) -> bool {
        let graph = &self.calls.graph;
        let slots = graph
            .postorder(value)
            .into_iter()
            .filter(|&id| graph.op(id) == Op::Param)
            .filter_map(|param| graph.slot(param));
        slots.map(|slot| self.calls.is_fixed(call.args[slot as usize])).reduce(|a, b| a && b) == Some(true)
    }

    /// Whether a call gives the same if it runs as part of the later one at `to`.
    fn can_move(&mut self, usage: &IdMap<Usage>, from: usize, to: usize) -> bool {
        let touched = self.touched(from);
        let graph = &self.calls.graph;
        let is_stable = |&(buffer, reads, _): &(Id, bool, bool)| {
            !reads || !usage[&graph.storage(buffer)].is_written_within(from..=to)
        };
        let device = |position: usize| self.call(position).map(|call| self.devices.position(graph, call));
        touched.iter().all(is_stable) && device(from) == device(to)
    }

    fn remove(&mut self, is_gone: &[bool]) {
        let mut gone = is_gone.iter();
        self.calls.entries.retain(|_| gone.next() != Some(&true));
    }
}
