//! How often each node is a source, in a graph that is being rewritten.

use crate::uop::{Graph, Id, IdMap};

/// Reference counts. A user still lists its old sources until it is rebuilt, so they are followed to the new ones.
#[derive(Default)]
pub(super) struct Uses {
    counts: IdMap<u32>,
    replaced: IdMap<Id>,
}

impl Uses {
    /// The root has one use.
    pub fn under(graph: &Graph, root: Id) -> Self {
        let mut uses = Self::default();
        uses.retain(graph, root, 1);
        uses
    }

    pub fn count(&self, id: Id) -> u32 {
        self.counts.get(&id).copied().unwrap_or(0)
    }

    /// Gives the uses of a node to another. If that is or holds the first, the first lives on there.
    pub fn replace(&mut self, graph: &Graph, old: Id, new: Id) {
        let (count, new) = (self.count(old), self.current(new));
        if count == 0 || new == old {
            return;
        }
        self.retain(graph, new, count);
        self.release(graph, old, count);
        if self.count(old) == 0 {
            self.replaced.insert(old, new);
        }
    }

    fn current(&self, mut id: Id) -> Id {
        while let Some(&new) = self.replaced.get(&id) {
            id = new;
        }
        id
    }

    fn retain(&mut self, graph: &Graph, id: Id, count: u32) {
        let mut pending = vec![(id, count)];
        while let Some((id, more)) = pending.pop() {
            if self.count(id) == 0 {
                pending.extend(graph.sources(id).iter().map(|&source| (self.current(source), 1)));
            }
            *self.counts.entry(id).or_default() += more;
        }
    }

    fn release(&mut self, graph: &Graph, id: Id, count: u32) {
        let mut pending = vec![(id, count)];
        while let Some((id, fewer)) = pending.pop() {
            let Some(count) = self.counts.get_mut(&id).filter(|count| **count > 0) else { continue };
            *count = count.saturating_sub(fewer);
            if *count == 0 {
                pending.extend(graph.sources(id).iter().map(|&source| (self.current(source), 1)));
            }
        }
    }
}
