//! Walks over a graph, none of them recursive.

use smallvec::SmallVec;

use super::{Graph, Id};

/// A map from nodes.
pub type IdMap<V> = std::collections::HashMap<Id, V, foldhash::fast::FixedState>;
/// A set of nodes.
pub type IdSet = std::collections::HashSet<Id, foldhash::fast::FixedState>;
/// A short list of nodes.
pub type Sources = SmallVec<[Id; 6]>;

impl Graph {
    /// Every node under `root`, and `root` last, each after its sources. The order depends on structure alone.
    pub fn postorder(&self, root: Id) -> Vec<Id> {
        self.postorder_where(root, |_| true)
    }

    /// Like [`Graph::postorder`], but leaves out the nodes that `enter` refuses, and does not look under them.
    pub fn postorder_where(&self, root: Id, mut enter: impl FnMut(Id) -> bool) -> Vec<Id> {
        let mut order = Vec::new();
        if !enter(root) {
            return order;
        }
        order.reserve(64);
        let mut seen = Seen::under(root);
        let mut stack: SmallVec<[(Id, u32); 32]> = smallvec::smallvec![(root, 0)];
        while let Some((id, next)) = stack.last_mut() {
            if let Some(&source) = self.sources(*id).get(*next as usize) {
                *next += 1;
                if seen.insert(source) && enter(source) {
                    stack.push((source, 0));
                }
            } else {
                order.push(*id);
                stack.pop();
            }
        }
        order
    }

    /// Rebuilds what `enter` accepts under `root`, sources first. `rebuild` gets each old node with its new sources.
    pub fn transform(
        &mut self,
        root: Id,
        mut enter: impl FnMut(&Graph, Id) -> bool,
        mut rebuild: impl FnMut(&mut Graph, Id, &[Id]) -> Id,
    ) -> Id {
        let order = self.postorder_where(root, |id| enter(self, id));
        let mut new = Replacements::of(&order);
        let mut sources = Vec::with_capacity(8);
        for id in order {
            sources.clear();
            sources.extend(self.sources(id).iter().map(|&source| new.get(source)));
            new.set(id, rebuild(self, id, &sources));
        }
        new.get(root)
    }

    /// `root` with each first node of `pairs` replaced by the second. Replacements are not looked into.
    pub fn replace(&mut self, root: Id, pairs: &[(Id, Id)]) -> Id {
        let replacements: IdMap<Id> = pairs.iter().copied().collect();
        let Some(&oldest) = replacements.keys().min() else { return root };
        self.transform(
            root,
            |_, id| id >= oldest,
            |graph, id, sources| replacements.get(&id).copied().unwrap_or_else(|| graph.with_sources(id, sources)),
        )
    }

    /// Copies `root` and everything under it from another graph.
    pub fn import(&mut self, from: &Graph, root: Id) -> Id {
        let order = from.postorder(root);
        let mut new = Replacements::of(&order);
        for id in order {
            let sources: Sources = from.sources(id).iter().map(|&source| new.get(source)).collect();
            new.set(id, self.node(from.op(id), from.dtype(id), &sources, from.arg(id).clone()));
        }
        new.get(root)
    }
}

/// What some nodes have become: a table where they lie close together, as they mostly do, and otherwise a hash map.
pub(crate) enum Replacements {
    Table { first: usize, new: Vec<Id> },
    Map(IdMap<Id>),
}

impl Replacements {
    /// Room for these nodes, each of which stands for itself so far.
    pub fn of(nodes: &[Id]) -> Self {
        let (first, end) =
            nodes.iter().fold((usize::MAX, 0), |(first, end), id| (first.min(id.index()), end.max(id.index() + 1)));
        if end.saturating_sub(first) > 32 * nodes.len() {
            return Self::Map(IdMap::with_capacity_and_hasher(nodes.len(), Default::default()));
        }
        Self::Table { first, new: (first..end).map(Id::from_index).collect() }
    }

    #[inline]
    pub fn get(&self, id: Id) -> Id {
        match self {
            Self::Table { first, new } => new.get(id.index().wrapping_sub(*first)),
            Self::Map(new) => new.get(&id),
        }
        .map_or(id, |&new| new)
    }

    #[inline]
    pub fn set(&mut self, id: Id, to: Id) {
        match self {
            Self::Table { first, new } => new[id.index() - *first] = to,
            Self::Map(new) => drop(new.insert(id, to)),
        }
    }
}

/// Bits for the nodes just below a root, where most of a walk stays, and a hash set for the rest. That keeps a small
/// walk cheap in a large graph.
struct Seen {
    root: usize,
    near: [u64; Seen::WORDS],
    far: IdSet,
}

impl Seen {
    const WORDS: usize = 64;

    fn under(root: Id) -> Self {
        Self { root: root.index(), near: [0; Self::WORDS], far: IdSet::default() }
    }

    #[inline]
    fn insert(&mut self, id: Id) -> bool {
        let distance = self.root - id.index();
        let Some(word) = self.near.get_mut(distance / 64) else { return self.far.insert(id) };
        let before = *word;
        *word |= 1 << (distance % 64);
        *word != before
    }
}
