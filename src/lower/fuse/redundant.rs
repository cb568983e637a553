//! Calls that need not run, or need not run in every replay.

use hashbrown::HashMap;

use super::Fuser;
use crate::lower::analysis::points;
use crate::lower::calls::{Calls, Entry};
use crate::uop::{Id, IdMap, IdSet, Role, Sources};

impl Fuser<'_> {
    /// Those with no points, and those that write only temporaries which nothing reads afterwards.
    pub(super) fn drop_dead_calls(&mut self) {
        let mut is_dead = vec![false; self.calls.entries.len()];
        let mut read_later = IdSet::default();
        for position in (0..is_dead.len()).rev() {
            let (touched, shape) =
                (self.touched(position), self.call(position).map(|call| call.body).map(|body| self.shape(body)));
            let graph = &self.calls.graph;
            let is_seen = |&(buffer, _, writes): &(Id, bool, bool)| {
                writes && (self.calls.role(buffer) != Role::Temp || read_later.contains(&graph.storage(buffer)))
            };
            is_dead[position] = shape.is_some_and(|shape| {
                !touched.iter().any(is_seen) || shape.nest.as_ref().is_some_and(|nest| points(graph, &nest.ranges) == 0)
            });
            read_later.extend(
                touched
                    .iter()
                    .filter(|&&(_, reads, _)| reads && !is_dead[position])
                    .map(|&(buffer, ..)| graph.storage(buffer)),
            );
        }
        self.remove(&is_dead);
    }

    fn rename(&mut self, position: usize, renamed: &IdMap<Id>) {
        if let Entry::Call(call) = &mut self.calls.entries[position] {
            call.args.iter_mut().for_each(|buffer| *buffer = *renamed.get(buffer).unwrap_or(buffer));
        }
    }

    /// Those that compute again what a temporary still holds.
    pub(super) fn drop_repeated_calls(&mut self) {
        let usage = self.usage();
        let mut is_repeated = vec![false; self.calls.entries.len()];
        let mut results: HashMap<(Id, Sources), (usize, Id)> = HashMap::new();
        let mut renamed = IdMap::default();
        for (position, is_repeated) in is_repeated.iter_mut().enumerate() {
            self.rename(position, &renamed);
            self.calls.merge_equal_args(position);
            let (Some((slot, result)), Some(call)) = (self.own_result(&usage, position), self.call(position)) else {
                continue;
            };
            let mut key = (call.body, call.args.clone());
            key.1.remove(slot);
            let earlier = results.get(&key).copied().filter(|&(earlier, _)| self.can_move(&usage, earlier, position));
            match earlier {
                Some((_, earlier)) => *is_repeated = renamed.insert(result, earlier).is_none(),
                None => drop(results.insert(key, (position, result))),
            }
        }
        self.remove(&is_repeated);
    }

    /// Makes `derived` buffers of the temporaries that follow from weights alone.
    pub(super) fn derive_from_weights(&mut self) {
        let (usage, mut renamed) = (self.usage(), IdMap::default());
        for position in 0..self.calls.entries.len() {
            let result = self.own_result(&usage, position);
            self.rename(position, &renamed);
            let (Some((_, result)), Some(call)) = (result, self.call(position).cloned()) else { continue };
            let is_fixed = |&buffer: &Id| buffer == result || self.calls.is_fixed(buffer);
            if call.args.iter().all(is_fixed) && !self.shape(call.body).has_vars {
                let graph = &self.calls.graph;
                let (dtype, size, device) =
                    (graph.dtype(result), graph.size(result), Calls::device(graph, &call).map(String::from));
                renamed.insert(result, self.calls.add_buffer("derived", dtype, size, Role::Derived, device.as_deref()));
                self.rename(position, &renamed);
            }
        }
    }
}
