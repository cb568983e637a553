//! Schedules written by hand, steps that do not fit, and what the heuristic promises.

use uopc::backends::cpu;
use uopc::lower::{self, Options, Schedule, Stage, Target};
use uopc::uop::{Graph, Id, Op};

use crate::harness::{Case, parse, targets};
use crate::networks;

pub const PRODUCT: &str = "input a: f32[30, 20]\nweight b: f32[20, 21]\noutput c: f32[30, 21]\n\
    kernel product(to: f32[630], p: f32[600], q: f32[420]) { i = range(30); j = range(21); k = range(20)\n\
      for i, j { to[i * 21 + j] = reduce<add>(p[i * 20 + k] * q[k * 21 + j], k) } }\nproduct(c, a, b)";

fn scheduled(text: &str) -> Target {
    let schedule: Schedule = text.parse().unwrap();
    cpu::target()
        .with_heuristic(move |scheduler| schedule.steps().iter().try_for_each(|step| scheduler.apply(step.clone())))
}

#[test]
fn a_schedule_by_hand_runs() {
    let steps = "split r1 8 mask; vector r3; split r0 4 clamp; unroll r4; hoist right r2 over r1 r2 r3; thread r0";
    assert_eq!(Case::new(PRODUCT, 0).check(&scheduled(steps), Stage::Source).steps().len(), 2);
}

#[test]
fn a_step_that_does_not_fit_says_why() {
    for (steps, cause) in [
        ("vector r9", "no axis r9"),
        ("split r0 0 mask", "must be positive"),
        ("thread r2", "belongs to a reduction"),
        ("merge r0 r2", "not two axes of one loop nest"),
        ("reorder r0 r0", "not different axes"),
        ("vector r0; vector r1", "another axis of the same values is a vector"),
        ("split r0 7 shrink; unroll r3", "not constant"),
        ("unroll r0; unroll r1", "more than the limit"),
        ("item r0", "no work groups"),
        ("hoist left r2 over r2", "r0 must be among the dimensions"),
        ("stage left r2 over r0*2+r2", "does not slide"),
        ("stage left r0 over r2", "does not belong to a reduction"),
        ("partial r2", "no axis that can stay inside"),
    ] {
        let error = lower::lower(&parse(PRODUCT), &scheduled(steps), &Options::default()).unwrap_err().to_string();
        assert!(error.contains(cause) && error.contains("product"), "{steps}: {error}");
    }
    assert!("split r0 mask".parse::<Schedule>().unwrap_err().to_string().contains("not a schedule step"));
}

#[test]
fn the_heuristic_finishes_every_schedule_that_it_starts() {
    for (seed, target) in crate::harness::seeds(0..300).zip(targets().into_iter().cycle()) {
        let (strict, program) =
            (target.with_heuristic(|scheduler| scheduler.by_default()), parse(&networks::program(seed)));
        let lowered = lower::lower_to(&program, &strict, &Options::default(), Stage::Schedule);
        assert!(lowered.is_ok(), "seed {seed}: {}\n{program}", lowered.unwrap_err());
    }
}

#[test]
fn threads_do_not_change_the_source() {
    for seed in 0..20 {
        let source = |parallel| {
            lower::listing(
                &parse(&networks::program(seed)),
                &targets()[0],
                &Options::default().with_parallel(parallel),
                Stage::Source,
            )
        };
        assert_eq!(source(true).unwrap(), source(false).unwrap());
    }
}

/// A 3 by 3 convolution with padding and a stride of 2, indexed as a framework would: with remainders.
fn convolution(side: u64, outputs: u64) -> String {
    let (wide, pixels) = (2 * side, side * side);
    let (image, filters, result) = (16 * wide * wide, outputs * 144, outputs * pixels);
    format!(
        "input x: f32[{image}]\nweight w: f32[{filters}]\noutput y: f32[{result}]\n\
         kernel conv(to: f32[{result}], p: f32[{image}], q: f32[{filters}]) {{\n\
           o = range({outputs}); i = range({side}); j = range({side}); c = range(16); u = range(3); v = range(3)\n\
           at = c * {wide} * {wide} + (i * 2 + u + {wide} - 1) % {wide} * {wide} + (j * 2 + v + {wide} - 1) % {wide}\n\
           pixel = p[at if !(i + u < 1) & !(j + v < 1)]\n\
           for o, i, j {{ to[o * {pixels} + i * {side} + j] = reduce<add>(pixel * q[o * 144 + c * 9 + u * 3 + v], c, u, v) }} }}\n\
         conv(y, x, w)"
    )
}

#[test]
fn the_inner_loops_of_a_padded_convolution_have_no_gate_and_no_division() {
    for (side, outputs) in
        [7, 13, 14, 19, 28, 37, 56].into_iter().flat_map(|side| [(side, 32), (side, 128), (side, 75)])
    {
        targets()[..3].iter().for_each(|target| assert_plain_inner_loops(&convolution(side, outputs), target));
    }
}

