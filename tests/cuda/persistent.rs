//! Persistent tiles, on a device so small that each group has several turns.

use uopc::frontend::{Inputs, Interface};
use uopc::lower::{MatrixUnit, Options, Stage, Target, Warps, listing};
use uopc::uop::{Arg, Id, Op, Program, Scalar};

use crate::card::on_card;
use crate::schedules::{evaluated, target};
use crate::support::{Trial, test};
use crate::waits::{GATED, each_is_needed, product, with_plan};

fn two_multiprocessors() -> Target {
    let mut unit = MatrixUnit::default();
    unit.factors.push(Scalar::F8E4M3);
    target("cuda:sm_90a").with_warps(Warps::new(2, 227 << 10).with_matrix_unit(unit))
}

/// Three products of 136 by 72 by 200, and what becomes of their `sum`.
fn layer(dtype: &str, value: &str) -> Program {
    let buffers = format!("y: {dtype}[29376], x: f16[81600], w: f16[43200], bias: f16[72]");
    let text = format!(
        "state y: {dtype}[29376]; input x: f16[81600]; input w: f16[43200]; input bias: f16[72]
         kernel k({buffers}) {{
           k = range(200)
           for n in 3, i in 136, j in 72 {{
             at = (n * 136 + i) * 72 + j
             sum = reduce<add>(cast<f32>(x[(n * 136 + i) * 200 + k]) * cast<f32>(w[(n * 72 + j) * 200 + k]), k)
             y[at] = {value} + cast<{dtype}>(bias[j])
           }}
         }}
         k(y, x, w, bias)"
    );
    Program::parse("layer", &text).unwrap()
}

/// A convolution of one tap, whose images are no single matrix.
const POINTWISE: &str = "output y: f16[2, 40, 520]; input x: f16[2, 72, 520]; input w: f16[40, 72]
    kernel k(y: f16[41600], x: f16[74880], w: f16[2880]) {
      k = range(72)
      for n in 2, i in 40, j in 520 {
        y[(n * 40 + i) * 520 + j] = cast<f16>(reduce<add>(cast<f32>(w[i * 72 + k]) * cast<f32>(x[(n * 72 + k) * 520 + j]), k))
      }
    }
    k(y, x, w)";

/// That of a layer's weights, over 300 tokens.
const GRADIENT: &str = "output dw: f32[72, 80]; input x: f16[300, 72]; input g: f16[300, 80]
    kernel k(dw: f32[5760], x: f16[21600], g: f16[24000]) {
      k = range(300)
      for i in 72, j in 80 { dw[i * 80 + j] = reduce<add>(cast<f32>(x[k * 72 + i]) * cast<f32>(g[k * 80 + j]), k) }
    }
    k(dw, x, g)";

/// A name, a program, the tile's columns and what follows them, and whether results wait for the next turn.
fn cases() -> Vec<(&'static str, Program, &'static str, bool)> {
    let parsed = |text: &str| Program::parse("product", text).unwrap();
    vec![
        ("widest", product("bf16", [264, 72, 600], false), "256 64 4 2", true),
        ("cut", product("f16", [136, 328, 400], false), "160 64 4 2", true),
        ("cut_across", product("f16", [136, 392, 264], true), "192 64 4 2", true),
        ("odd_columns", product("f16", [136, 197, 136], false), "96 64 7 5", true),
        ("shorter_than_its_ring", product("f16", [264, 136, 128], false), "64 64 8 6", true),
        ("one_step", product("f16", [264, 72, 64], false), "64 64 4 2", false),
        ("in_place", layer("f16", "y[at] + cast<f16>(sum)"), "64 64 4 2", true),
        ("read_twice", layer("f16", "cast<f16>(sum) * cast<f16>(max(sum, 0.0) * 0.1)"), "64 64 4 3", true),
        ("singles", layer("f32", "sum"), "64 64 4 2", false),
        ("fp8", product("f8e4m3", [264, 72, 272], false), "128 128 4 3", false),
        ("twin", parsed(GATED), "32 64 4 2 twin", true),
        ("images", parsed(POINTWISE), "128 64 4 2", true),
    ]
}

