//! The parts of a pattern that are no arithmetic: memory, statements, loops, steps and commands.

use std::sync::Arc;

use super::{Coverage, Maker};
use crate::rewrite::pattern::{Node, Pattern, Shape};
use crate::uop::{Arg, AxisKind, Command, DType, Id, Op, Scalar, Sources};

/// What can stand in one place among the sources of an op.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sort {
    Value,
    Memory,
    Statement,
    Range,
    /// That of a range.
    Count,
    Kernel,
    Buffer,
    Step,
    Queue,
    Region,
    Command,
    /// A `u64` constant.
    Number,
    Entry,
    Regions,
    Variables,
}

/// The sorts of an op's first sources, and of any further ones. `None` for an op that is not drawn.
fn signature(op: Op) -> Option<(&'static [Sort], Option<Sort>)> {
    use Sort::*;
    Some(match op {
        Op::Param | Op::Buffer => (&[], None),
        Op::Range => (&[Count], None),
        Op::Local => (&[], Some(Range)),
        Op::After => (&[Memory], Some(Statement)),
        Op::Prefetch => (&[Value, Memory, Count], None),
        Op::Reduce => (&[Value], Some(Range)),
        Op::End => (&[Statement], Some(Range)),
        Op::Group => (&[], Some(Statement)),
        Op::Kernel => (&[Statement], None),
        Op::Call => (&[Kernel], Some(Buffer)),
        Op::Copy => (&[Buffer, Buffer], None),
        Op::Seq => (&[], Some(Step)),
        Op::Command(command) => return command_signature(command),
        _ => return None,
    })
}

fn command_signature(command: Command) -> Option<(&'static [Sort], Option<Sort>)> {
    use Sort::{Buffer, Entry, Kernel, Number, Queue, Region, Regions, Variables};
    Some(match command {
        Command::Queue => (&[Number], None),
        Command::Region => (&[Buffer, Number, Number], None),
        Command::Entry => (&[Queue, Kernel], None),
        Command::Submit => (&[Queue], Some(Sort::Command)),
        Command::Mark | Command::When => (&[Number, Sort::Command], None),
        Command::Exec => {
            (&[Queue, Number, Entry, Regions, Variables, Number, Number, Number, Number, Number, Number], None)
        }
        Command::Transfer | Command::CopyIn | Command::CopyOut => (&[Queue, Region, Region, Number], None),
        Command::Barrier => (&[Queue], None),
        Command::Wait => (&[Queue, Queue, Number], None),
        Command::Signal | Command::Timestamp | Command::Await => (&[Queue, Number], None),
        _ => return None,
    })
}

impl Maker<'_, '_> {
    /// A part in a place of this sort, which has the given dtype unless the sort fixes one.
    pub(super) fn source(&mut self, pattern: &Pattern, sort: Sort, scalar: Scalar, lanes: Option<u16>) -> Option<Id> {
        let (scalar, lanes) = match sort {
            Sort::Value => (scalar, lanes),
            Sort::Memory | Sort::Buffer => (scalar, Some(1)),
            Sort::Range | Sort::Count => (Scalar::Index, Some(1)),
            Sort::Queue | Sort::Region | Sort::Number | Sort::Entry => (Scalar::U64, Some(1)),
            _ => (Scalar::Void, Some(1)),
        };
        self.sorted(sort, |this| this.make(pattern, scalar, lanes, None))
    }

    /// How many sources a node with `...` gets.
    pub(super) fn source_count(&mut self, node: &Node, written: usize) -> Option<usize> {
        let variadic = |least: usize| (written.max(least)..).take(3).collect();
        let counts: Vec<usize> = match (node.op, &node.arg, signature(node.op)) {
            (Op::Load, ..) => vec![2, 3],
            (Op::Store | Op::Atomic, ..) => vec![3, 4],
            (Op::Bitcast | Op::Splat | Op::Across | Op::Pick, ..) => vec![1],
            (op, ..) if op.lanewise_arity().is_some() => vec![op.lanewise_arity()?],
            (op, ..) if self.drawing.is_none() => return self.give_up(Coverage::Foreign(op)).map(Id::index),
            (_, Some(Arg::Custom(decl)), _) => {
                vec![decl.generic.as_ref().map_or(decl.operands.len(), |own| own.operands.len())]
            }
            (.., Some((fixed, None))) => vec![fixed.len()],
            (.., Some((fixed, _))) => variadic(fixed.len()),
            _ => variadic(1),
        };
        Some(self.choose(&counts))
    }

    /// Two names may be one memory, so each earlier one is tried too. Its size stays open to the solver.
    pub(super) fn other_leaf(&mut self, scalar: Scalar) -> Option<Id> {
        if self.drawing.is_some() {
            return self.drawn_leaf(self.sort, scalar);
        }
        if self.sort != Sort::Memory {
            return self.give_up(Coverage::Foreign(Op::Group));
        }
        let (graph, params) = (&self.instance.graph, &self.instance.params);
        let earlier = params.iter().filter(|&&param| graph.dtype(param).scalar() == scalar);
        let options: Vec<Option<Id>> = [None].into_iter().chain(earlier.copied().map(Some)).collect();
        self.choose(&options).or_else(|| self.param(scalar, 1))
    }

