//! Search for faster schedules, on any device.
//!
//! Each round gives every kernel that matters one new candidate, and times them all inside the whole program, where
//! caches are as they will be in use. Candidates are the heuristic's other choices first, and then its steps with
//! another factor.

use std::time::{Duration, Instant};

use crate::error::{Result, bail, ensure};
use crate::frontend::{Inputs, Interface, compare};
use crate::lower::{self, Schedule, Scheduled, Step, Target, Tuning};
use crate::uop::Program;
use crate::{CompileOptions, Compiled, Device, Instance};

/// A candidate must take at most this share of the best time so far, so that noise does not win.
const MARGIN: f64 = 0.98;
/// Kernels with a smaller share of the time are left alone.
const SMALLEST_SHARE: f64 = 0.005;

/// What a search found for one kernel.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Improvement {
    /// The kernel's name.
    pub name: String,
    /// Its time in one replay, over all its calls, as it was scheduled before.
    pub before: Duration,
    /// Its time with the schedule that was found.
    pub after: Duration,
}

/// The result of [`tune`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tuned {
    /// The schedules that won.
    pub tuning: Tuning,
    /// One for each of those.
    pub improvements: Vec<Improvement>,
    /// The number of schedules that were timed.
    pub tried: usize,
}

/// The search for one kernel.
struct Climb {
    best: Scheduled,
    is_changed: bool,
    untried: Vec<Candidate>,
    seen: Vec<Schedule>,
}

enum Candidate {
    /// `Choice(position, pick)`: the best choices so far, with one changed.
    Choice(usize, usize),
    /// `Factor(position, doubles)`: the best steps so far, with one split's factor doubled or halved.
    Factor(usize, bool),
}

impl Climb {
    fn new(best: Scheduled) -> Self {
        let choices = best.choices.iter().enumerate();
        let mut picks: Vec<_> =
            choices.flat_map(|(position, choice)| (1..choice.options).map(move |pick| (pick, position))).collect();
        picks.sort_unstable();
        let splits = best.schedule.steps().iter().enumerate().filter(|(_, step)| matches!(step, Step::Split(..)));
        let factors =
            splits.flat_map(|(position, _)| [true, false].map(|doubles| Candidate::Factor(position, doubles)));
        let untried =
            picks.into_iter().map(|(pick, position)| Candidate::Choice(position, pick)).chain(factors).rev().collect();
        Self { seen: vec![best.schedule.clone()], best, is_changed: false, untried }
    }

    /// The next schedule that fits and has not been timed.
    fn next(&mut self, target: &Target) -> Option<Scheduled> {
        while let Some(candidate) = self.untried.pop() {
            let scheduled = match candidate {
                Candidate::Choice(position, pick) => self.best.with_choice(target, position, pick),
                Candidate::Factor(position, doubles) => {
                    let mut steps = self.best.schedule.steps().to_vec();
                    let Some(Step::Split(_, factor, _)) = steps.get_mut(position) else { continue };
                    *factor = if doubles { factor.saturating_mul(2) } else { *factor / 2 };
                    self.best.with_steps(target, steps.into())
                }
            };
            if let Some(scheduled) = scheduled.ok().filter(|scheduled| !self.seen.contains(&scheduled.schedule)) {
                self.seen.push(scheduled.schedule.clone());
                return Some(scheduled);
            }
        }
        None
    }
}

struct Bench<'a> {
    program: &'a Program,
    device: &'a Device,
    target: &'a Target,
    options: &'a CompileOptions,
    inputs: &'a Inputs,
}

impl Bench<'_> {
    fn compile<'s>(&self, kernels: impl Iterator<Item = &'s Scheduled>) -> Result<Compiled> {
        let mut tuning = Tuning::default();
        kernels.for_each(|kernel| tuning.insert(self.target.name(), kernel.key, kernel.schedule.clone(), ""));
        let lower = self.options.lower.clone().with_tuning(tuning);
        self.device.compile_with(
            self.program,
            &CompileOptions { lower, profile: true, progress: None, ..self.options.clone() },
        )
    }

    fn link(&self, compiled: &Compiled) -> Result<Instance> {
        let mut instance = compiled.instantiate()?;
        self.inputs.bind(&Interface::of(self.program), &mut instance)?;
        instance.run().map(|()| instance)
    }

    fn agrees(&self, tested: &Compiled, untuned: &Compiled) -> Result<bool> {
        Ok(compare(self.program, tested, untuned, self.inputs)?.iter().all(|verdict| verdict.passed()))
    }

    /// Each kernel's least time in two instances that take turns, so that both meet the same disturbances.
    fn race(&self, mut instances: [&mut Instance; 2], climbs: &[Climb]) -> Result<Vec<[Duration; 2]>> {
        let (start, mut least) = (Instant::now(), vec![[Duration::MAX; 2]; climbs.len()]);
        for _ in (0..200).take_while(|&turn| turn < 4 || start.elapsed() < Duration::from_millis(300)) {
            for (side, instance) in instances.iter_mut().enumerate() {
                instance.run()?;
                let profile = instance.profile()?;
                for (times, climb) in least.iter_mut().zip(climbs) {
                    times[side] = times[side].min(climb.best.time_in(profile.launches()));
                }
            }
        }
        Ok(least)
    }
}

