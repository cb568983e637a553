//! What the user can ask of lowering.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use super::{Schedule, Tuning};
use crate::error::{Error, ErrorKind, Result, bail};
use crate::rewrite::PatternMatcher;

/// A stage of lowering. Each but the last two leaves a program that the evaluator can run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Stage {
    /// The program as it was given.
    Input,
    /// Algebra, index arithmetic and reductions are simplified.
    Simplify,
    /// Calls are merged, and dead and repeated ones are gone.
    Fuse,
    /// Loops are split, ordered and marked, and operands are staged.
    Schedule,
    /// Marked axes have become vectors and copies. This is where rules pick a target's intrinsics.
    Vectorise,
    /// Ops that the target lacks are gone.
    Decompose,
    /// Every access that might leave its buffer has a gate, and indices have their final width. It takes no rules.
    Guard,
    /// Ops have become the target's instructions, and barriers are placed. Its rules run users first, and since they
    /// follow the guards, added ones run only [`with_code`](Options::with_code).
    Select,
    /// The graph of [`Stage::Select`], listed as steps in loops. It takes no rules.
    Linear,
    /// Kernels are source text. It takes no rules.
    Source,
}

impl Stage {
    /// The parts of `STAGE=FILE`, with no stage for `queue`. A plain name, or that of a file which exists, is for
    /// `simplify`.
    #[allow(dead_code, reason = "only optional features name files of rules")]
    pub(crate) fn of_rules(text: &str, exists: impl Fn(&str) -> bool) -> Result<(Option<Self>, &str)> {
        let Some((stage, file)) = text.split_once('=').filter(|_| !exists(text)) else {
            return Ok((Some(Self::Simplify), text));
        };
        if stage == "queue" {
            return Ok((None, file));
        }
        let known =
            || Self::ALL.iter().filter(|stage| stage.takes_rules()).map(|stage| stage.name()).collect::<Vec<_>>();
        let Some(stage) = stage.parse::<Self>().ok().filter(|stage| stage.takes_rules()) else {
            crate::error::bail!(Parse, "stage {stage} takes no rules; those that do are {}, queue", known().join(", "))
        };
        Ok((Some(stage), file))
    }

    /// Every stage, in order.
    pub const ALL: &[Stage] = {
        use Stage::*;
        &[Input, Simplify, Fuse, Schedule, Vectorise, Decompose, Guard, Select, Linear, Source]
    };

    /// The name on the command line.
    pub const fn name(self) -> &'static str {
        match self {
            Stage::Input => "input",
            Stage::Simplify => "simplify",
            Stage::Fuse => "fuse",
            Stage::Schedule => "schedule",
            Stage::Vectorise => "vectorise",
            Stage::Decompose => "decompose",
            Stage::Guard => "guard",
            Stage::Select => "select",
            Stage::Linear => "linear",
            Stage::Source => "source",
        }
    }

    /// Whether rules can be added to it.
    pub fn takes_rules(self) -> bool {
        self < Stage::Guard || self == Stage::Select
    }
}

impl fmt::Display for Stage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for Stage {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self> {
        let Some(&stage) = Stage::ALL.iter().find(|stage| stage.name() == name) else {
            let names: Vec<&str> = Stage::ALL.iter().map(|stage| stage.name()).collect();
            bail!(Parse, "unknown stage {name:?}; the stages are {}", names.join(", "))
        };
        Ok(stage)
    }
}

/// Options for lowering. By default calls are fused, floats follow IEEE 754, and kernels are lowered side by side.
#[derive(Clone)]
pub struct Options {
    pub(super) fuse: bool,
    pub(super) fast_math: bool,
    pub(super) tf32: bool,
    pub(super) deterministic: bool,
    pub(super) weights_in_place: bool,
    pub(super) parallel: bool,
    pub(super) tuning: Arc<Tuning>,
    pub(super) schedules: Vec<(Option<String>, Schedule)>,
    pub(super) rules: Vec<(Stage, PatternMatcher)>,
    pub(super) allows_code: bool,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            fuse: true,
            fast_math: false,
            tf32: false,
            deterministic: false,
            weights_in_place: false,
            parallel: true,
            tuning: Arc::default(),
            schedules: Vec::new(),
            rules: Vec::new(),
            allows_code: false,
        }
    }
}

