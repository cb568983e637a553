//! Writes the steps that every replay runs, in the order of the statements.

use super::{Assembler, Time};
use crate::encode::command_buffer::Step;
use crate::error::{Result, bail};
use crate::uop::{Command, DType, Id, IdSet, Op};

enum Visit {
    Statement(Id),
    /// Closes the skip at `step`. The values from `made` on were made under it, and are not known after it.
    EndWhen {
        step: usize,
        made: usize,
    },
    EndMark,
}

/// The values that this replay has made so far.
#[derive(Default)]
struct Made {
    set: IdSet,
    order: Vec<Id>,
}

impl Assembler<'_> {
    pub(super) fn write_statements(&mut self, root: Id) -> Result<()> {
        let graph = self.graph;
        let (mut stack, mut made) = (vec![Visit::Statement(root)], Made::default());
        while let Some(visit) = stack.pop() {
            let here = self.out.replay.len();
            let id = match visit {
                Visit::Statement(id) => id,
                Visit::EndMark => {
                    self.out.command_starts.push((here as u32, u32::MAX));
                    continue;
                }
                Visit::EndWhen { step, made: before } => {
                    if let Step::SkipIfZero { steps, .. } = &mut self.out.replay[step] {
                        *steps = (here - step - 1) as u32;
                    }
                    made.order.drain(before..).for_each(|id| _ = made.set.remove(&id));
                    continue;
                }
            };
            let sources = graph.sources(id);
            let inner = match graph.op(id) {
                Op::Seq => sources,
                Op::Command(Command::Submit) => &sources[1..],
                Op::Command(Command::Mark) => {
                    self.out.command_starts.push((here as u32, graph.const_bits(sources[0]).unwrap_or(0) as u32));
                    stack.push(Visit::EndMark);
                    &sources[1..]
                }
                Op::Command(Command::When) if self.value(sources[0]).time == Time::Encode => {
                    if self.out.slots[self.value(sources[0]).slot as usize] == 0 { &[] } else { &sources[1..] }
                }
                Op::Command(Command::When) => {
                    self.make(sources[0], &mut made)?;
                    stack.push(Visit::EndWhen { step: self.out.replay.len(), made: made.order.len() });
                    self.out.replay.push(Step::SkipIfZero { condition: self.value(id).slot, steps: 0 });
                    &sources[1..]
                }
                Op::Command(Command::Words) if self.lengths[id.index()] > 0 => {
                    bail!(Rewrite, "no queue rule hands these `words` to the device; rewrite the `submit` around them")
                }
                _ => {
                    sources.iter().try_for_each(|&source| self.make(source, &mut made))?;
                    self.out.replay.extend(self.deferred.get(&id).into_iter().flatten());
                    &[]
                }
            };
            stack.extend(inner.iter().rev().map(|&statement| Visit::Statement(statement)));
        }
        Ok(())
    }

    /// Writes the steps of a value that differs in every replay, unless this one has it already.
    fn make(&mut self, value: Id, made: &mut Made) -> Result<()> {
        let missing = |id: Id| self.value(id).time == Time::Replay && !made.set.contains(&id);
        for id in self.graph.postorder_where(value, missing) {
            let op = self.graph.op(id);
            let is_part = matches!(op, Op::Seq | Op::Command(Command::Words | Command::Mark | Command::Prepare));
            if self.graph.dtype(id) == DType::VOID && !is_part {
                bail!(Rewrite, "a queue rule made a value depend on a {op}; order statements with `seq`");
            }
            self.out.replay.extend(self.deferred.get(&id).into_iter().flatten());
            made.set.insert(id);
            made.order.push(id);
        }
        Ok(())
    }
}
