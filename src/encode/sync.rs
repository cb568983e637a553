//! Places the fewest barriers, waits and signals that keep the hazards' order, and cuts the queues into batches.

use std::collections::{BTreeMap, VecDeque};

use hashbrown::HashMap;

use super::Order;
use super::hazards::Hazards;
use super::work::Workload;
use crate::uop::Command;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Item {
    Work(usize),
    Barrier,
    /// For the other queue's signal of this number. 0 is the end of its previous replay.
    Wait {
        other: usize,
        signal: u64,
    },
    /// Like `Wait`, but the host must do the waiting.
    Await {
        other: usize,
        signal: u64,
    },
    /// The queue's signals are numbered from 1 in each replay.
    Signal(u64),
}

/// What the host does.
pub(super) enum Batch {
    Submit { queue: usize, items: Vec<Item> },
    Await { other: usize, signal: u64 },
}

#[derive(Default)]
struct Needs {
    barrier: bool,
    waits: Vec<usize>,
    /// Queues that the host must wait for: until that work is done, or else until their previous replay is.
    awaits: Vec<(usize, Option<usize>)>,
    signalled: bool,
}

pub(super) fn schedule(workload: &Workload, hazards: Option<&Hazards>, signal_each: bool) -> Vec<Batch> {
    let mut needs: Vec<Needs> = workload.work.iter().map(|_| Needs::default()).collect();
    if let Some(hazards) = hazards {
        find_needs(workload, &hazards.latest_by_queue(workload), &mut needs);
    }
    find_early_reads(workload, &mut needs);
    let count = workload.queues.len();
    let mut queues: Vec<VecDeque<Item>> = (0..count).map(|queue| opening(workload, queue)).collect();
    let (mut signals, mut signal_after) = (vec![0; count], vec![0; needs.len()]);
    for (position, (work, needs)) in workload.work.iter().zip(&needs).enumerate() {
        let items = &mut queues[work.queue];
        let wait = |&earlier: &usize| Item::Wait { other: workload.work[earlier].queue, signal: signal_after[earlier] };
        items.extend(needs.waits.iter().map(wait));
        let signal = |earlier: Option<usize>| earlier.map_or(0, |earlier| signal_after[earlier]);
        items.extend(needs.awaits.iter().map(|&(other, earlier)| Item::Await { other, signal: signal(earlier) }));
        items.extend(needs.barrier.then_some(Item::Barrier));
        items.push_back(Item::Work(position));
        if needs.signalled || signal_each {
            signals[work.queue] += 1;
            signal_after[position] = signals[work.queue];
            items.push_back(Item::Signal(signals[work.queue]));
        }
    }
    for (items, signals) in queues.iter_mut().zip(signals) {
        if !matches!(items.back(), Some(Item::Signal(_))) {
            items.push_back(Item::Signal(signals + 1));
        }
    }
    cut_into_batches(workload, queues)
}

/// A replay starts when the one before has finished on every queue.
fn opening(workload: &Workload, queue: usize) -> VecDeque<Item> {
    let others = (0..workload.queues.len()).filter(|&other| other != queue);
    let barrier = (workload.model(queue).order == Order::Barriers).then_some(Item::Barrier);
    others.map(|other| Item::Wait { other, signal: 0 }).chain(barrier).collect()
}

/// Follows each queue with a vector clock, so that nothing is waited for that an earlier wait implies.
fn find_needs(workload: &Workload, latest: &[usize], needs: &mut [Needs]) {
    let count = workload.queues.len();
    let mut known = vec![vec![0; count]; count];
    // What has finished once each piece of work has signalled.
    let mut clocks: Vec<usize> = Vec::with_capacity(latest.len());
    for (position, (work, latest)) in workload.work.iter().zip(latest.chunks(count)).enumerate() {
        let (own, known) = (work.queue, &mut known[work.queue]);
        let unmet = |known: &[usize]| (0..count).filter(|&q| q != own && latest[q] > known[q]).map(|q| latest[q]).max();
        while let Some(earlier) = unmet(known).map(|through| through - 1) {
            needs[position].waits.push(earlier);
            needs[earlier].signalled = true;
            known.iter_mut().zip(&clocks[earlier * count..]).for_each(|(known, &then)| *known = then.max(*known));
        }
        if workload.model(own).order == Order::Barriers && latest[own] > known[own] {
            needs[position].barrier = true;
            known[own] = position;
        }
        clocks.extend_from_slice(known);
        clocks[position * count + own] = position + 1;
    }
}