fn assert_plain_inner_loops(text: &str, target: &Target) {
    let lowered = lower::lower_to(&parse(text), target, &Options::default(), Stage::Guard).unwrap();
    let graph: &Graph = lowered.graph();
    let all = graph.postorder(lowered.root());
    let summed: Vec<Id> =
        all.iter().filter(|&&id| graph.op(id) == Op::Reduce).flat_map(|&id| graph.sources(id)[1..].to_vec()).collect();
    let inside: Vec<Id> =
        all.into_iter().filter(|&id| summed.iter().any(|&range| graph.depends_on(id, range))).collect();
    assert!(inside.iter().any(|&id| graph.dtype(id).is_vector()));
    for id in inside {
        let divides = matches!(graph.op(id), Op::CDiv | Op::CMod | Op::FloorDiv | Op::FloorMod);
        assert!(
            !divides && (graph.op(id) != Op::Load || graph.gate(id).is_none()),
            "{}, {}:\n{text}",
            target.name(),
            graph.brief(id)
        );
    }
}

#[test]
fn weights_in_place_get_no_copy() {
    let half = "cast<f32>(bitcast<f16>(cast<u16>(w[j * 98]) | cast<u16>(w[j * 98 + 1] & 63) << 8))";
    let word =
        "cast<f32>(cast<u32>(w[j]) | cast<u32>(w[j + 1]) << 8 | cast<u32>(w[j + 2]) << 16 | cast<u32>(w[j + 3]) << 24)";
    let nibble = "cast<f32>(where(k < 48, w[j * 98 + 2 + k % 48] & 15, w[j * 98 + 2 + k % 48] >> 4))";
    for (dtype, weight) in [
        ("f32", "w[j * 98 + k]".to_owned()),
        ("bf16", "cast<f32>(w[j * 98 + k])".into()),
        ("u8", format!("({nibble} * {half} + {half} * -8.0)")),
        ("u8", format!("({nibble} * {word})")),
    ] {
        for rows in [1, 3, 37] {
            let (inputs, outputs) = (rows * 96, rows * 340);
            let text = format!(
                "var n in 1..={rows}; input x: f32[{inputs}]; weight w: {dtype}[33320]; state y: f32[{outputs}]
                kernel product(y: f32[{outputs}], x: f32[{inputs}], w: {dtype}[33320]) {{
                  k = range(96); for i in n, j in 340 {{ y[i * 340 + j] = reduce<add>(x[i * 96 + k] * {weight}, k) }}
                }}
                product(y, x, w)"
            );
            let (case, options) = (Case::new(&text, rows), uopc::lower::Options::default().with_weights_in_place(true));
            let (device, target, _) = crate::harness::routes().pop().unwrap();
            case.check_by(&target, Stage::Source, |_| {
                let lowered = uopc::lower::lower(&case.program, &target, &options).unwrap();
                assert!(!lowered.to_string().contains("derived "), "{rows} rows of {weight}");
                crate::harness::replay(&lowered, device, rows)
            });
            case.check_on(device, &target, Stage::Source);
        }
    }
}

/// The steps for the only kernel of a program, whose results are checked on each route.
fn checked_steps(text: &str) -> String {
    for (device, target, _) in crate::harness::routes() {
        Case::new(text, 1).check_on(device, &target, Stage::Source);
    }
    lower::schedules(&parse(text), &cpu::variant("avx2").unwrap(), &Options::default()).unwrap()[0].schedule.to_string()
}

#[test]
fn a_dilated_window_holds_each_input_once() {
    // The second divides its places, as one that follows a transposed convolution does.
    for place in ["i", "i % 4 * 55 + i // 4"] {
        let steps = checked_steps(&format!(
            "input x: f32[4, 220]; weight w: f32[16, 4, 3]; output y: f32[220, 16]
            kernel conv(to: f32[3520], a: f32[880], b: f32[192]) {{
              o = range(16); i = range(220); c = range(4); k = range(3); at = i + k * 5 - 5
              sum = reduce<add>(a[c * 220 + at if (-1 < at) & (at < 220)] * b[o * 12 + c * 3 + k], c, k)
              for o, i {{ to[i * 16 + o] = sum + a[{place}] }}
            }}
            conv(y, x, w)"
        ));
        assert!(steps.contains(" r3*5+r"), "{steps}");
    }
}

#[test]
fn the_halves_of_a_byte_are_unrolled_along_either_axis() {
    for (byte, is_low) in [("w[j * 32 + k // 32 * 16 + k % 16]", "k % 32 < 16"), ("w[k * 32 + j // 2]", "j % 2 < 1")] {
        let steps = checked_steps(&format!(
            "input x: f32[64]; input w: i8[2048]; output y: f32[64]
            kernel product(y: f32[64], x: f32[64], w: i8[2048]) {{
              j = range(64); k = range(64); byte = {byte}
              for j {{ y[j] = reduce<add>(x[k] * cast<f32>(where({is_low}, byte << 4 >> 4, byte >> 4)), k) }}
            }}
            product(y, x, w)"
        ));
        assert!(steps.contains("unroll r2"), "{steps}");
    }
}
