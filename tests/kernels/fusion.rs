//! What fusion merges, and what it must leave.

use uopc::backends::cpu;
use uopc::lower::{self, Options, Stage};
use uopc::uop::{Op, Program, Role};

use crate::harness::{Case, count, parse};

fn fused(text: &str) -> Program {
    let case = Case::new(text, 3);
    case.check(&cpu::target(), Stage::Guard);
    case.check(&cpu::target(), Stage::Fuse)
}

fn buffers(program: &Program, role: Role) -> usize {
    program.buffers().filter(|&id| program.graph().buffer_decl(id).unwrap().role == role).count()
}

const SCALE: &str = "kernel scale(to: f32[64], from: f32[64]) { for i in 64 { to[i] = from[63 - i] * 2.0 } }\n";

#[test]
fn a_chain_is_one_call_unless_fusion_is_off() {
    let text = format!(
        "input x: f32[64]\ntemp a: f32[64]\ntemp b: f32[64]\noutput y: f32[64]\n{SCALE}scale(a, x)\nscale(b, a)\nscale(y, b)"
    );
    assert_eq!(fused(&text).steps().len(), 1);
    assert_eq!(
        lower::lower(&parse(&text), &cpu::target(), &Options::default().with_fuse(false)).unwrap().steps().len(),
        3
    );
}

#[test]
fn a_producer_does_not_cross_a_write_to_what_it_reads() {
    let text = format!(
        "input x: f32[64]\nstate s: f32[64]\ntemp a: f32[64]\noutput y: f32[64]\n{SCALE}scale(a, s)\nscale(s, x)\nscale(y, a)"
    );
    assert_eq!(fused(&text).steps().len(), 3);
    assert_eq!(fused(&format!("state s: f32[64]\ntemp a: f32[64]\n{SCALE}scale(a, s)\nscale(s, a)")).steps().len(), 2);
}

#[test]
fn dead_and_repeated_calls_go() {
    let text = format!(
        "input x: f32[64]\ntemp a: f32[64]\ntemp b: f32[64]\ntemp unread: f32[64]\noutput y: f32[4096]\n{SCALE}\
         kernel outer(to: f32[4096], p: f32[64], q: f32[64]) {{ i = range(64); j = range(64); for i, j {{ to[i * 64 + j] = p[i] * q[j] }} }}\n\
         scale(a, x)\nscale(unread, x)\nscale(b, x)\nouter(y, a, b)"
    );
    assert_eq!(count(&fused(&text), Op::Store), 2);
}

#[test]
fn work_on_weights_alone_leaves_the_replay() {
    let text = format!(
        "weight w: f32[64]\ninput x: f32[64]\ntemp a: f32[64]\noutput y: f32[4096]\n{SCALE}\
         kernel outer(to: f32[4096], p: f32[64], q: f32[64]) {{ i = range(64); j = range(64); for i, j {{ to[i * 64 + j] = p[i] * q[j] }} }}\n\
         scale(a, w)\nouter(y, x, a)"
    );
    assert_eq!(buffers(&fused(&text), Role::Derived), 1);
}

#[test]
fn a_lookup_split_in_two_sums_is_one_load() {
    let lowered = fused(
        "input tokens: i32[4]\nweight table: f32[120]\ntemp parts: f32[96]\noutput y: f32[32]\n\
         kernel first(to: f32[96], t: i32[4], w: f32[120]) { i = range(4); j = range(8); p = range(3); k = range(5)\n\
           for i, j, p { to[i * 24 + j * 3 + p] = reduce<add>(where(t[i] != cast<i32>(p * 5 + k), 0.0, w[(p * 5 + k) * 8 + j]), k) } }\n\
         kernel second(to: f32[32], from: f32[96]) { p = range(3); i = range(4); j = range(8)\n\
           for i, j { to[i * 8 + j] = reduce<add>(from[i * 24 + j * 3 + p], p) } }\n\
         first(parts, tokens, table)\nsecond(y, parts)",
    );
    assert_eq!((lowered.steps().len(), count(&lowered, Op::Reduce), count(&lowered, Op::Load)), (1, 0, 2), "{lowered}");
}

