//! Draws the source line of a place.

use annotate_snippets::{AnnotationKind, Group, Level, Renderer, Snippet};

use super::Place;

/// The numbered line with its fault marked, if the place has one.
pub(super) fn snippet(place: &Place) -> Option<String> {
    let marks = AnnotationKind::Primary.span(place.span()?);
    let snippet = Snippet::source(place.source_line()?).line_start(place.line() as usize).annotation(marks);
    Some(Renderer::plain().render(&[Group::with_level(Level::ERROR).element(snippet)]))
}
