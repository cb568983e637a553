//! Matrix units get a nest only if every one of its indices is in their layout.

use uopc::lower::{Options, Stage, listing, lower_to};
use uopc::uop::{AxisKind, Op, Program};

use crate::card::on_card;
use crate::schedules::target;
use crate::support::{Trial, test};

/// A scheduled product of halves, in which one panel is read `shift` elements further at a single point.
fn product(shift: i64) -> Program {
    let (_, program) = crate::kernels().into_iter().find(|(name, _)| name == "product_f16").unwrap();
    let (mut graph, root) =
        lower_to(&program, &target("cuda:sm_90a"), &Options::default(), Stage::Schedule).unwrap().into_parts();
    let matrix_axes = |graph: &uopc::uop::Graph, id| {
        let axes = graph.open_ranges(id).iter().copied();
        axes.filter(|&range| graph.axis(range).unwrap().1 == AxisKind::Matrix).collect::<Vec<_>>()
    };
    let is_factor =
        |&id: &_| graph.op(id) == Op::Load && graph.dtype(id).bytes() == 2 && matrix_axes(&graph, id).len() == 2;
    let load = graph.postorder(root).into_iter().find(is_factor).unwrap();
    let (axes, index) = (matrix_axes(&graph, load), graph.sources(load)[1]);
    let tests = [graph.apply_int(Op::Eq, axes[0], 11), graph.apply_int(Op::Eq, axes[1], 6)];
    let (is_there, sides) = (graph.apply(Op::And, &tests), [shift, 0].map(|side| graph.index(side)));
    let offset = graph.apply(Op::Where, &[is_there, sides[0], sides[1]]);
    let moved = graph.apply(Op::Add, &[index, offset]);
    let moved = graph.with_source(load, 1, moved);
    let root = graph.replace(root, &[(load, moved)]);
    Program::from_root(graph, root).unwrap()
}

pub fn trials() -> Vec<Trial> {
    vec![
        test("layouts::one_odd_index_keeps_a_nest_off_the_matrix_units", || {
            let uses_them = |shift| {
                listing(&product(shift), &target("cuda:sm_80"), &Options::default(), Stage::Source)
                    .unwrap()
                    .contains("mma.sync")
            };
            assert_eq!((uses_them(0), uses_them(-1)), (true, false));
        }),
        on_card("a_nest_in_another_layout_is_right".into(), "cuda", |device| {
            crate::assert_agrees_with_evaluator(&product(-1), &device.compile(&product(-1)).unwrap());
        }),
    ]
}