#[test]
fn attention_keeps_no_score_matrix_and_takes_each_power_once() {
    let lowered = fused(
        "input q: f32[2, 40, 8]\ninput k: f32[2, 40, 8]\ninput v: f32[2, 40, 8]\noutput y: f32[2, 40, 8]\n\
         temp s: f32[3200]\ntemp m: f32[80]\ntemp z: f32[80]\n\
         kernel scores(to: f32[3200], a: f32[640], b: f32[640]) { h = range(2); i = range(40); j = range(40); d = range(8)\n\
           for h, i, j { to[h * 1600 + i * 40 + j] = reduce<add>(a[h * 320 + i * 8 + d] * b[h * 320 + j * 8 + d], d) } }\n\
         kernel most(to: f32[80], a: f32[3200]) { h = range(2); i = range(40); j = range(40)\n\
           for h, i { to[h * 40 + i] = reduce<max>(a[h * 1600 + i * 40 + j], j) } }\n\
         kernel total(to: f32[80], a: f32[3200], b: f32[80]) { h = range(2); i = range(40); j = range(40)\n\
           for h, i { to[h * 40 + i] = reduce<add>(exp2(a[h * 1600 + i * 40 + j] - b[h * 40 + i]), j) } }\n\
         kernel mix(to: f32[640], a: f32[3200], b: f32[80], c: f32[80], e: f32[640]) { h = range(2); i = range(40); j = range(40); d = range(8)\n\
           for h, i, d { to[h * 320 + i * 8 + d] = reduce<add>(exp2(a[h * 1600 + i * 40 + j] - b[h * 40 + i]) * recip(c[h * 40 + i]) * e[h * 320 + j * 8 + d], j) } }\n\
         scores(s, q, k)\nmost(m, s)\ntotal(z, s, m)\nmix(y, s, m, z, v)",
    );
    assert_eq!(
        (lowered.steps().len(), buffers(&lowered, Role::Temp), count(&lowered, Op::Exp2)),
        (1, 0, 1),
        "{lowered}"
    );
}

#[test]
fn a_norm_over_long_rows_is_one_kernel_that_asks_for_rows_ahead() {
    let text = "input x: f32[300, 500]\ntemp m: f32[300]\noutput y: f32[300, 500]\n\
        kernel total(to: f32[300], a: f32[150000]) { j = range(500); for i in 300 { to[i] = reduce<add>(a[i * 500 + j], j) } }\n\
        kernel centre(to: f32[150000], a: f32[150000], b: f32[300]) { i = range(300); j = range(500)\n\
          for i, j { to[i * 500 + j] = a[i * 500 + j] - b[i] * 0.002 } }\ntotal(m, x)\ncentre(y, x, m)";
    let lowered = Case::new(text, 0).check(&cpu::variant("avx2").unwrap(), Stage::Schedule);
    assert_eq!((lowered.steps().len(), count(&lowered, Op::Prefetch)), (1, 2), "{lowered}");
}

#[test]
fn products_share_a_staged_factor_until_its_source_changes() {
    let program = |between: &str| {
        format!(
            "state x: f32[2048]; weight a: f32[2048]; weight b: f32[2048]; output y: f32[1024]; output z: f32[1024]
            kernel product(y: f32[1024], x: f32[2048], w: f32[2048]) {{
              k = range(64)
              for i in 32, j in 32 {{ y[i * 32 + j] = reduce<add>(max(x[i * 64 + k], 0.0) * w[k * 32 + j], k) }}
            }}
            kernel negate(x: f32[2048]) {{ for i in 2048 {{ x[i] = -x[i] }} }}
            product(y, x, a); {between} product(z, x, b)"
        )
    };
    for (between, copies) in [("", 1), ("negate(x);", 2)] {
        let lowered = Case::new(&program(between), 1).check(&cpu::variant("avx2").unwrap(), Stage::Schedule);
        assert_eq!(lowered.to_string().matches("temp staged").count(), copies, "{lowered}");
    }
}

#[test]
fn a_softmax_is_divided_after_its_product() {
    let lowered = fused(
        "input s: f32[40, 50]; input v: f32[50, 16]; output y: f32[40, 16]; temp z: f32[40]; temp p: f32[2000]
        kernel total(to: f32[40], a: f32[2000]) { j = range(50); for i in 40 { to[i] = reduce<add>(exp2(a[i * 50 + j]), j) } }
        kernel shares(to: f32[2000], a: f32[2000], b: f32[40]) {
          for i in 40, j in 50 { to[i * 50 + j] = exp2(a[i * 50 + j]) * recip(b[i]) }
        }
        kernel mix(to: f32[640], a: f32[2000], b: f32[800]) {
          j = range(50); for i in 40, d in 16 { to[i * 16 + d] = reduce<add>(a[i * 50 + j] * b[j * 16 + d], j) }
        }
        total(z, s); shares(p, s, z); mix(y, p, v)",
    );
    // The powers, and their total.
    assert_eq!((lowered.steps().len(), count(&lowered, Op::Local)), (1, 2), "{lowered}");
}

#[test]
fn channels_stay_last_for_a_reader_that_flattens_the_pixels() {
    let lowered = fused(
        "input x: f32[8, 3, 5]; weight w: f32[16, 8]; temp t: f32[240]; output y: f32[16]
        kernel conv(to: f32[240], a: f32[120], b: f32[128]) {
          c = range(8); for o in 16, i in 3, j in 5 { to[o * 15 + i * 5 + j] = reduce<add>(a[c * 15 + i * 5 + j] * b[o * 8 + c], c) }
        }
        kernel pool(to: f32[16], a: f32[240]) { p = range(15); for o in 16 { to[o] = reduce<max>(a[o * 15 + p], p) } }
        conv(t, x, w); pool(y, t)",
    );
    assert!(lowered.to_string().contains("reduce<max>(p1[r1 * 16 + r0], r1)"), "{lowered}");
}
