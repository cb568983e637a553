//! A schedule, and its text.

use std::fmt;
use std::str::FromStr;

use super::GroupPlan;
use crate::error::{Error, ErrorKind, Result, bail};
use crate::uop::AxisKind;

/// What a split does when its factor does not divide the count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Tail {
    /// Points past the end neither load nor store. This suits vector lanes.
    Mask,
    /// Points past the end compute the last point again, and do not store. This keeps tests out of inner loops.
    Clamp,
    /// The inner loop is shorter the last time.
    Shrink,
}

/// A value that can be staged, named by a range of the reduction that it belongs to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Site {
    /// The first factor of the product that is summed.
    Left(u32),
    /// The second factor.
    Right(u32),
    /// The reduction itself.
    Result(u32),
    /// What a nest stores. It is named by an axis of the nest.
    Stored(u32),
}

/// One dimension of a staged value.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Dimension {
    /// One element for each point of the axis.
    Axis(u32),
    /// `Window(outer, stride, inner)`: one element for each value of `outer * stride + inner`, as in a convolution.
    Window(u32, u32, u32),
}

/// One change to a kernel's loops that keeps its meaning. Axes are named by their ranges' numbers, and each new axis
/// takes the next number.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Step {
    /// `Split(axis, factor, tail)`: the axis becomes the outer loop of a new inner one with `factor` points.
    Split(u32, u32, Tail),
    /// `Merge(outer, inner)`: `outer` runs over both.
    Merge(u32, u32),
    /// These axes of one loop nest trade places to stand in this order.
    Reorder(Vec<u32>),
    /// Says how an axis is run.
    Mark(u32, AxisKind),
    /// Computes a value ahead into a local buffer with these dimensions, one new axis for each.
    Stage(Site, Vec<Dimension>),
    /// Like `Stage`, but in a kernel of its own. That kernel runs only once if it reads nothing but weights.
    Hoist(Site, Vec<Dimension>),
    /// Gives a reduction's axis a reduction of its own, around the rest.
    Partial(u32),
    /// Moves an axis into the stages that are redone for each of its points, one new axis for each stage.
    Spread(u32),
    /// Moves an axis of the outermost `end` inside the serial loops around the one store.
    Sink(u32),
    /// `Prefetch(site, axis)`: while a factor's block is read once for each point of the axis, each of those passes asks
    /// for its share of the block that follows in memory.
    Prefetch(Site, u32),
    /// In a kernel that works row by row along this axis, asks for each row's memory while other work goes on. In a tile
    /// that is unrolled along it, asks for more of the rows that it reads. With lanes along it, asks for what lies some
    /// way past each row of a large param.
    Ahead(u32),
    /// Gives the last point of an axis a loop nest of its own, so that the others lose the tests of a tail. The two
    /// nests share their other axes, so this should come last.
    Peel(u32),
    /// Drops the mask that a split has put around the terms of a sum, where the product is zero there anyway.
    Unmask(u32),
    /// Keeps a staged factor in the narrowest dtype that holds its integers, or in the one that it is widened from. If
    /// the site's axis is the terms of a dot product, the dtype is that instruction's.
    Narrow(Site),
    /// Adds a number to a factor of an `i32` sum, and takes the excess off by a sum of the other, with new axes.
    Offset(Site, i32),
    /// Makes one term of an axis of an `i32` sum, which under a vector axis becomes one of the target's dot products.
    Dot(u32),
    /// Moves an axis of an `i32` sum to the `f32` sum around it, so that each of its points is converted and scaled.
    Lift(u32),
    /// `Group(slot, plan)`: lays the nest that fills this param over work groups. Its axes take no further steps.
    Group(u32, GroupPlan),
    /// `Pipeline(slot, stages, ahead)`: in the kernel that writes this param, each local that a serial loop fills at every
    /// point becomes a ring of stages, which is filled asynchronously this many points ahead.
    Pipeline(u32, u32, u32),
    /// Makes `atomic.fold` of a kernel's one update, so that the serial loops around it become plain ones.
    Atomic,
    /// `Unit(axis, op, panel)`: the sum of products over this axis runs on the declared op of this name. Each factor is
    /// packed as its tiles by a kernel of its own, and is staged `panel` tiles at a time.
    Unit(u32, String, u32),
}

/// A list of steps. Its text has `;` or a new line between steps.
///
/// ```
/// let schedule: uopc::lower::Schedule = "split r1 8 mask; vector r3; thread r0".parse()?;
/// assert_eq!(schedule.steps().len(), 3);
/// # Ok::<(), uopc::Error>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Schedule(Vec<Step>);

impl Schedule {
    /// The steps, in order.
    pub fn steps(&self) -> &[Step] {
        &self.0
    }
}

impl From<Vec<Step>> for Schedule {
    fn from(steps: Vec<Step>) -> Self {
        Self(steps)
    }
}

