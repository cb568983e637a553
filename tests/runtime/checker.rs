//! The checker finds what is taken out of a schedule, and the scheduler puts nothing in that is not needed.

use uopc::encode::check_queues;
use uopc::uop::{Command, Graph, Id, Op, Program};

use crate::common::{fails, options, program};
use crate::random::Case;
use crate::simulated;
use crate::support::{Trial, tests};

pub fn trials() -> Vec<Trial> {
    tests![
        every_wait_and_barrier_within_a_replay_is_needed,
        replays_race_without_the_waits_between_them,
        the_host_waits_for_what_a_copy_in_reads,
        a_task_races_without_its_dependencies,
        a_wait_before_its_signal_is_a_deadlock,
        a_region_must_lie_in_its_buffer,
        many_pieces_and_many_whole_reads_are_ordered,
    ]
}

fn queued(text: &str, device: &str) -> Program {
    simulated::registry().0.encode(&program(text), device, &options(|_| {})).unwrap().replay.queued().clone()
}

fn edited(program: &Program, mut edit: impl FnMut(&mut Graph, Id, &[Id]) -> Id) -> Program {
    let (mut graph, root) = program.clone().into_parts();
    let root = graph.transform(root, |_, _| true, &mut edit);
    Program::from_root(graph, root).unwrap()
}

fn without(program: &Program, unwanted: &[Id]) -> Program {
    edited(program, |graph, id, sources| {
        let kept: Vec<Id> = graph
            .sources(id)
            .iter()
            .zip(sources)
            .filter(|(old, _)| !unwanted.contains(old))
            .map(|(_, new)| *new)
            .collect();
        graph.with_sources(id, &kept)
    })
}

/// The marked waits and barriers: those that order one replay after another, or the others.
fn orderings(program: &Program, between_replays: bool) -> Vec<Id> {
    let (graph, mut found, mut started) = (program.graph(), Vec::new(), Vec::new());
    for &submit in program.steps().iter().filter(|&&step| graph.op(step) == Op::Command(Command::Submit)) {
        let queue = graph.sources(submit)[0];
        for &mark in &graph.sources(submit)[1..] {
            let command = graph.sources(mark)[1];
            let opens = match graph.op(command) {
                Op::Command(Command::Wait) => graph.op(graph.sources(command)[2]) != Op::Add,
                Op::Command(Command::Barrier) => !started.contains(&queue),
                _ => {
                    started.push(queue);
                    continue;
                }
            };
            found.extend((opens == between_replays).then_some(mark));
        }
    }
    found
}

fn every_wait_and_barrier_within_a_replay_is_needed() {
    let mut tried = 0;
    for seed in 0..12 {
        let program = queued(&Case::new(seed, &["sim:peer1", "sim:peer2"], 40).text(), "sim:peer1");
        for ordering in orderings(&program, false) {
            fails(check_queues(&without(&program, &[ordering])), "race: command");
            tried += 1;
        }
    }
    assert!(tried > 100);
}

const LOAD_AND_STEP: &str = "
    input x: i32[8]
    temp t: i32[8]
    output y: i32[8]
    kernel next(to: i32[8], from: i32[8]) { for i in 8 { to[i] = from[i] + 1 } }
    copy(t, x)
    next(y, t)
";

fn replays_race_without_the_waits_between_them() {
    let program = queued(LOAD_AND_STEP, "sim");
    let graph = program.graph();
    let mut waits = orderings(&program, true);
    waits.retain(|&mark| graph.op(graph.sources(mark)[1]) == Op::Command(Command::Wait));
    fails(
        check_queues(&without(&program, &waits)),
        r#"in the second of two replays: race: command 2 on sim/copy writes "arena on sim" while command 7 on sim/compute may be reading it"#,
    );
}

/// A driver may read host memory when the copy is enqueued, before the commands ahead of it on the same queue have run.
fn the_host_waits_for_what_a_copy_in_reads() {
    for steps in ["copy(here, x)\ncopy(y, here)", "copy(y, here)\ncopy(here, x)"] {
        let program =
            queued(&format!("input x: i32[8]\noutput y: i32[8]\nstate here: i32[8] on \"cpu\"\n{steps}"), "sim:tasks");
        let is_await = |&step: &Id| program.graph().op(step) == Op::Command(Command::Await);
        let awaits: Vec<Id> = program.steps().iter().copied().filter(is_await).collect();
        fails(check_queues(&without(&program, &awaits)), r#"reads "here" while command"#);
    }
}

fn a_task_races_without_its_dependencies() {
    let loose = edited(&queued(LOAD_AND_STEP, "sim:tasks"), |graph, id, sources| {
        graph.with_sources(id, if graph.op(id) == Op::Command(Command::Task) { &sources[..3] } else { sources })
    });
    fails(check_queues(&loose), "race: commands 0 and 1 may use");
}

fn a_wait_before_its_signal_is_a_deadlock() {
    let backwards = edited(&queued(LOAD_AND_STEP, "sim"), |graph, id, sources| {
        let mut sources = sources.to_vec();
        if graph.op(id) == Op::Seq {
            sources.reverse();
        }
        graph.with_sources(id, &sources)
    });
    fails(check_queues(&backwards), "deadlock: sim/compute waits for signal +1 of sim/copy");
}

fn a_region_must_lie_in_its_buffer() {
    let shifted = edited(&queued(LOAD_AND_STEP, "sim"), |graph, id, sources| match graph.op(id) {
        Op::Command(Command::Region) => graph.with_sources(id, &[sources[0], sources[2], sources[2]]),
        _ => graph.with_sources(id, sources),
    });
    fails(check_queues(&shifted), r#"out of bounds: bytes 32..64 of "x""#);
}

/// This is where the scheduler merges what it knows of byte ranges. Encoding runs the checker.
fn many_pieces_and_many_whole_reads_are_ordered() {
    let mut text = String::from("input x: i32[8]\nstate s: i32[800]\noutput y: i32[800]\n");
    text += "kernel next(to: i32[8], from: i32[8]) { for i in 8 { to[i] = from[i] + 1 } }\n";
    for round in 0..3 {
        (0..100 - 30 * round).for_each(|piece| text += &format!("next(view<offset {} size 8>(s), x)\n", 8 * piece));
        text += &"copy(y, s)\n".repeat(3);
    }
    let program = queued(&text, "sim");
    let needed = orderings(&program, false);
    assert!(needed.len() < 15, "{} waits and barriers", needed.len());
    fails(check_queues(&without(&program, &needed)), "race");
    check_queues(&queued(&text, "sim:tasks")).unwrap();
}
