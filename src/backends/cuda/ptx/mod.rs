//! PTX: `select` turns a kernel's ops into instructions by the rules, and `print` lays those out in loops.

mod print;
mod registers;
mod select;
mod spelling;
mod tiles;

use super::target::Limits;
use crate::error::Result;
use crate::lower::Selection;
use crate::lower::render::{Kernel, Renderer};
use crate::rewrite::PatternMatcher;
use crate::uop::LaunchNeeds;

pub(super) struct Ptx(pub Limits);

impl Renderer for Ptx {
    fn select(&self, selection: &mut Selection<'_>) -> Result<()> {
        select::select(selection)
    }

    fn render(&self, kernel: &Kernel<'_>) -> Result<String> {
        self.render_with_needs(kernel, &mut LaunchNeeds::default())
    }

    fn render_with_needs(&self, kernel: &Kernel<'_>, needs: &mut LaunchNeeds) -> Result<String> {
        kernel.selected_by(self, |kernel| print::module(kernel, self.0, needs))
    }

    fn rules(&self) -> PatternMatcher {
        let all = || Ok::<_, crate::error::Error>(select::rules_with_tiles()? + &select::rules()?.unaligned);
        all().unwrap_or_default().with_context(select::Facts::default)
    }
}