impl Options {
    /// Whether calls may be merged or removed. A schedule can still add calls that pack operands.
    #[must_use]
    pub fn with_fuse(self, fuse: bool) -> Self {
        Self { fuse, ..self }
    }

    /// Whether floats may be treated as real numbers, so that `x * 0.0` is 0.
    #[must_use]
    pub fn with_fast_math(self, fast_math: bool) -> Self {
        Self { fast_math, ..self }
    }

    /// Whether matrix units may round `f32` factors to TF32.
    #[must_use]
    pub fn with_tf32(self, tf32: bool) -> Self {
        Self { tf32, ..self }
    }

    /// Whether floats that meet at one index are added in a fixed order, so that every replay gives the same bits. On a
    /// GPU that is much slower than atomics. All other results are the same each time anyway.
    #[must_use]
    pub fn with_deterministic(self, deterministic: bool) -> Self {
        Self { deterministic, ..self }
    }

    /// Whether products on a CPU read weights where they lie. By default they read a copy in the order of their tiles,
    /// which is a little faster and takes as much memory again.
    #[must_use]
    pub fn with_weights_in_place(self, weights_in_place: bool) -> Self {
        Self { weights_in_place, ..self }
    }

    /// Whether kernels are lowered on several threads. The result is the same.
    #[must_use]
    pub fn with_parallel(self, parallel: bool) -> Self {
        Self { parallel, ..self }
    }

    /// Uses these schedules for the kernels that they are for.
    #[must_use]
    pub fn with_tuning(self, tuning: Tuning) -> Self {
        Self { tuning: Arc::new(tuning), ..self }
    }

    /// Schedules the kernel of this [name](super::Scheduled::name), or the only one, by these steps. It is an error if
    /// there is no such kernel, or a step does not fit. No kernels then share a launch.
    #[must_use]
    pub fn with_schedule(mut self, kernel: Option<&str>, schedule: Schedule) -> Self {
        self.schedules.push((kernel.map(String::from), schedule));
        self
    }

    /// Applies these rules to every kernel at a stage, ahead of the target's and the built-in ones. Their spellings are
    /// used only [`with_code`](Self::with_code).
    #[must_use]
    pub fn with_rules(mut self, stage: Stage, rules: PatternMatcher) -> Self {
        self.rules.push((stage, rules));
        self
    }

    /// Whether the spellings and instruction texts in added rules are used. They can do whatever the process that runs
    /// the kernels can. If not, an op is computed by its meaning, and a rule that gives one with none is left out;
    /// [`PatternMatcher::code_warnings`] lists both.
    #[must_use]
    pub fn with_code(self, allows_code: bool) -> Self {
        Self { allows_code, ..self }
    }

    /// Adds to a compiler's error which spellings the added rules have put before it.
    pub(crate) fn blame_spellings(&self, error: Error) -> Error {
        const MOST_NAMED: usize = 4;
        let rules = self.rules().flat_map(|(_, rules)| rules.rules());
        let given = rules.flat_map(|rule| rule.given_ops().filter(|op| op.has_spelling()).map(move |op| (rule, op)));
        let mut named: Vec<String> =
            given.map(|(rule, op)| format!("op `{}`, which rule {rule} gives", op.name.escape_debug())).collect();
        if named.is_empty() || !self.allows_code || error.kind() != ErrorKind::Compile {
            return error;
        }
        if named.len() > MOST_NAMED {
            named.splice(MOST_NAMED.., ["others".into()]);
        }
        error.context(format!("with the spelling of {}", named.join(", and of ")))
    }

    /// The rules that were added, each set with its stage.
    pub fn rules(&self) -> impl Iterator<Item = (Stage, &PatternMatcher)> {
        self.rules.iter().map(|(stage, rules)| (*stage, rules))
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Options");
        fields
            .field("fuse", &self.fuse)
            .field("fast_math", &self.fast_math)
            .field("tf32", &self.tf32)
            .finish_non_exhaustive()
    }
}