/// Searches until the budget is spent or nothing is left to try. `progress` is told the time spent after each round.
///
/// A schedule wins only if the program's results with it agree with those under the heuristic, on these inputs.
pub fn tune(
    program: &Program,
    device: &Device,
    options: &CompileOptions,
    inputs: &Inputs,
    budget: Duration,
    mut progress: impl FnMut(Duration),
) -> Result<Tuned> {
    let start = Instant::now();
    let Some(target) = device.target() else {
        bail!(Unsupported, "device {} runs kernels without schedules", device.name())
    };
    let bench = Bench { program, device, target, options, inputs };
    let mut climbs: Vec<Climb> =
        lower::schedules(program, target, &options.lowering())?.into_iter().map(Climb::new).collect();
    let untuned = bench.compile(std::iter::empty())?;
    let (mut best, mut tried) = (bench.link(&untuned)?, 0);
    let mut shares = vec![1.0; climbs.len()];
    while start.elapsed() < budget {
        let next =
            |(climb, &share): (&mut Climb, &f64)| (share >= SMALLEST_SHARE).then(|| climb.next(target)).flatten();
        let candidates: Vec<Option<Scheduled>> = climbs.iter_mut().zip(&shares).map(next).collect();
        if candidates.iter().all(Option::is_none) {
            break;
        }
        let trial = candidates.iter().zip(&climbs).map(|(candidate, climb)| candidate.as_ref().unwrap_or(&climb.best));
        // A schedule can ask more of a device or its compiler than they have. That only loses the round.
        let raced = bench
            .compile(trial)
            .and_then(|trial| Ok((bench.race([&mut best, &mut bench.link(&trial)?], &climbs)?, trial)));
        let Ok((times, trial)) = raced.inspect_err(|error| tracing::debug!(%error, "a round of candidates fails"))
        else {
            continue;
        };
        tried += candidates.iter().flatten().count();
        let total: Duration = times.iter().map(|times| times[0]).sum();
        shares = times.iter().map(|times| times[0].div_duration_f64(total)).collect();
        let wins = |candidate: &Option<Scheduled>, times: &[Duration; 2]| {
            candidate.is_some() && times[1] < times[0].mul_f64(MARGIN)
        };
        if candidates.iter().zip(&times).any(|(candidate, times)| wins(candidate, times))
            && bench.agrees(&trial, &untuned)?
        {
            for ((climb, candidate), times) in
                climbs.iter_mut().zip(candidates).zip(&times).filter(|((_, candidate), times)| wins(candidate, times))
            {
                tracing::debug!(kernel = climb.best.name, ?times, "a candidate wins");
                (climb.best, climb.is_changed) = (candidate.unwrap_or_else(|| climb.best.clone()), true);
            }
            best = bench.link(&bench.compile(climbs.iter().map(|climb| &climb.best))?)?;
        }
        progress(start.elapsed());
    }

    // Winners of single rounds may have been lucky, so they meet the untuned program once more.
    let times = bench.race([&mut bench.link(&untuned)?, &mut best], &climbs)?;
    drop(best);
    let kept: Vec<_> = climbs
        .iter()
        .zip(times)
        .filter(|(climb, times)| climb.is_changed && times[1] < times[0].mul_f64(MARGIN))
        .collect();
    let agrees =
        kept.is_empty() || bench.agrees(&bench.compile(kept.iter().map(|(climb, _)| &climb.best))?, &untuned)?;
    ensure!(agrees, Schedule, "the schedules that won give other results together than the untuned program");
    let mut tuned = Tuned { tuning: Tuning::default(), improvements: Vec::new(), tried };
    for (Climb { best, .. }, [before, after]) in kept {
        tuned.tuning.insert(
            target.name(),
            best.key,
            best.schedule.clone(),
            &format!("{} {}", program.name(), best.name),
        );
        tuned.improvements.push(Improvement { name: best.name.clone(), before, after });
    }
    Ok(tuned)
}
