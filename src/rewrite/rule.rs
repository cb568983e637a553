//! A rule as data.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use super::guard::{Condition, Term};
use super::pattern::Variant;
use super::template::Template;
use crate::error::Place;
use crate::uop::text::source::{Source, Span};

/// A liberty that a rule takes with floats.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Freedom {
    /// A reduction runs in any order, and at a higher precision.
    Reorder,
    /// A product feeds a sum unrounded.
    Contract,
    /// `x * recip(y)` becomes `x / y`.
    Divide,
    /// A factor crosses a sum that it does not depend on.
    Factor,
    /// A term of a sum is skipped where indices alone make one of its factors zero.
    Mask,
    /// A sum of `f32` products runs as products of `bf16` parts that add up to each factor.
    Split,
    /// A half-precision temporary stays in `f32`.
    Widen,
    /// Anything that holds over the reals. Only for users who ask for it.
    FastMath,
}

impl Freedom {
    pub(super) const ALL: [Freedom; 8] = [
        Self::Reorder,
        Self::Contract,
        Self::Divide,
        Self::Factor,
        Self::Mask,
        Self::Split,
        Self::Widen,
        Self::FastMath,
    ];

    /// The name after `using`.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Reorder => "reorder",
            Self::Contract => "contract",
            Self::Divide => "divide",
            Self::Factor => "factor",
            Self::Mask => "mask",
            Self::Split => "split",
            Self::Widen => "widen",
            Self::FastMath => "fast_math",
        }
    }
}

/// A name, a pattern, a guard and a result. It displays as its name and place.
pub struct Rule {
    pub(super) name: String,
    pub(super) file: Arc<str>,
    pub(super) line: u32,
    /// The call that made it, if it is written in Rust.
    pub(super) caller: Option<&'static Location<'static>>,
    /// The text that its spans point into.
    pub(super) text: Arc<str>,
    pub(super) span: Span,
    pub(super) freedoms: Vec<Freedom>,
    /// How far a float result may lie from what it replaces.
    pub(super) ulp: u64,
    /// What its pattern binds.
    pub(super) names: Vec<Box<str>>,
    pub(super) variants: Vec<Variant>,
    pub(super) guard: Vec<Condition>,
    /// How many of the conditions are written. The others are what its result needs.
    pub(super) written: usize,
    /// The result for each value of its op variables; none where a closure gives it.
    pub(super) templates: Vec<Template>,
    /// Whether it asks how often a node is used.
    pub(super) counts_uses: bool,
}

impl Rule {
    /// Its name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The `.rules` or Rust file that defines it.
    pub fn file(&self) -> &str {
        &self.file
    }

    /// Its line in that file, counted from 1.
    pub fn line(&self) -> u32 {
        self.line
    }

    /// The freedoms that it names after `using`.
    pub fn freedoms(&self) -> &[Freedom] {
        &self.freedoms
    }

    /// Whether its result is text, rather than a closure.
    pub fn is_text(&self) -> bool {
        !self.templates.is_empty()
    }

    /// Whether it need only hold over the reals.
    pub(super) fn is_fast_math(&self) -> bool {
        self.freedoms.contains(&Freedom::FastMath)
    }

    /// The forms of its pattern whose operands stand as they were written.
    pub(super) fn plain_variants(&self) -> impl Iterator<Item = &Variant> {
        self.variants.iter().filter(|variant| !variant.pattern.swapped)
    }

    /// Every term in its guard and in the constants that its result computes.
    pub(super) fn terms(&self) -> impl Iterator<Item = &Term> {
        let computed = self.templates.iter().flat_map(Template::terms);
        self.guard.iter().map(|condition| &condition.term).chain(computed).flat_map(Term::parts)
    }

    /// Where it is written, for an error that it causes.
    pub(super) fn place(&self) -> Place {
        self.caller.map_or_else(|| self.source().place(self.span), Place::from).with_note("in this rule")
    }

    pub(super) fn source(&self) -> Source<'_> {
        Source { name: &self.file, text: &self.text }
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}:{})", self.name, self.file, self.line)
    }
}

impl fmt::Debug for Rule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{self}: {}", self.source().slice(self.span))
    }
}