/// A driver may read the source of a `copy_in` while the command is submitted. The host waits for other devices
/// anyway, so this adds what the device's own `copy_out` commands, and those of its peers, write to the same buffer.
fn find_early_reads(workload: &Workload, needs: &mut [Needs]) {
    let mut last_writes: HashMap<usize, BTreeMap<usize, Option<usize>>> = HashMap::new();
    let copies_out = workload.work.iter().filter(|work| work.command == Command::CopyOut);
    for work in copies_out.filter(|work| !workload.storages[work.spans[0].storage].temporary) {
        last_writes.entry(work.spans[0].storage).or_default().insert(work.queue, None);
    }
    for (position, work) in workload.work.iter().enumerate() {
        if work.command == Command::CopyOut {
            last_writes.entry(work.spans[0].storage).or_default().insert(work.queue, Some(position));
        } else if work.command == Command::CopyIn {
            for (&other, &earlier) in last_writes.get(&work.spans[1].storage).into_iter().flatten() {
                if workload.are_peers(workload.queues[work.queue].0, workload.queues[other].0) {
                    needs[position].awaits.push((other, earlier));
                    earlier.into_iter().for_each(|earlier| needs[earlier].signalled = true);
                }
            }
        }
    }
}

/// Every wait is handed over after its signal, which a driver with events needs. Queues that do not hold the host up
/// go first, so that they run while it is busy.
fn cut_into_batches(workload: &Workload, mut queues: Vec<VecDeque<Item>>) -> Vec<Batch> {
    let (mut batches, mut submitted) = (Vec::new(), vec![0; queues.len()]);
    let mut awaited = vec![None; queues.len()];
    for (queue, items) in queues.iter_mut().enumerate() {
        let reaches = |other: usize| workload.are_peers(workload.queues[queue].0, workload.queues[other].0);
        for item in items {
            if let Item::Wait { other, signal } = *item
                && (workload.model(queue).blocking || !reaches(other))
            {
                *item = Item::Await { other, signal };
            }
        }
    }
    loop {
        let delay = |queue: usize| match *queues[queue].front()? {
            Item::Wait { other, signal } | Item::Await { other, signal } if signal > submitted[other] => None,
            Item::Await { other, signal } => Some(if signal == 0 || workload.model(other).blocking { 0 } else { 2 }),
            _ => Some(u8::from(workload.model(queue).blocking)),
        };
        let Some((_, queue)) = (0..queues.len()).filter_map(|queue| Some((delay(queue)?, queue))).min() else {
            return batches;
        };
        if let Some(&Item::Await { other, signal }) = queues[queue].front() {
            queues[queue].pop_front();
            // What a blocking queue was handed has been done.
            if !workload.model(other).blocking && awaited[other] < Some(signal) {
                awaited[other] = Some(signal);
                batches.push(Batch::Await { other, signal });
            }
            continue;
        }
        let mut items = Vec::new();
        while let Some(&item) = queues[queue].front() {
            if matches!(item, Item::Await { .. })
                || matches!(item, Item::Wait { other, signal } if signal > submitted[other])
            {
                break;
            }
            items.extend(queues[queue].pop_front());
            if let Item::Signal(signal) = item {
                submitted[queue] = signal;
                if workload.model(queue).blocking && queues.len() > 1 {
                    break;
                }
            }
        }
        batches.push(Batch::Submit { queue, items });
    }
}
