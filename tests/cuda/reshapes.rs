//! Layers as frameworks spell them, with reshapes and other layouts between their kernels, keep their plans and their meaning.

use uopc::Device;
use uopc::frontend::{Builder, Inputs, Tensor, compare};
use uopc::lower::{Options, Stage, listing};
use uopc::uop::{DType, Program};

use crate::schedules::evaluated;
use crate::support::{Trial, tests};
use crate::training::few;

/// A program that gives one tensor of its inputs, which are `f16`.
pub fn program<const N: usize>(shapes: [&[u64]; N], make: impl for<'b> Fn([Tensor<'b>; N]) -> Tensor<'b>) -> Program {
    let builder = Builder::new("layer");
    let inputs = std::array::from_fn(|at| builder.input(&format!("x{at}"), DType::F16, shapes[at]).tensor());
    make(inputs).output("y");
    builder.finish().unwrap()
}

fn listed(program: &Program, multiprocessors: u64, stage: Stage) -> String {
    listing(program, &few(multiprocessors), &Options::default(), stage).unwrap()
}

/// Runs what is selected for a device with one multiprocessor, and returns the scheduled program.
fn checked(program: &Program) -> String {
    let selected = Program::parse("selected", &listed(program, 1, Stage::Select)).unwrap();
    crate::assert_agrees_with_evaluator(program, &evaluated(&selected));
    listed(program, 1, Stage::Schedule)
}

fn assert_is_one_kernel(scheduled: &str, plan: &str) {
    assert!(scheduled.contains(plan) && !scheduled.contains("\ntemp "), "{scheduled}");
}

fn grouped(heads: u64, groups: u64, length: u64, size: u64) -> Program {
    program([&[heads, length, size], &[groups, length, size], &[groups, length, size]], |[q, k, v]| {
        q.attention(k, v, 0.125, Some(q.positions(1).squeeze(1).le(q.positions(1))))
    })
}

fn grouped_queries_store_no_scores_and_skip_hidden_keys() {
    assert_is_one_kernel(&checked(&grouped(4, 2, 130, 16)), " attend ");
    // Heads start their longest blocks together, as far as their keys fit the cache.
    for (groups, together) in [(4, 28), (28, 7)] {
        let scheduled = listed(&grouped(28, groups, 5001, 128), 132, Stage::Schedule);
        assert!(scheduled.contains(&format!("range<thread>({})", 40 * together)), "{scheduled}");
    }
    for size in [72, 128, 256] {
        let scheduled = listed(&grouped(28, 4, 20001, size), 132, Stage::Schedule);
        assert_is_one_kernel(&scheduled, " attend ");
        // The steps along the keys depend on the block of queries.
        let steps = scheduled.lines().find_map(|line| line.split_once("range<")?.1.split_once("serial>(")).unwrap().1;
        assert!(steps.trim_end_matches(')').parse::<u64>().is_err(), "{scheduled}");
    }
}

fn a_batched_product_shares_its_rows_with_a_softmax_over_heads() {
    let attention = program([&[6, 70, 16]; 3], |[q, k, v]| {
        let scores = q.matmul(k.transpose(1, 2)).reshape([2, 3, 70, 70]) * 0.125;
        scores.softmax(-1).reshape([6, 70, 70]).matmul(v)
    });
    assert_is_one_kernel(&checked(&attention), " attend ");
}

fn gated(rows: u64, width: u64, hidden: u64) -> Program {
    program([&[2, rows, width], &[hidden, width], &[hidden, width], &[width, hidden]], |[x, gate, up, down]| {
        let [gate, up] =
            [gate, up].map(|weights| x.flatten(0, 1).matmul(weights.transpose(0, 1)).unflatten(0, [2, rows]));
        (gate.silu() * up).flatten(0, 1).matmul(down.transpose(0, 1))
    })
}

fn the_products_of_a_gated_layer_are_twins() {
    for scheduled in [checked(&gated(32, 64, 64)), listed(&gated(389, 3584, 18944), 132, Stage::Schedule)] {
        assert!(scheduled.contains(" twin") && !scheduled.contains(" apart"), "{scheduled}");
    }
}

fn many_short_rows_are_taken_in_blocks() {
    for length in [96, 197] {
        let scheduled = checked(&program([&[2101 * 96 / length + 400, length]], |[x]| x.softmax(-1)));
        assert_is_one_kernel(&scheduled, "; spread ");
    }
}

fn a_window_over_channels_that_come_last_reads_planes() {
    let text = "input x: f32[4, 56, 56, 24]; input w: f32[24, 3, 3]; output y: f32[4, 24, 56, 56]
        kernel depthwise(y: f32[301056], x: f32[301056], w: f32[216]) {
          s = range(3); t = range(3)
          for n in 4, c in 24, i in 56, j in 56 {
            inside = (0 < i + s) & (i + s < 57) & (0 < j + t) & (j + t < 57)
            term = x[((n * 56 + i + s - 1) * 56 + j + t - 1) * 24 + c if inside] * w[c * 9 + s * 3 + t]
            y[((n * 24 + c) * 56 + i) * 56 + j] = reduce<add>(term, s, t)
          }
        }
        depthwise(y, x, w)";
    let (program, device) = (Program::parse("depthwise", text).unwrap(), Device::open("cpu").unwrap());
    let fused = listed(&program, 132, Stage::Fuse);
    assert!(fused.contains("planes"), "{fused}");
    let [tested, reference] =
        [&Program::parse("fused", &fused).unwrap(), &program].map(|own| device.compile(own).unwrap());
    let verdicts = compare(&program, &tested, &reference, &Inputs::default().with_random(1)).unwrap();
    assert!(verdicts.len() == 1 && verdicts[0].passed(), "{:?}", verdicts[0].differences);
}

pub fn trials() -> Vec<Trial> {
    tests![
        grouped_queries_store_no_scores_and_skip_hidden_keys,
        a_batched_product_shares_its_rows_with_a_softmax_over_heads,
        the_products_of_a_gated_layer_are_twins,
        many_short_rows_are_taken_in_blocks,
        a_window_over_channels_that_come_last_reads_planes,
    ]
}
