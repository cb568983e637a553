//! Tools that look into lowering: finding the rewrite that broke a result, and drawing what each stage does.

mod bisect;
mod compare;
mod dot;
#[cfg(feature = "cli")]
mod firings;
mod shrink;
mod viz;

pub use bisect::{Bisection, Culprit, bisect, bisect_stages};
pub use dot::dot;
#[cfg(feature = "cli")]
pub(crate) use firings::check_firings;
#[cfg(feature = "cli")]
pub(crate) use viz::page_and_failure;
pub use viz::{graph_page, page};
