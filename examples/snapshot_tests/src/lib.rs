//! A crate with rules of its own, which its tests prove and pin.

use uopc::rewrite::PatternMatcher;

/// The crate's rules.
pub fn rules() -> uopc::Result<PatternMatcher> {
    PatternMatcher::parse("shift.rules", include_str!("shift.rules"))
}
