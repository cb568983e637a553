//! Random programs under the heuristics, and under random schedules.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use uopc::lower::{Dimension, Scheduler, Site, Stage, Step, Tail, Target};
use uopc::uop::{AxisKind, Id};

use crate::harness::{Case, Dice, routes, seeds, targets};
use crate::{loops, networks, vectors};

const STAGES: [Stage; 6] =
    [Stage::Simplify, Stage::Fuse, Stage::Schedule, Stage::Vectorise, Stage::Decompose, Stage::Guard];

fn random_step(scheduler: &Scheduler<'_>, dice: &mut Dice) -> Step {
    let (graph, axes) = (scheduler.graph(), i64::from(scheduler.next_axis()).max(1));
    let axis = dice.between(0, axes - 1) as u32;
    let numbers = |ranges: &[Id]| ranges.iter().map(|&range| graph.axis(range).unwrap().0).collect::<Vec<u32>>();
    let closer = scheduler.closer(axis).ok();
    let mut siblings = closer.map_or(vec![axis], |closer| numbers(&graph.sources(closer)[1..]));
    let site = dice.pick(&[Site::Left(axis), Site::Right(axis), Site::Result(axis)]);
    match dice.between(0, 13) {
        0..=2 => Step::Split(
            axis,
            dice.pick(&[1, 2, 3, 4, 4, 8, 8]),
            dice.pick(&[Tail::Mask, Tail::Mask, Tail::Clamp, Tail::Shrink]),
        ),
        3 => Step::Merge(axis, dice.pick(&siblings)),
        4 => {
            siblings.sort_by_cached_key(|_| dice.bits());
            Step::Reorder(siblings)
        }
        5..=8 => Step::Mark(
            axis,
            dice.pick(&[AxisKind::Vector, AxisKind::Vector, AxisKind::Unroll, AxisKind::Thread, AxisKind::Item]),
        ),
        9..=11 => {
            let mut open = closer.map_or(Vec::new(), |closer| numbers(graph.open_ranges(closer)));
            open.extend(siblings.into_iter().filter(|_| site != Site::Result(axis)));
            open.sort_by_cached_key(|_| dice.bits());
            let hoists = dice.one_in(3);
            open.retain(|_| hoists || !dice.one_in(3));
            let dimensions = open.into_iter().map(Dimension::Axis).collect();
            if hoists { Step::Hoist(site, dimensions) } else { Step::Stage(site, dimensions) }
        }
        12 => dice.pick(&[Step::Partial(axis), Step::Spread(axis), Step::Ahead(axis), Step::Offset(site, 100)]),
        _ => Step::Prefetch(site, dice.between(0, axes - 1) as u32),
    }
}

/// The target with a heuristic that tries random steps, and counts those that fit.
fn at_random(target: &Target, seed: u64, applied: &Arc<AtomicUsize>) -> Target {
    let applied = applied.clone();
    target.clone().with_heuristic(move |scheduler| {
        let mut dice = Dice::new(seed);
        for _ in 0..14 {
            let step = random_step(scheduler, &mut dice);
            assert_eq!(step.to_string().parse::<Step>().unwrap(), step);
            applied.fetch_add(scheduler.apply(step).is_ok().into(), Ordering::Relaxed);
        }
        Ok(())
    })
}

#[test]
fn kernels_keep_their_meaning_through_every_stage() {
    let targets = targets();
    for seed in seeds(0..300) {
        let case = Case::new(&loops::program(seed), seed);
        STAGES.into_iter().for_each(|stage| case.check_with_text(&targets[seed as usize % targets.len()], stage));
    }
}

#[test]
fn networks_keep_their_meaning_on_every_target() {
    let targets = targets();
    for seed in seeds(0..150) {
        Case::new(&networks::program(seed), seed)
            .check_with_text(&targets[seed as usize % targets.len()], Stage::Guard);
    }
}

#[test]
fn random_schedules_keep_the_meaning() {
    let (targets, applied) = (targets(), Arc::default());
    for seed in seeds(0..600) {
        let text = if seed % 4 == 0 { networks::small_program(seed) } else { loops::program(seed) };
        Case::new(&text, seed).check(&at_random(&targets[seed as usize % targets.len()], seed, &applied), Stage::Guard);
    }
    assert!(applied.load(Ordering::Relaxed) >= 3 * seeds(0..600).count(), "too few random steps fit");
}

#[test]
#[cfg(feature = "x86")]
fn x86_instructions_keep_the_meaning() {
    let targets = ["x86:avx2", "x86:avx512"].map(|name| uopc::Registry::new().target(name).unwrap().unwrap());
    for seed in seeds(0..200) {
        let target = &targets[seed as usize / 2 % 2];
        Case::new(&vectors::program(seed), seed).check_with_text(target, Stage::Select);
        let text = if seed % 5 == 0 { networks::small_program(seed) } else { loops::program(seed) };
        let target = if seed % 2 == 0 { target.clone() } else { at_random(target, seed, &Arc::default()) };
        Case::new(&text, seed).check_with_text(&target, Stage::Select);
    }
}

#[test]
fn compiled_kernels_agree_with_the_evaluator() {
    for (device, target, cases) in routes() {
        for seed in seeds(1000..1000 + cases) {
            let text = if seed % 5 == 0 { networks::program(seed) } else { loops::program(seed) };
            Case::new(&text, seed).check_on(device, &target, Stage::Source);
        }
    }
}

#[test]
fn compiled_kernels_agree_under_random_schedules() {
    for (device, target, cases) in routes() {
        for seed in seeds(2000..2000 + 2 * cases) {
            let target = at_random(&target, seed, &Arc::default());
            Case::new(&loops::program(seed), seed).check_on(device, &target, Stage::Source);
        }
    }
}

#[test]
fn compiled_vectors_of_any_width_agree() {
    for (device, target, cases) in routes() {
        for seed in seeds(0..cases) {
            Case::new(&vectors::program(seed), seed).check_on(device, &target, Stage::Source);
        }
    }
}
