//! Stands in for the lowering's types until that module exists.

use crate::uop::Program;

/// A target.
#[derive(Clone, Debug)]
pub struct Target;

/// The lowering's options.
#[derive(Clone, Debug, Default)]
pub struct Options;

pub(crate) fn lower_across(
    _: &Program,
    _: &dyn Fn(Option<&str>) -> crate::Result<Target>,
    _: &Options,
) -> crate::Result<Program> {
    crate::error::bail!(Unsupported, "there is no lowering yet")
}
