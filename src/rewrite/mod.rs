//! Rules, the matcher that applies them, and the tools that trace and check them. `docs/rules.md` is the guide.
//!
//! ```
//! use uopc::rewrite::PatternMatcher;
//! use uopc::uop::Graph;
//!
//! let rules = PatternMatcher::parse("example.rules", "rule double: x + x => x * 2 if x: int")?;
//! let (mut graph, root) = Graph::parse("example.uop", "var a: i32 \n a + a")?;
//! let result = rules.bottom_up(&mut graph, root, &mut (), &mut ())?;
//! assert_eq!(graph.brief(result).to_string(), "a * 2");
//! # Ok::<(), uopc::Error>(())
//! ```

mod chains;
mod check;
mod code;
mod decision;
pub(crate) mod difference;
mod driver;
#[cfg(feature = "egraph")]
mod egraph;
mod firing;
mod generalisations;
mod guard;
mod helpers;
mod instance;
mod known;
mod lanes;
mod lint;
mod matcher;
mod meanings;
mod observer;
mod parse;
mod pattern;
mod plain;
mod prove;
mod readings;
mod results;
mod rule;
pub(crate) mod sample;
mod steps;
mod template;
mod terms;
mod trace;
mod typings;
mod uses;
mod why;

pub use check::Checker;
pub(crate) use code::RawCode;
#[cfg(feature = "egraph")]
pub use egraph::{Search, Stop};
pub use firing::Match;
pub use helpers::Helpers;
pub use matcher::PatternMatcher;
pub use observer::Observer;
pub use prove::{Finding, Prover, Verdict};
pub use rule::{Freedom, Rule};
pub use trace::{Stats, Trace};
pub use why::Why;

#[cfg(doctest)]
#[doc = include_str!("../../docs/rules.md")]
struct Guide;
