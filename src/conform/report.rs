//! What the suite found.

use std::collections::BTreeMap;
use std::fmt;

use crate::error::{Error, ErrorKind};

/// How a case ended.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Conformance {
    /// The device agrees with the evaluator.
    Passed,
    /// It gave another result, or an error.
    Failed(String),
    /// It refused with [`ErrorKind::Unsupported`], for this reason.
    Unsupported(String),
}

impl From<Error> for Conformance {
    fn from(error: Error) -> Self {
        // The place would be in a program that the suite made, and would keep equal refusals apart.
        let cause = error.message().into();
        match error.kind() {
            ErrorKind::Unsupported => Self::Unsupported(cause),
            _ => Self::Failed(cause),
        }
    }
}

/// One case.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// Its group and its own name, as in `i32x4/shl`.
    pub name: String,
    /// How it ended.
    pub verdict: Conformance,
    /// Its program as `.uop` text, unless it passed.
    pub program: Option<String>,
}

impl Outcome {
    pub(super) fn new(name: String, verdict: Conformance, program: impl FnOnce() -> String) -> Self {
        Self { name, program: (verdict != Conformance::Passed).then(program), verdict }
    }
}

/// The outcome of every case. It prints as the failures, what the device cannot do and why, and the counts.
#[derive(Clone, Debug)]
pub struct Report {
    device: String,
    outcomes: Vec<Outcome>,
}

impl Report {
    pub(super) fn new(device: &str, outcomes: Vec<Outcome>) -> Self {
        Self { device: device.into(), outcomes }
    }

    /// Every case that was run.
    pub fn outcomes(&self) -> &[Outcome] {
        &self.outcomes
    }

    fn count(&self, counts: impl Fn(&Conformance) -> bool) -> usize {
        self.outcomes.iter().filter(|outcome| counts(&outcome.verdict)).count()
    }

    /// The number of cases that passed.
    pub fn passed(&self) -> usize {
        self.count(|verdict| *verdict == Conformance::Passed)
    }

    /// The number of cases that failed.
    pub fn failed(&self) -> usize {
        self.count(|verdict| matches!(verdict, Conformance::Failed(_)))
    }

    /// The number of cases that the device cannot do.
    pub fn unsupported(&self) -> usize {
        self.count(|verdict| matches!(verdict, Conformance::Unsupported(_)))
    }

    /// Whether some case passed and none failed.
    pub fn conforms(&self) -> bool {
        self.passed() > 0 && self.failed() == 0
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut refusals: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
        for Outcome { name, verdict, .. } in &self.outcomes {
            match verdict {
                Conformance::Passed => {}
                Conformance::Failed(cause) => writeln!(f, "FAILED {name}: {cause}")?,
                Conformance::Unsupported(reason) => refusals.entry(reason).or_default().push(name),
            }
        }
        for (reason, names) in refusals {
            writeln!(f, "unsupported: {reason}\n  {}", names.join(" "))?;
        }
        let (passed, failed, unsupported) = (self.passed(), self.failed(), self.unsupported());
        write!(f, "{}: {passed} passed, {failed} failed, {unsupported} unsupported", self.device)
    }
}
