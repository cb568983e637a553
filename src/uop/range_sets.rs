//! Interned sets of ranges, so that every node can know cheaply which ranges are open in it.

use hashbrown::HashMap;
use smallvec::SmallVec;

use super::{Id, limits};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct RangeSet(u32);

impl RangeSet {
    pub const EMPTY: Self = Self(0);
}

type Members = SmallVec<[Id; 8]>;

#[derive(Clone, Debug)]
pub(super) struct RangeSets {
    members: Vec<Members>,
    by_members: HashMap<Members, RangeSet>,
    unions: HashMap<(RangeSet, RangeSet), RangeSet>,
}

impl Default for RangeSets {
    fn default() -> Self {
        Self { members: vec![Members::new()], by_members: HashMap::new(), unions: HashMap::new() }
    }
}

impl RangeSets {
    /// Sorted by handle.
    pub fn members(&self, set: RangeSet) -> &[Id] {
        &self.members[set.0 as usize]
    }

    fn intern(&mut self, members: Members) -> RangeSet {
        if members.is_empty() {
            return RangeSet::EMPTY;
        }
        *self.by_members.entry(members).or_insert_with_key(|members| {
            self.members.push(members.clone());
            RangeSet(self.members.len() as u32 - 1)
        })
    }

    /// `None` past the nesting limit.
    pub fn with(&mut self, set: RangeSet, range: Id) -> Option<RangeSet> {
        let single = self.intern(Members::from_slice(&[range]));
        self.union(set, single)
    }

    /// `None` past the nesting limit.
    #[inline]
    pub fn union(&mut self, a: RangeSet, b: RangeSet) -> Option<RangeSet> {
        if a == b || b == RangeSet::EMPTY {
            return Some(a);
        }
        if a == RangeSet::EMPTY {
            return Some(b);
        }
        self.proper_union(a, b)
    }

    fn proper_union(&mut self, a: RangeSet, b: RangeSet) -> Option<RangeSet> {
        if let Some(&known) = self.unions.get(&(a, b)) {
            return Some(known);
        }
        let mut members: Members = self.members(a).iter().chain(self.members(b)).copied().collect();
        members.sort_unstable();
        members.dedup();
        if members.len() > limits::LOOP_NESTING {
            return None;
        }
        let union = self.intern(members);
        self.unions.insert((a, b), union);
        Some(union)
    }

    pub fn without(&mut self, set: RangeSet, closed: &[Id]) -> RangeSet {
        let members = self.members(set).iter().copied().filter(|range| !closed.contains(range)).collect();
        self.intern(members)
    }
}