/// Attention's heads, and the product that joins them.
const HEADS: &str = "input x: f16[2, 3, 70, 64]; input w: f16[64, 192]; temp t: f16[2, 3, 70, 64]; output y: f16[140, 64]
    kernel heads(t: f16[26880], x: f16[26880]) {
      k = range(64)
      for n in 2, h in 3, i in 70, j in 64 {
        head = (n * 3 + h) * 4480
        t[head + i * 64 + j] = cast<f16>(reduce<add>(cast<f32>(x[head + i * 64 + k]) * cast<f32>(x[head + j * 64 + k]), k))
      }
    }
    kernel join(y: f16[8960], t: f16[26880], w: f16[12288]) {
      k = range(192)
      for n in 2, i in 70, j in 64 {
        own = t[n * 13440 + k // 64 * 4480 + i * 64 + k % 64]
        y[(n * 70 + i) * 64 + j] = cast<f16>(reduce<add>(cast<f32>(own) * cast<f32>(w[j * 192 + k]), k))
      }
    }
    heads(t, x); join(y, t, w)";

/// The last row at which a box of a matrix with this many rows starts.
fn last_box_row(scheduled: &str, rows: u64) -> i128 {
    let program = Program::parse("scheduled", scheduled).unwrap();
    let graph = program.graph();
    let is_box = |&id: &Id| matches!(graph.arg(id), Arg::Matrix(matrix) if matrix.rows == rows);
    let boxes = graph.postorder(program.root()).into_iter().filter(is_box);
    boxes.map(|id| graph.bounds(graph.sources(id)[2]).max()).max().unwrap()
}

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for (name, program, plan, holds) in cases() {
        trials.push(test(format!("persistent::{name}"), move || {
            let (target, plan) = (two_multiprocessors(), format!("matrix 128 {plan} persistent"));
            let at = |stage| listing(&program, &target, &with_plan(&program, &target, &plan), stage).unwrap();
            let (scheduled, selected) = (at(Stage::Schedule), at(Stage::Select));
            assert!(scheduled.contains(&plan) && scheduled.contains("range<thread>(2)"), "{scheduled}");
            assert!(selected.contains("= tma.load(") && selected.contains("= wgmma.batch("), "{selected}");
            assert!(!holds || selected.contains("shfl.bfly"), "{selected}");
            // Held results are stored inside both the loop of the turns and that of the steps.
            let lowered = Program::parse(name, &scheduled).unwrap();
            let graph = lowered.graph();
            let is_under_steps = |id: Id| {
                (graph.op(id) == Op::Store && graph.op(graph.storage(graph.sources(id)[0])) == Op::Param)
                    && graph.open_ranges(id).iter().filter(|&&range| graph.is_serial(range)).count() == 2
            };
            assert_eq!(graph.postorder(lowered.root()).into_iter().any(is_under_steps), holds);
            crate::assert_agrees_with_evaluator(&program, &evaluated(&Program::parse(name, &selected).unwrap()));
        }));
    }
    trials.push(test("persistent::the_last_tile_overlaps_the_one_before", || {
        let (program, target) = (product("f16", [100, 200, 200], false), two_multiprocessors());
        let options = with_plan(&program, &target, "matrix 64 128 64 4 2 persistent");
        let at = |stage| listing(&program, &target, &options, stage).unwrap();
        assert_eq!(last_box_row(&at(Stage::Schedule), 100), 36);
        crate::assert_agrees_with_evaluator(&program, &evaluated(&Program::parse("last", &at(Stage::Select)).unwrap()));
    }));
    trials.push(test("persistent::tiles_that_update_their_results_do_not_overlap", || {
        for (value, row) in [("cast<f16>(sum)", 8), ("cast<f16>(cast<f32>(y[at]) + sum)", 128)] {
            let (program, target) = (layer("f16", value), two_multiprocessors());
            let options = with_plan(&program, &target, "matrix 128 64 64 4 2 persistent");
            assert_eq!(last_box_row(&listing(&program, &target, &options, Stage::Schedule).unwrap(), 136), row);
        }
    }));
    trials.push(test("persistent::uneven_parts_of_a_depth_are_boxes", || {
        let (program, target) = (Program::parse("gradient", GRADIENT).unwrap(), two_multiprocessors());
        let steps = "split r2 128 mask; unmask r2; partial r2; hoist result r3 over r2 r0 r1; group p0 share 64 1 1; \
                     group p3 matrix 64 64 64 4 2 persistent";
        let options = Options::default().with_schedule(None, steps.parse().unwrap());
        let at = |stage| listing(&program, &target, &options, stage).unwrap();
        assert!(at(Stage::Schedule).contains("tile.box<sides 300 72 pitch 72>"), "{}", at(Stage::Schedule));
        crate::assert_agrees_with_evaluator(
            &program,
            &evaluated(&Program::parse("parts", &at(Stage::Select)).unwrap()),
        );
    }));
    trials.push(test("persistent::each_wait_is_needed", || {
        let program = product("f16", [264, 72, 200], false);
        each_is_needed(&program, &two_multiprocessors(), "matrix 128 64 64 4 2 persistent", [0, 4]);
    }));
    trials.push(test("persistent::the_columns_fill_the_last_wave", || {
        for (sizes, plan) in
            [([4096, 4096, 4096], "128 256"), ([512, 14336, 4096], "128 224"), ([8448, 640, 2048], "128 160")]
        {
            let program = product("f16", sizes, false);
            let scheduled = listing(&program, &target("cuda:sm_90a"), &Options::default(), Stage::Schedule).unwrap();
            assert!(scheduled.contains(&format!("matrix {plan} 64 4 2 persistent")), "{scheduled}");
        }
    }));
    trials.push(test("persistent::is_not_for_thin_products_or_odd_rows_of_results", || {
        for sizes in [[16, 14336, 4096], [4096, 4103, 4096]] {
            let program = product("f16", sizes, false);
            let scheduled = listing(&program, &target("cuda:sm_90a"), &Options::default(), Stage::Schedule).unwrap();
            assert!(scheduled.contains(" matrix ") && !scheduled.contains("persistent"), "{scheduled}");
        }
    }));
    trials.push(test("persistent::cut_tiles_run_by_warps_too", || {
        let (program, target) = (product("f16", [72, 168, 136], false), target("cuda:sm_80"));
        each_is_needed(&program, &target, "matrix 64 80 64 3 2", [3, 2]);
    }));
    trials.push(test("persistent::a_factor_is_stored_with_its_terms_together", || {
        let (program, target) = (Program::parse("heads", HEADS).unwrap(), target("cuda:sm_90a"));
        let fused = listing(&program, &target, &Options::default(), Stage::Fuse).unwrap();
        assert!(!fused.contains("// 64"), "{fused}");
        crate::assert_agrees_with_evaluator(&program, &evaluated(&Program::parse("fused", &fused).unwrap()));
    }));
    trials.push(on_card("persistent_tiles_take_unaligned_buffers".into(), "cuda", |device| {
        let (_, program) = crate::large_kernels().into_iter().find(|(name, _)| name == "fed_in_turns").unwrap();
        let mut instance = device.compile(&program).unwrap().instantiate().unwrap();
        Inputs::default().with_random(1).bind(&Interface::of(&program), &mut instance).unwrap();
        instance.run().unwrap();
        let (x, aligned) = (instance.buffer("x").unwrap(), instance.read_bytes("y").unwrap());
        let moved = device.allocate(x.dtype(), x.size() + 1).unwrap().view(1, x.size()).unwrap();
        moved.write_bytes(&x.read_bytes().unwrap()).unwrap();
        instance.bind("x", &moved).unwrap();
        instance.write_bytes("y", &vec![0; aligned.len()]).unwrap();
        instance.run().unwrap();
        assert!(instance.read_bytes("y").unwrap() == aligned);
    }));
    trials
}
