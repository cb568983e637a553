//! Barriers stand where items could notice each other, and nowhere else.

use uopc::lower::render::{Kernel, Renderer};
use uopc::lower::{Options, Selection, Stage, Target, listing};
use uopc::uop::{Op, StepKind};

use crate::harness::parse;

/// Writes loops as brackets, loads as `r`, stores as `w` and barriers as `|`.
struct Outline;

impl Renderer for Outline {
    fn select(&self, selection: &mut Selection<'_>) -> uopc::Result<()> {
        selection.place_barriers(1)
    }

    fn render(&self, kernel: &Kernel<'_>) -> uopc::Result<String> {
        let mut text = String::new();
        for step in kernel.nest.steps() {
            text += match (step.kind(), kernel.graph.op(step.node())) {
                (StepKind::Open, _) => "(",
                (StepKind::Close, _) => ")",
                (_, Op::Load) => "r",
                (_, Op::Store) => "w",
                (_, Op::Barrier) => "|",
                _ => "",
            };
        }
        Ok(text)
    }
}

fn outline(body: &str) -> String {
    let text = format!(
        "output y: f32[64]; var n in 0..=4
         kernel k(y: f32[64]) {{ a = local<f32, size 8>(); b = local<f32, size 8>()\n{body} }}
         k(y)"
    );
    let (program, target) =
        (parse(&text.replace("ITEMS", "range<item>(8)")), Target::new("outline", Outline).with_work_groups(8));
    listing(&program, &target, &Options::default(), Stage::Source).unwrap().trim().into()
}

#[test]
fn only_phases_that_conflict_are_parted() {
    assert_eq!(outline("for i in ITEMS { a[i] = 1.0 }; for i in ITEMS { y[i] = a[7 - i] }"), "(w)|(rw)");
    let both = "for i in ITEMS { a[i] = 1.0 }; for i in ITEMS { b[i] = 2.0 }; for i in ITEMS { y[i] = a[7 - i] }
                for i in ITEMS { y[i + 8] = b[7 - i] }";
    assert_eq!(outline(both), "(w)(w)|(rw)(rw)");
    assert_eq!(outline("a[0] = 3.0; for i in ITEMS { y[i] = a[0] }"), "w|r(w)");
}

#[test]
fn a_loop_waits_before_it_overwrites_what_was_read() {
    let body = "for t in range<serial>(4) { for i in ITEMS { a[i] = cast<f32>(t) }; for i in ITEMS { y[t * 8 + i] = a[7 - i] } }";
    assert_eq!(outline(body), "(|(w)|(rw))");
}

#[test]
fn a_loop_that_may_be_empty_settles_nothing() {
    let body = "for i in ITEMS { b[i] = 2.0 }
                for t in range<serial>(n) { for i in ITEMS { a[i] = cast<f32>(t) }; for i in ITEMS { y[t * 8 + i] = a[7 - i] } }
                for i in ITEMS { y[i + 56] = b[7 - i] }";
    assert_eq!(outline(body), "(w)(|(w)|(rw))|(rw)");
}
