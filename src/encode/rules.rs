//! Applies each device's queue rules to its batches.

use std::sync::LazyLock;

use super::Options;
use super::sync::Batch;
use super::work::Workload;
use crate::error::{Result, ensure};
use crate::rewrite::{Observer, PatternMatcher};
use crate::uop::{Command, Id, Op, Program};

static PROFILE: LazyLock<Result<PatternMatcher>> =
    LazyLock::new(|| PatternMatcher::parse("encode/profile.rules", include_str!("profile.rules")));

/// The stage with which an observer is told that a device's commands begin.
pub(crate) const QUEUED: &str = "queued";

pub(super) fn apply(
    queued: &Program,
    workload: &Workload,
    batches: &[Batch],
    options: &Options,
    observer: &mut dyn Observer,
) -> Result<Program> {
    let (mut graph, mut steps) = (queued.graph().clone(), queued.steps().to_vec());
    for (place, device) in workload.places.iter().enumerate() {
        let Some(rules) = &device.model.rules else { continue };
        let is_own = |batch: &Batch| matches!(batch, Batch::Submit { queue, .. } if workload.queues[*queue].0 == place);
        let own: Vec<usize> = (0..batches.len()).filter(|&position| is_own(&batches[position])).collect();
        let mut root = graph.apply(Op::Seq, &own.iter().map(|&position| steps[position]).collect::<Vec<Id>>());
        observer.began(QUEUED, &device.name, &[]);
        observer.stage(QUEUED, &graph, root);
        if options.profile {
            root = PROFILE.clone()?.single_pass(&mut graph, root, &mut (), observer)?;
        }
        root = rules.bottom_up(&mut graph, root, &mut (), observer).map_err(|error| error.context(&device.name))?;
        observer.stage("rewritten", &graph, root);
        let rewritten = graph.sources(root).to_vec();
        let kept_apart = graph.op(root) == Op::Seq && rewritten.len() == own.len();
        ensure!(kept_apart, Rewrite, "the queue rules of {} rewrite the list of its batches", device.name);
        for (position, batch) in own.into_iter().zip(rewritten) {
            // A program's steps are commands, so whatever else a batch has become goes back into a `submit`.
            let is_command = matches!(graph.op(batch), Op::Command(_));
            let queue = graph.sources(steps[position])[0];
            steps[position] = if is_command { batch } else { graph.command(Command::Submit, &[queue, batch]) };
        }
    }
    Program::new(graph, queued.name(), queued.declarations(), &steps)
}
