//! The memory plan: the temporaries of each device share one arena, by lifetime.

use std::collections::{BTreeMap, BTreeSet};

use super::work::{Storage, Workload};
use crate::error::{Result, ensure};
use crate::uop::limits;

/// Best-fit placement in a space that grows at its top.
#[derive(Default)]
struct Arena {
    top: u64,
    gaps_by_offset: BTreeMap<u64, u64>,
    gaps_by_size: BTreeSet<(u64, u64)>,
}

impl Arena {
    fn take(&mut self, bytes: u64) -> u64 {
        if let Some(&(size, offset)) = self.gaps_by_size.range((bytes, 0)..).next() {
            self.remove_gap(offset, size);
            self.give_back(offset + bytes, size - bytes);
            return offset;
        }
        let offset = self.remove_gap_ending_at(self.top).unwrap_or(self.top);
        self.top = offset + bytes;
        offset
    }

    fn give_back(&mut self, offset: u64, bytes: u64) {
        if bytes == 0 {
            return;
        }
        let mut end = offset + bytes;
        if let Some(&size) = self.gaps_by_offset.get(&end) {
            self.remove_gap(end, size);
            end += size;
        }
        let start = self.remove_gap_ending_at(offset).unwrap_or(offset);
        self.gaps_by_offset.insert(start, end - start);
        self.gaps_by_size.insert((end - start, start));
    }

    fn remove_gap_ending_at(&mut self, end: u64) -> Option<u64> {
        let (&offset, &size) = self.gaps_by_offset.range(..end).next_back().filter(|&(at, size)| at + size == end)?;
        self.remove_gap(offset, size);
        Some(offset)
    }

    fn remove_gap(&mut self, offset: u64, size: u64) {
        self.gaps_by_offset.remove(&offset);
        self.gaps_by_size.remove(&(size, offset));
    }
}

/// Moves every span of a temporary into its device's arena, which becomes a new storage.
pub(super) fn plan(workload: &mut Workload) -> Result<()> {
    let Workload { places, storages, work, .. } = workload;
    let mut last_use = vec![0; storages.len()];
    for (position, work) in work.iter().enumerate() {
        work.spans.iter().for_each(|span| last_use[span.storage] = position);
    }
    let room = |storage: &Storage| storage.bytes.next_multiple_of(places[storage.place].model.alignment.max(8));
    let is_pooled = |storage: &Storage| storage.temporary && places[storage.place].model.pools_memory;
    let mut arenas: Vec<Arena> = places.iter().map(|_| Arena::default()).collect();
    let mut offsets: Vec<Option<u64>> = vec![None; storages.len()];
    for (position, work) in work.iter_mut().enumerate() {
        let mut ending = Vec::new();
        for span in work.spans.iter_mut().filter(|span| is_pooled(&storages[span.storage])) {
            let (storage, place) = (&storages[span.storage], storages[span.storage].place);
            let offset = *offsets[span.storage].get_or_insert_with(|| arenas[place].take(room(storage)));
            ensure!(
                arenas[place].top <= limits::ELEMENTS,
                OutOfMemory,
                "the temporaries on {} need over {} bytes",
                places[place].name,
                limits::ELEMENTS
            );
            if last_use[span.storage] == position {
                // Given back once, even if it fills several slots.
                last_use[span.storage] = usize::MAX;
                ending.push((place, offset, room(storage)));
            }
            (span.storage, span.offset) = (storages.len() + place, span.offset + offset);
        }
        ending.into_iter().for_each(|(place, offset, bytes)| arenas[place].give_back(offset, bytes));
    }
    let arenas = arenas.iter().enumerate();
    storages.extend(arenas.map(|(place, arena)| Storage {
        node: None,
        place,
        bytes: arena.top,
        temporary: true,
        written: true,
    }));
    Ok(())
}
