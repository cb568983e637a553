//! Tensor cores get a product only in their own layouts. Any other is right all the same.

use uopc::lower::{Options, Stage, listing, lower_to};
use uopc::uop::{Arg, Op, Program};

use crate::card::on_card;
use crate::schedules::{evaluated, target};
use crate::support::{Trial, test};

/// A scheduled product of halves, in whose right factor two bits of the depth may have changed places.
fn product(is_odd: bool) -> Program {
    let scheduled =
        lower_to(&crate::kernel("product_f16"), &target("cuda:sm_80"), &Options::default(), Stage::Schedule);
    let (mut graph, root) = scheduled.unwrap().into_parts();
    let product = graph.postorder(root).into_iter().find(|&id| graph.op(id) == Op::Mma).unwrap();
    let tile = graph.sources(product)[2];
    let (mut layout, sources) = (graph.layout(tile).unwrap().clone(), graph.sources(tile).to_vec());
    layout.columns.swap(0, is_odd.into());
    let changed = graph.apply_with(Op::Tile, &sources, Arg::Layout(layout.into()));
    let root = graph.replace(root, &[(tile, changed)]);
    Program::from_root(graph, root).unwrap()
}

/// Loops of `matrix` axes, as a stored schedule may have them.
const MATRIX_AXES: &str = "input a: f16[64, 16]; input b: f16[16, 16]; output c: f32[64, 16]
    kernel k(c: f32[64, 16], a: f16[64, 16], b: f16[16, 16]) {
      d = range<matrix>(16)
      for i in range<matrix>(64), j in range<matrix>(16) {
        c[i * 16 + j] = reduce<add>(cast<f32>(a[i * 16 + d]) * cast<f32>(b[j * 16 + d]), d)
      }
    }
    k(c, a, b)";

fn off_the_tensor_cores() -> [Program; 2] {
    [product(true), Program::parse("axes", MATRIX_AXES).unwrap()]
}

pub fn trials() -> Vec<Trial> {
    vec![
        test("layouts::any_other_layout_is_computed_by_loops", || {
            for (device, instruction) in [("cuda:sm_80", "mma.sync"), ("cuda:sm_90a", "wgmma.mma_async")] {
                let at =
                    |program: &Program, stage| listing(program, &target(device), &Options::default(), stage).unwrap();
                assert!(at(&product(false), Stage::Source).contains(instruction));
                for program in off_the_tensor_cores() {
                    assert!(!at(&program, Stage::Source).contains("mma"));
                    let selected = Program::parse("selected", &at(&program, Stage::Select)).unwrap();
                    crate::assert_agrees_with_evaluator(&program, &evaluated(&selected));
                }
            }
        }),
        test("layouts::the_passes_over_a_row_load_it_once", || {
            let program = Program::parse("softmax.uop", include_str!("kernels/softmax.uop")).unwrap();
            let source = listing(&program, &target("cuda:sm_80"), &Options::default(), Stage::Source).unwrap();
            let aligned = source.split("\n}\n").find(|module| module.contains(".entry")).unwrap();
            assert_eq!(aligned.matches("ld.global").count(), aligned.matches("st.global").count());
        }),
        on_card("a_product_in_another_layout_is_right".into(), "cuda", |device| {
            for program in off_the_tensor_cores() {
                crate::assert_agrees_with_evaluator(&program, &device.compile(&program).unwrap());
            }
        }),
    ]
}
