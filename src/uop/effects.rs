//! What a node does to memory, whichever op it has.

use smallvec::{SmallVec, smallvec};

use super::declared::Operand;
use super::{Access, Graph, Id, IdSet, Op};

impl Graph {
    /// The params and locals that a node itself reads or writes: the position of each among its sources, and how.
    pub fn accesses(&self, id: Id) -> SmallVec<[(usize, Access); 3]> {
        match (self.op(id), self.generic(id)) {
            (Op::Load | Op::Shuffle, _) => smallvec![(0, Access::Read)],
            (Op::Store, _) => smallvec![(0, Access::Write)],
            (Op::Atomic, _) => smallvec![(0, Access::ReadWrite)],
            (Op::TileCopy, _) => smallvec![(0, Access::Write), (1, Access::Read)],
            (Op::Mma, _) => smallvec![(0, Access::ReadWrite), (1, Access::Read), (2, Access::Read)],
            (_, Some(generic)) => {
                let is_memory = |position: usize| self.op(self.sources(id)[position]).is_memory();
                let access = |(position, operand): (usize, &Operand)| match *operand {
                    Operand::Memory(access) => Some((position, access?)),
                    // Where an op does not say, its first buffer is its destination.
                    Operand::Of(_) if is_memory(position) => {
                        Some((position, if (0..position).any(is_memory) { Access::Read } else { Access::ReadWrite }))
                    }
                    _ => None,
                };
                generic.operands.iter().enumerate().filter_map(access).collect()
            }
            _ => SmallVec::new(),
        }
    }

    /// The `param` and `local` nodes that a node itself writes.
    pub(crate) fn written(&self, id: Id) -> impl Iterator<Item = Id> {
        let writes = self.accesses(id).into_iter().filter(|&(_, access)| access != Access::Read);
        writes.map(move |(position, _)| self.storage(self.sources(id)[position]))
    }

    /// The statement that runs inside an `async.start`, or inside a declared op that takes one.
    pub fn enclosed(&self, id: Id) -> Option<Id> {
        let encloses = match self.op(id) {
            Op::Effect => self.generic(id)?.operands.first() == Some(&Operand::Statement),
            op => op == Op::Async,
        };
        encloses.then(|| self.sources(id)[0])
    }

    /// The statements under a statement that write memory themselves, in order.
    pub fn writers(&self, statement: Id) -> Vec<Id> {
        let (mut found, mut seen, mut stack) = (Vec::new(), IdSet::default(), vec![statement]);
        while let Some(id) = stack.pop() {
            match self.op(id) {
                _ if !seen.insert(id) => {}
                Op::End => stack.push(self.sources(id)[0]),
                Op::Group => stack.extend(self.sources(id).iter().rev()),
                _ => {
                    stack.extend(self.enclosed(id));
                    found.extend(self.written(id).next().map(|_| id));
                }
            }
        }
        found
    }
}