const TAILS: [(Tail, &str); 3] = [(Tail::Mask, "mask"), (Tail::Clamp, "clamp"), (Tail::Shrink, "shrink")];

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Site::Left(axis) => write!(f, "left r{axis}"),
            Site::Right(axis) => write!(f, "right r{axis}"),
            Site::Result(axis) => write!(f, "result r{axis}"),
            Site::Stored(axis) => write!(f, "stored r{axis}"),
        }
    }
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Step::Split(axis, factor, tail) => {
                let name = TAILS.iter().find(|(known, _)| known == tail).map_or("", |(_, name)| name);
                write!(f, "split r{axis} {factor} {name}")
            }
            Step::Merge(outer, inner) => write!(f, "merge r{outer} r{inner}"),
            Step::Reorder(axes) => f.write_str("reorder").and(axes.iter().try_for_each(|axis| write!(f, " r{axis}"))),
            Step::Mark(axis, kind) => write!(f, "{} r{axis}", kind.name()),
            Step::Stage(site, dimensions) | Step::Hoist(site, dimensions) => {
                write!(f, "{} {site} over", if matches!(self, Step::Stage(..)) { "stage" } else { "hoist" })?;
                dimensions.iter().try_for_each(|dimension| match dimension {
                    Dimension::Axis(axis) => write!(f, " r{axis}"),
                    Dimension::Window(outer, stride, inner) => write!(f, " r{outer}*{stride}+r{inner}"),
                })
            }
            Step::Peel(axis) => write!(f, "peel r{axis}"),
            Step::Unmask(axis) => write!(f, "unmask r{axis}"),
            Step::Narrow(site) => write!(f, "narrow {site}"),
            Step::Offset(site, amount) => write!(f, "offset {site} {amount}"),
            Step::Dot(axis) => write!(f, "dot r{axis}"),
            Step::Lift(axis) => write!(f, "lift r{axis}"),
            Step::Group(slot, plan) => write!(f, "group p{slot} {plan}"),
            Step::Pipeline(slot, stages, ahead) => write!(f, "pipeline p{slot} {stages} {ahead}"),
            Step::Unit(axis, op, panel) => write!(f, "unit r{axis} {op} {panel}"),
            Step::Atomic => f.write_str("atomic"),
            Step::Partial(axis) => write!(f, "partial r{axis}"),
            Step::Ahead(axis) => write!(f, "ahead r{axis}"),
            Step::Sink(axis) => write!(f, "sink r{axis}"),
            Step::Spread(axis) => write!(f, "spread r{axis}"),
            Step::Prefetch(site, axis) => write!(f, "prefetch {site} over r{axis}"),
        }
    }
}

impl fmt::Display for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().enumerate().try_for_each(|(at, step)| write!(f, "{}{step}", if at > 0 { "; " } else { "" }))
    }
}

fn axis(word: &str) -> Option<u32> {
    word.strip_prefix('r')?.parse().ok()
}

fn slot(word: &str) -> Option<u32> {
    word.strip_prefix('p')?.parse().ok()
}

fn site(side: &str, word: &str) -> Option<Site> {
    match side {
        "left" => axis(word).map(Site::Left),
        "right" => axis(word).map(Site::Right),
        "result" => axis(word).map(Site::Result),
        "stored" => axis(word).map(Site::Stored),
        _ => None,
    }
}

fn dimension(word: &&str) -> Option<Dimension> {
    let Some((scaled, inner)) = word.split_once('+') else { return axis(word).map(Dimension::Axis) };
    let (outer, stride) = scaled.split_once('*')?;
    Some(Dimension::Window(axis(outer)?, stride.parse().ok()?, axis(inner)?))
}

fn step(words: &[&str]) -> Option<Step> {
    Some(match *words {
        ["split", name, factor, tail] => {
            Step::Split(axis(name)?, factor.parse().ok()?, TAILS.iter().find(|(_, name)| *name == tail)?.0)
        }
        ["merge", outer, inner] => Step::Merge(axis(outer)?, axis(inner)?),
        ["reorder", ref axes @ ..] => Step::Reorder(axes.iter().map(|name| axis(name)).collect::<Option<_>>()?),
        [verb @ ("stage" | "hoist"), side, name, "over", ref dimensions @ ..] => {
            let make = if verb == "stage" { Step::Stage } else { Step::Hoist };
            make(site(side, name)?, dimensions.iter().map(dimension).collect::<Option<_>>()?)
        }
        ["peel", name] => Step::Peel(axis(name)?),
        ["unmask", name] => Step::Unmask(axis(name)?),
        ["narrow", side, name] => Step::Narrow(site(side, name)?),
        ["offset", side, name, amount] => Step::Offset(site(side, name)?, amount.parse().ok()?),
        ["dot", name] => Step::Dot(axis(name)?),
        ["lift", name] => Step::Lift(axis(name)?),
        ["group", param, ref plan @ ..] => Step::Group(slot(param)?, GroupPlan::parse(plan)?),
        ["pipeline", name, stages, ahead] => Step::Pipeline(slot(name)?, stages.parse().ok()?, ahead.parse().ok()?),
        ["unit", name, op, panel] => Step::Unit(axis(name)?, op.into(), panel.parse().ok()?),
        ["atomic"] => Step::Atomic,
        ["partial", name] => Step::Partial(axis(name)?),
        ["ahead", name] => Step::Ahead(axis(name)?),
        ["sink", name] => Step::Sink(axis(name)?),
        ["spread", name] => Step::Spread(axis(name)?),
        ["prefetch", side, name, "over", passes] => Step::Prefetch(site(side, name)?, axis(passes)?),
        [kind, name] => Step::Mark(axis(name)?, AxisKind::from_name(kind)?),
        _ => return None,
    })
}

impl FromStr for Step {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let words: Vec<&str> = text.split_whitespace().collect();
        step(&words).ok_or_else(|| Error::new(ErrorKind::Parse, format!("{:?} is not a schedule step", text.trim())))
    }
}

impl FromStr for Schedule {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        const STEPS: usize = 4096;
        let lines = text.split([';', '\n']).filter(|line| !line.trim().is_empty());
        let steps: Vec<Step> = lines.take(STEPS + 1).map(str::parse).collect::<Result<_>>()?;
        if steps.len() > STEPS {
            bail!(Limit, "a schedule has at most {STEPS} steps");
        }
        Ok(Self(steps))
    }
}
