//! Tools that look into lowering: finding the rewrite that broke a result, and drawing what each stage does.

mod bisect;
mod compare;
mod shrink;
mod viz;

pub use bisect::{Bisection, Culprit, bisect};
pub use viz::{dot, page};