    pub(super) fn param(&mut self, scalar: Scalar, size: u64) -> Option<Id> {
        let arg = Arg::Memory { slot: self.instance.params.len() as u32, size };
        let param = self.instance.graph.try_node(Op::Param, scalar.into(), &[], arg).ok()?;
        self.instance.params.push(param);
        Some(param)
    }

    /// An index or a gate is one for all lanes, or one for each.
    pub(super) fn access(
        &mut self,
        op: Op,
        arg: Arg,
        patterns: &[Arc<Pattern>],
        scalar: Scalar,
        lanes: Option<u16>,
    ) -> Option<Id> {
        let moved = match op {
            Op::Load => self.dtype(scalar, lanes),
            Op::Atomic if self.drawing.is_none() => return self.give_up(Coverage::Foreign(op)),
            _ => {
                let scalar = self.scalar();
                self.dtype(scalar, (op == Op::Atomic).then_some(1))
            }
        };
        let (widths, mut sources) = ([1, moved.lanes()], Sources::new());
        let widths = &widths[..=usize::from(moved.is_vector())];
        for (position, pattern) in patterns.iter().enumerate() {
            let (sort, scalar, lanes) = match position {
                0 => (Sort::Memory, moved.scalar(), 1),
                1 => (Sort::Value, Scalar::Index, self.choose(widths)),
                2 if op != Op::Load => (Sort::Value, moved.scalar(), moved.lanes()),
                _ => (Sort::Value, Scalar::Bool, self.choose(widths)),
            };
            sources.push(self.source(pattern, sort, scalar, Some(lanes))?);
        }
        self.instance.graph.try_node(op, if op == Op::Load { moved } else { DType::VOID }, &sources, arg).ok()
    }

    pub(super) fn other_node(
        &mut self,
        node: &Node,
        arg: Arg,
        patterns: &[Arc<Pattern>],
        scalar: Scalar,
        lanes: Option<u16>,
    ) -> Option<Id> {
        let op = node.op;
        let is_known = self.drawing.is_some() || matches!(op, Op::After | Op::Group);
        let Some((fixed, rest)) = signature(op).filter(|_| is_known) else {
            return self.give_up(Coverage::Foreign(op));
        };
        let (element, outer) =
            ((scalar != Scalar::Void && !matches!(op, Op::Command(_))).then_some(scalar), self.scope_len());
        let mut sources = Sources::from_elem(self.instance.root, patterns.len());
        // A body is drawn inside its loops, and a kernel for its arguments.
        let first = usize::from(op.closes_ranges() || op == Op::Call).min(patterns.len());
        for position in (first..patterns.len()).chain(0..first) {
            let mut sort = fixed.get(position).copied().or(rest)?;
            if op == Op::After && position > 0 && self.drawing.is_some() && self.is_range(&patterns[position]) {
                sort = Sort::Range;
            }
            let scalar = element.or(self.drawing.as_ref().map(|drawing| drawing.scalar)).unwrap_or(scalar);
            if let Some(drawing) = self.drawing.as_mut().filter(|_| op == Op::Call) {
                drawing.arguments = patterns.len() - 1;
            }
            sources[position] = self.source(&patterns[position], sort, scalar, lanes)?;
            if let Some(drawing) = self.drawing.as_mut().filter(|_| op.closes_ranges() && position > 0) {
                drawing.scope.push(sources[position]);
            }
        }
        self.drawing.iter_mut().for_each(|drawing| drawing.scope.truncate(outer));
        let size = self.drawing.is_some().then(|| self.choose(&[1, 4, 8]));
        let graph = &mut self.instance.graph;
        let arg = match (op, arg) {
            (Op::Param, _) => return self.param(scalar, size?),
            (Op::Buffer, _) => return self.drawn_leaf(Sort::Buffer, scalar),
            (Op::Range, Arg::None) => Arg::Axis { id: graph.unused_axis(), kind: node.kind.unwrap_or(AxisKind::Loop) },
            (Op::Local, Arg::None) => Arg::Memory { slot: graph.unused_local(), size: size? },
            (Op::Kernel | Op::Command(Command::Queue), Arg::None) => Arg::Name("drawn".into()),
            (_, arg) => arg,
        };
        let dtype = graph.infer_dtype(op, &sources, &arg).unwrap_or(scalar.into());
        graph.try_node(op, dtype, &sources, arg).ok()
    }

    fn scope_len(&self) -> usize {
        self.drawing.as_ref().map_or(0, |drawing| drawing.scope.len())
    }

    /// Whether the pattern is a range, or names one that is made already.
    fn is_range(&self, pattern: &Pattern) -> bool {
        pattern.layers().any(|shape| match shape {
            Shape::Node(node, _) => node.op == Op::Range,
            Shape::Bind(slot, _) => {
                self.instance.nodes[*slot].is_some_and(|id| self.instance.graph.op(id) == Op::Range)
            }
            _ => false,
        })
    }
}
