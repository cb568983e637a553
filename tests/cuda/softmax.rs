//! The online softmax of flash attention, whose rows keep an old maximum as long as they can.

use uopc::CompileOptions;
use uopc::lower::{Options, Stage, listing};
use uopc::uop::Program;

use crate::card::on_card;
use crate::schedules::{evaluated, target};
use crate::support::{Trial, test};
use crate::waits::with_plan;

/// Attention of 20 queries `i` to 200 keys `j`, with something added to each score.
fn attention(size: u64, added: &str) -> Program {
    let [q, k, v, out] =
        [("q", 20), ("k", 200), ("v", 200), ("out", 20)].map(|(name, rows)| format!("{name}: f16[{}]", rows * size));
    let power = "exp2((s[i * 200 + j] - m[i]) * 1.442695)";
    let text = format!(
        "input {q}; input {k}; input {v}; temp s: f32[4000]; temp m: f32[20]; temp t: f32[20]; output {out}
         kernel score(s: f32[4000], {q}, {k}) {{
           d = range({size})
           for i in 20, j in 200 {{
             s[i * 200 + j] = reduce<add>(cast<f32>(q[i * {size} + d]) * cast<f32>(k[j * {size} + d]), d) * 0.125 + {added}
           }}
         }}
         kernel greatest(m: f32[20], s: f32[4000]) {{ j = range(200); for i in 20 {{ m[i] = reduce<max>(s[i * 200 + j], j) }} }}
         kernel total(t: f32[20], s: f32[4000], m: f32[20]) {{ j = range(200); for i in 20 {{ t[i] = reduce<add>({power}, j) }} }}
         kernel mix({out}, s: f32[4000], m: f32[20], t: f32[20], {v}) {{
           j = range(200)
           for i in 20, d in {size} {{
             weight = cast<f16>({power} * recip(t[i]))
             out[i * {size} + d] = cast<f16>(reduce<add>(cast<f32>(weight) * cast<f32>(v[j * {size} + d]), j))
           }}
         }}
         score(s, q, k); greatest(m, s); total(t, s, m); mix(out, s, m, t, v)"
    );
    Program::parse("attention", &text).unwrap()
}

/// Two heads of attention in `f32`, after the scores.
const SINGLES: &str = "input s: f32[2, 40, 72]; input v: f32[2, 72, 24]; temp m: f32[80]; temp t: f32[80]; output out: f32[80, 24]
    kernel greatest(m: f32[80], s: f32[5760]) { j = range(72); for h in 2, i in 40 { m[h * 40 + i] = reduce<max>(s[(h * 40 + i) * 72 + j], j) } }
    kernel total(t: f32[80], s: f32[5760], m: f32[80]) {
      j = range(72)
      for h in 2, i in 40 { t[h * 40 + i] = reduce<add>(exp2(s[(h * 40 + i) * 72 + j] - m[h * 40 + i]), j) }
    }
    kernel mix(out: f32[1920], s: f32[5760], m: f32[80], t: f32[80], v: f32[3456]) {
      j = range(72)
      for h in 2, i in 40, d in 24 {
        row = h * 40 + i
        out[row * 24 + d] = reduce<add>(exp2(s[row * 72 + j] - m[row]) * v[(h * 72 + j) * 24 + d], j) * recip(t[row])
      }
    }
    greatest(m, s); total(t, s, m); mix(out, s, m, t, v)";

/// A name, the size of a head, and what is added.
const CASES: [(&str, u64, &str); 8] = [
    ("three_lines", 160, "cast<f32>(j) * 0.04"),
    ("rising_slowly", 64, "cast<f32>(j) * 0.04"),
    ("rising_fast", 80, "cast<f32>(j * (i % 3)) * 0.5"),
    ("falling", 40, "cast<f32>(j) * -0.5"),
    ("across_the_largest_offset", 96, "cast<f32>(j) * 0.1 + cast<f32>(i + 155)"),
    ("masked_by_a_large_number", 64, "where(j < i * 11, -1e9, f32(0.0))"),
    ("masked_by_the_least_number", 64, "where(j < i * 11, -3.4028235e38, f32(0.0))"),
    ("huge", 64, "where(j % 70 == i, 1e30, f32(0.0))"),
];

pub fn trials() -> Vec<Trial> {
    let mut trials = vec![test("softmax::of_singles_is_one_kernel_before_its_product", || {
        let (program, target) = (Program::parse("singles", SINGLES).unwrap(), target("cuda:sm_90a"));
        let at = |stage| listing(&program, &target, &Options::default(), stage).unwrap();
        let fused = at(Stage::Fuse);
        let kernels: Vec<bool> = fused.split("\nkernel ").skip(1).map(|kernel| kernel.contains("exp2")).collect();
        assert_eq!(kernels, [true, false], "{fused}");
        crate::assert_agrees_with_evaluator(
            &program,
            &evaluated(&Program::parse("selected", &at(Stage::Select)).unwrap()),
        );
    })];
    trials.push(test("softmax::results_leave_in_runs_of_16_bytes", || {
        for (size, stores) in [(40, 4), (64, 4), (80, 6), (160, 10)] {
            let (program, target) = (attention(size, "0.0"), target("cuda:sm_90a"));
            let options = with_plan(&program, &target, &format!("attend 64 32 {} 2 1", size.next_power_of_two()));
            let source = listing(&program, &target, &options, Stage::Source).unwrap();
            assert_eq!(["st.global", "st.global.v4"].map(|store| source.matches(store).count()), [stores; 2], "{size}");
        }
    }));
    trials.push(test("softmax::the_assembler_is_told_how_many_groups_fit", || {
        for (size, plan, groups) in [(64, "64 64 64 2 1", 5), (64, "128 64 64 3 2 boxes", 2), (80, "128 64 128 2 1", 2)]
        {
            let (program, target) = (attention(size, "0.0"), target("cuda:sm_90a"));
            let options = with_plan(&program, &target, &format!("attend {plan}"));
            let source = listing(&program, &target, &options, Stage::Source).unwrap();
            assert!(source.contains(&format!(".minnctapersm {groups}\n")), "{plan}");
        }
    }));
    for (name, size, added) in CASES {
        for (device, flags) in [("cuda:sm_80", ""), ("cuda:sm_90a", " boxes"), ("cuda:sm_90a", " boxes lagging")] {
            let keys = if size > 128 { 32 } else { 64 };
            let plan = format!("attend 64 {keys} {} 2 1{flags}", size.next_power_of_two());
            let own = plan.clone();
            trials.push(test(format!("softmax::{name}{flags}"), move || {
                let (program, target) = (attention(size, added), target(device));
                let at = |stage| listing(&program, &target, &with_plan(&program, &target, &own), stage).unwrap();
                let selected = at(Stage::Select);
                assert!(at(Stage::Schedule).contains(&own));
                assert!(selected.contains(if flags.is_empty() { "= mma.sync(" } else { "= wgmma(" }), "{selected}");
                crate::assert_agrees_with_evaluator(&program, &evaluated(&Program::parse(name, &selected).unwrap()));
            }));
            trials.push(on_card(format!("softmax_{name}{flags}"), device, move |card| {
                let (program, mut options) = (attention(size, added), CompileOptions::default());
                options.lower = with_plan(&program, card.target().unwrap(), &plan);
                crate::assert_agrees_with_evaluator(&program, &card.compile_with(&program, &options).unwrap());
            }));
        }
    }
    trials
}
