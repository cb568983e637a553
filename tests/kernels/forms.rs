//! Kernels that take a normal form, or that are no plain nests: their results, and the work and threads that they get.

use uopc::backends::cpu;
use uopc::lower::{self, Options, Stage, Target};
use uopc::uop::{Op, Program, Role};
use uopc::{Device, Explanation};

use crate::harness::{Case, count, parse, routes, targets};

fn avx512() -> Target {
    cpu::variant("avx512").unwrap()
}

/// Checks a program on every route and on work groups, and returns it as fused for a CPU.
fn checked(text: &str) -> Program {
    let case = Case::new(text, 5);
    for (device, target, _) in routes() {
        case.check_on(device, &target, Stage::Source);
    }
    case.check_with_text(&targets()[4], Stage::Guard);
    case.check(&avx512(), Stage::Fuse)
}

fn kernels(text: &str, target: &Target) -> Vec<lower::Scheduled> {
    lower::schedules(&parse(text), target, &Options::default()).unwrap()
}

fn operations(text: &str) -> u64 {
    kernels(text, &avx512()).iter().map(|kernel| kernel.estimate.operations * kernel.calls as u64).sum()
}

fn has_steps(text: &str, target: &Target, steps: &[&str]) -> bool {
    let schedules: Vec<String> = kernels(text, target).iter().map(|kernel| kernel.schedule.to_string()).collect();
    schedules.iter().any(|schedule| steps.iter().all(|step| schedule.contains(step)))
}

/// A program of one kernel, whose params are its buffers. Each is `ROLE NAME: DTYPE[SIZE]`.
fn program(buffers: &[&str], body: &str) -> String {
    let params: Vec<&str> = buffers.iter().map(|buffer| buffer.split_once(' ').unwrap().1).collect();
    let names: Vec<&str> = params.iter().map(|param| param.split_once(':').unwrap().0).collect();
    format!("{}\nkernel whole({}) {{\n{body}\n}}\nwhole({})", buffers.join("\n"), params.join(", "), names.join(", "))
}

#[test]
fn a_growing_window_is_a_scan_however_it_is_spelt() {
    for (fold, window) in [
        ("add", "j = range(i + 1); v = x[r * 333 + j]"),
        ("add", "j = range(333); v = x[r * 333 + j if j < i]"),
        ("add", "j = range(333); v = where(i + j < 332, 0.0, x[r * 333 + i + j - 332])"),
        ("add", "j = range(333); v = x[r * 333 + i + j if i + j < 333]"),
        ("add", "j = range(333); v = where((i < j) | (j < 9), 0.0, x[r * 333 + j] * 2.0)"),
        ("max", "j = range(333); v = where(j < i, -inf, x[j * 3 + r])"),
        ("max", "j = range(333); v = where(j < i - 7, x[r * 333 + j], -inf)"),
    ] {
        let body =
            format!("r = range(3); i = range(333); {window}; for r, i {{ y[r * 333 + i] = reduce<{fold}>(v, j) }}");
        let text = program(&["output y: f32[999]", "input x: f32[999]"], &body);
        checked(&text);
        assert!(operations(&text) < 25 * 999, "{window}");
    }
    // This window slides.
    let body = "j = range(100); for i in 999 { y[i] = reduce<add>(x[i + j - 99 if i + j > 98], j) }";
    checked(&program(&["output y: f32[999]", "input x: f32[999]"], body));
}

#[test]
fn a_running_count_of_flags_is_a_scan() {
    let body = "j = range(999); for i in 999 { y[i] = reduce<add>(cast<i32>(x[j if j < i + 1]), j) }";
    let text = program(&["output y: i32[999]", "input x: bool[999]"], body);
    checked(&text);
    assert!(operations(&text) < 25 * 999);
}

#[test]
fn scans_that_lie_side_by_side_take_one_pass() {
    for (term, place) in [
        ("x[j * 20 + c if j < i + 1]", "i * 20 + c"),
        ("x[j * 20 + c if i < j + 1]", "i * 20 + c"),
        ("x[j * 20 + c if j < i - 2]", "c * 301 + i"),
    ] {
        let body = format!("j = range(301); for i in 301, c in 20 {{ y[{place}] = reduce<add>({term}, j) }}");
        let text = program(&["output y: f32[6020]", "input x: f32[6020]"], &body);
        checked(&text);
        assert!(has_steps(&text, &avx512(), &["sink", "vector"]), "{term}");
    }
}

#[test]
fn attention_on_cores_leaves_out_the_keys_that_a_mask_hides() {
    let attention = |queries: u32, keys: u32, is_seen: &str| {
        let (scores, rows, columns) = (queries * keys, queries * 8, keys * 8);
        format!(
            "input q: f32[{rows}]; input k: f32[{columns}]; input v: f32[{columns}]; output y: f32[{rows}]
             temp s: f32[{scores}]; temp m: f32[{queries}]; temp t: f32[{queries}]
             kernel score(s: f32[{scores}], q: f32[{rows}], k: f32[{columns}]) {{
               d = range(8)
               for i in {queries}, j in {keys} {{
                 s[i * {keys} + j] = where({is_seen}, reduce<add>(q[i * 8 + d] * k[j * 8 + d], d), -inf)
               }}
             }}
             kernel greatest(m: f32[{queries}], s: f32[{scores}]) {{
               j = range({keys}); for i in {queries} {{ m[i] = reduce<max>(s[i * {keys} + j], j) }}
             }}
             kernel total(t: f32[{queries}], s: f32[{scores}], m: f32[{queries}]) {{
               j = range({keys}); for i in {queries} {{ t[i] = reduce<add>(exp2(s[i * {keys} + j] - m[i]), j) }}
             }}
             kernel mix(y: f32[{rows}], s: f32[{scores}], m: f32[{queries}], t: f32[{queries}], v: f32[{columns}]) {{
               j = range({keys})
               for i in {queries}, d in 8 {{
                 y[i * 8 + d] = reduce<add>(exp2(s[i * {keys} + j] - m[i]) * v[j * 8 + d], j) * recip(t[i])
               }}
             }}
             score(s, q, k); greatest(m, s); total(t, s, m); mix(y, s, m, t, v)"
        )
    };
    // In the last, the first queries see no key.
    for (queries, keys, is_seen) in
        [(290, 290, "j < i + 1"), (200, 301, "(j < i + 102) & (i + 40 < j)"), (250, 70, "j < i - 150")]
    {
        let (text, whole) = (attention(queries, keys, is_seen), attention(queries, keys, "(i + j) % 5 < 3"));
        checked(&text);
        assert!(operations(&text) < operations(&whole) * 4 / 5, "{is_seen}");
    }
}

#[test]
fn a_scan_gathers_nothing_on_any_width() {
    for term in ["x[j if j < i + 1]", "x[j if i < j + 1]"] {
        let body = format!("j = range(4001); for i in 4001 {{ y[i] = reduce<add>({term}, j) }}");
        let text = program(&["output y: f32[4001]", "input x: f32[4001]"], &body);
        for target in ["avx2", "avx512"].map(|name| cpu::variant(name).unwrap()) {
            let lowered = lower::lower_to(&parse(&text), &target, &Options::default(), Stage::Guard).unwrap();
            let graph = lowered.graph();
            let mut nodes = lowered.steps().iter().flat_map(|&step| graph.postorder(step));
            let is_access = |&id: &_| matches!(graph.op(id), Op::Load | Op::Store);
            assert!(!nodes.any(|id| is_access(&id) && graph.dtype(graph.sources(id)[1]).is_vector()), "{term}");
        }
    }
}

#[test]
fn lanes_are_contiguous_wherever_a_small_change_allows_it() {
    let buffers = ["state y: f32[9000]", "input a: f32[9000]", "input b: f32[9000]"];
    for body in [
        "k = range(40); for i in 90, j in 100 { d = a[i * 40 + k] - b[j * 40 + k]; y[i * 100 + j] = reduce<max>(d, k) }",
        "for i in 9000 { y[i] = a[i] + b[(i + 60) // 37 - 2 if i > 20] }",
        "for i in 150, j in 58 { y[i * 58 + j] = a[i * 56 + j - 1 if (0 < j) & (j < 57)] }",
        "for i in 8995 { y[8999 - i] = a[i] }",
        "for i in 2999, j in 3 { y[i * 3 + j] = a[i] }",
        "for i in 30 { for t in range<serial>(9) { y[t * 30 + i + 30] = y[t * 30 + i] + a[t * 30 + i] } }",
    ] {
        let text = program(&buffers, body);
        checked(&text);
        let lowered = lower::lower_to(&parse(&text), &avx512(), &Options::default(), Stage::Vectorise).unwrap();
        let graph = lowered.graph();
        let mut nodes = lowered.steps().iter().flat_map(|&step| graph.postorder(step));
        let is_gather = |id| graph.op(id) == Op::Load && graph.dtype(graph.sources(id)[1]).is_vector();
        assert!(!nodes.any(is_gather) && has_steps(&text, &avx512(), &["vector"]), "{body}");
    }
}

#[test]
fn a_softmax_across_memory_is_one_kernel() {
    let text = "input x: f32[70000]; temp top: f32[10000]; output y: f32[70000]
        kernel tops(top: f32[10000], x: f32[70000]) { k = range(7); for i in 10000 { top[i] = reduce<max>(x[k * 10000 + i], k) } }
        kernel less(y: f32[70000], x: f32[70000], top: f32[10000]) {
          for k in 7, i in 10000 { y[k * 10000 + i] = exp2(x[k * 10000 + i] - top[i]) }
        }
        tops(top, x); less(y, x, top)";
    checked(text);
    assert!(kernels(text, &avx512()).len() == 1 && has_steps(text, &avx512(), &["spread", "vector"]));
}

#[test]
fn a_row_at_any_index_is_guarded() {
    for (size, width) in [(3200, 32), (3210, 33)] {
        let index = format!("cast<index>((at[t] - 3) * where(at[t] < 90, 1, 40000000)) * {width} + c");
        let body = format!("for t in 300, c in {width} {{ y[t * 33 + c] = x[{index}] }}");
        checked(&program(&["state y: f32[9900]", SCATTER[1], &format!("input x: f32[{size}]")], &body));
    }
}

const SCATTER: [&str; 3] = ["output y: f32[1000]", "input at: i32[300]", "input x: f32[3000]"];

#[test]
fn a_sum_over_matching_indices_is_a_scatter() {
    for value in [
        "reduce<add>(where(at[t] != cast<i32>(r), 0.0, x[t * 10 + c]), t)",
        "1.0 + reduce<add>(x[t * 10 + c if cast<index>(at[t]) + 1 == r], t)",
        "reduce<max>(where((cast<i32>(r) == at[t]) & (t < 200), x[t * 10 + c], -inf), t)",
    ] {
        let text = program(&SCATTER, &format!("t = range(300); for r in 100, c in 10 {{ y[r * 10 + c] = {value} }}"));
        assert_eq!(count(&checked(&text), Op::Reduce), 0, "{value}");
    }
}

#[test]
fn rows_scatter_as_vectors_whatever_the_dtype_of_their_index() {
    for dtype in ["i32", "i64"] {
        let buffers = ["output y: f32[6400]", &format!("input at: {dtype}[300]"), "input x: f32[19200]"];
        let sum = "reduce<add>(where(cast<index>(at[t]) == r, x[t * 64 + c], 0.0), t)";
        let text = program(&buffers, &format!("t = range(300); for r in 100, c in 64 {{ y[r * 64 + c] = {sum} }}"));
        assert_eq!(count(&checked(&text), Op::Reduce), 0);
        let listing = lower::listing(&parse(&text), &avx512(), &Options::default(), Stage::Schedule).unwrap();
        assert_eq!(listing.matches("range<serial>").count(), 1, "{listing}");
    }
}

#[test]
fn an_index_that_names_several_axes_is_a_scatter_too() {
    let sum = "reduce<add>(where(at[t] == cast<i32>(p * 200 + r * 10 + c), x[t], 0.0), t)";
    let body = format!("t = range(300); for p in 5, r in 20, c in 10 {{ y[c * 100 + r * 5 + p] = x[r] + {sum} }}");
    assert_eq!(count(&checked(&program(&SCATTER, &body)), Op::Reduce), 0);
}

/// The first output for inputs of ones, but for an infinity at the start of one.
fn with_an_infinity(text: &str, name: &str, device: &str) -> Vec<u32> {
    let program = parse(text);
    let mut instance = Device::open(device).unwrap().compile(&program).unwrap().instantiate().unwrap();
    let graph = program.graph();
    for buffer in program.buffers().filter(|&id| graph.buffer_decl(id).unwrap().role == Role::Input) {
        let (own, size) = (graph.name(buffer).unwrap(), graph.size(buffer) as usize);
        let mut values = vec![if graph.dtype(buffer).is_float() { 1.0 } else { 0.0 }; size];
        values[size - 1] = if own == name { f32::INFINITY } else { values[0] };
        instance.write_bytes(own, &values.iter().flat_map(|value| value.to_le_bytes()).collect::<Vec<u8>>()).unwrap();
    }
    instance.run().unwrap();
    instance.read::<f32>("y").unwrap().iter().map(|value| if value.is_nan() { 1 } else { value.to_bits() }).collect()
}

#[test]
fn a_masked_product_has_tiles_and_keeps_what_its_mask_hides_out() {
    for sum in [
        "k = range(64); v = where(k < i, a[i * 64 + k] * b[j * 64 + k], 0.0)",
        "k = range(i); v = a[i * 64 + k] * b[j * 64 + k]",
    ] {
        let body = format!("i = range(64); j = range(64); {sum}; for i, j {{ y[i * 64 + j] = reduce<add>(v, k) }}");
        let text = program(&["output y: f32[4096]", "input a: f32[4096]", "input b: f32[4096]"], &body);
        checked(&text);
        assert!(has_steps(&text, &avx512(), &["vector", "clamp"]));
        assert_eq!(with_an_infinity(&text, "b", "cpu"), with_an_infinity(&text, "b", "interp"));
    }
}

#[test]
fn a_one_hot_product_is_a_gather_or_a_scatter_and_still_spreads_nan() {
    let hot = "cast<f32>(at[t] == cast<i32>(r))";
    let gather =
        format!("r = range(300); for t in 100, c in 10 {{ y[t * 10 + c] = reduce<add>({hot} * x[r * 10 + c], r) }}");
    let scatter =
        format!("t = range(300); for r in 100, c in 10 {{ y[r * 10 + c] = reduce<add>({hot} * x[t * 10 + c], t) }}");
    for text in [gather, scatter].map(|body| program(&SCATTER, &body)) {
        assert!(checked(&text).steps().len() > 2);
        assert_eq!(with_an_infinity(&text, "x", "cpu"), with_an_infinity(&text, "x", "interp"));
    }
}

#[test]
fn a_window_with_holes_splits_into_dense_phases() {
    for (stride, taps, dilation) in [(2u64, 4u64, 1), (2, 3, 1), (3, 2, 1), (3, 4, 2), (4, 8, 1)] {
        let side = |at: &str, tap: &str| {
            let place = format!("({at} + {tap} * {dilation} - 1)");
            (
                format!("{place} // {stride}"),
                format!("({place} % {stride} == 0) & (-1 < {place}) & ({place} < 6 * {stride})"),
            )
        };
        let ((row, has_row), (column, has_column)) = (side("i", "a"), side("j", "b"));
        let body = format!(
            "a = range({taps}); b = range({taps}); c = range(3)
             for o in 2, i in 19, j in 19 {{
               v = x[c * 36 + {row} * 6 + {column} if {has_row} & {has_column}] * w[((o * 3 + c) * {taps} + a) * {taps} + b]
               y[o * 361 + i * 19 + j] = reduce<add>(v, a, b, c) + 1.0
             }}"
        );
        let text = program(&["output y: f32[722]", "input x: f32[108]", "weight w: f32[384]"], &body);
        checked(&text);
        assert!(operations(&text) < 722 * (6 * taps.div_ceil(stride).pow(2) + 3), "{stride} {taps}");
        // On work groups, phases with as many taps each are one product and a copy.
        assert_eq!(kernels(&text, &targets()[4]).len() == 2, taps % stride == 0 && dilation == 1, "{stride} {taps}");
    }
}

#[test]
fn phases_of_a_few_terms_are_one_choice_on_work_groups() {
    let body = "a = range(3)
        for c in 20, i in 41 { y[c * 41 + i] = reduce<add>(x[c * 21 + (i + a) // 2 if (i + a) % 2 == 0], a) }";
    let text = program(&["output y: f32[820]", "input x: f32[441]"], body);
    checked(&text);
    assert_eq!(kernels(&text, &targets()[4]).len(), 1);
}

#[test]
fn a_product_leaves_the_fold_around_it_and_a_shared_reduction_its_loop() {
    let buffers = ["output y: f32[4096]", "input a: f32[4096]", "input b: f32[4096]"];
    let body = "j = range(64); k = range(64)
        for i in 64 { y[i] = reduce<max>(reduce<add>(a[i * 64 + k] * b[j * 64 + k], k), j) }";
    let text = program(&["output y: f32[64]", buffers[1], buffers[2]], body);
    checked(&text);
    assert!(has_steps(&text, &avx512(), &["stage result", "clamp"]));
    let body = "k = range(64); for i in 64, j in 64 { y[i * 64 + j] = a[i * 64 + j] - reduce<add>(b[k * 64 + j], k) }";
    checked(&program(&buffers, body));
    assert!(operations(&program(&buffers, body)) < 3 * 4096);
}

#[test]
fn a_chain_of_choices_is_pieces_in_one_launch() {
    let inputs: Vec<String> = (0..13).map(|at| format!("input x{at}: f32[2048]")).collect();
    let chain = |arm: &dyn Fn(usize, String) -> String| {
        (0..12).rev().fold("x12[r * 32 + i % 32]".into(), |rest, at| arm(at, rest))
    };
    let by_quotient = chain(&|at, rest| format!("where(i // 32 != {at}, {rest}, x{at}[r * 32 + i % 32])"));
    let by_edges = chain(&|at, rest| format!("where(i < {}, x{at}[r * 32 + i - {}], {rest})", 32 * at + 32, 32 * at));
    for value in [by_quotient, by_edges] {
        let buffers: Vec<&str> =
            ["output y: f32[26624]"].into_iter().chain(inputs.iter().map(String::as_str)).collect();
        let text = program(&buffers, &format!("for r in 64, i in 416 {{ y[r * 416 + i] = {value} }}"));
        assert!(count(&checked(&text), Op::Where) <= 2);
        assert_eq!(kernels(&text, &avx512()).len(), 1);
    }
}

#[test]
fn small_kernels_share_a_launch_only_if_they_are_independent() {
    let text = |calls: &str| {
        format!(
            "state a: f32[30000]; state b: f32[30000]; state c: f32[30000]; input x: f32[30000]
             kernel step(to: f32[30000], from: f32[30000]) {{ for i in 30000 {{ to[i] = to[i] * 0.5 + from[29999 - i] }} }}
             {calls}"
        )
    };
    let launches = |calls: &str| {
        checked(&text(calls));
        lower::lower(&parse(&text(calls)), &avx512(), &Options::default()).unwrap().steps().len()
    };
    assert_eq!(launches("step(a, x); step(b, x); step(c, x)"), 1);
    assert_eq!(launches("step(a, x); step(b, a); step(c, x)"), 3);
    assert_eq!(launches("step(a, c); step(b, x); step(c, x)"), 3);
    assert_eq!(launches("step(a, x); step(b, x); step(a, x)"), 3);
}

#[test]
fn rows_that_pick_their_matrix_are_grouped() {
    let body = "k = range(256); for t in 24, c in 64 {
        y[t * 64 + c] = reduce<add>(x[t * 256 + k] * w[cast<index>(at[t] % 5 - 1) * 16384 + c * 256 + k], k) }";
    let text =
        program(&["output y: f32[1536]", "input at: i32[24]", "input x: f32[6144]", "weight w: f32[49152]"], body);
    assert!(checked(&text).steps().len() > 4);
}

#[test]
fn counts_come_from_memory_if_they_have_a_bound() {
    let buffers = ["output y: f32[4000]", "input length: i32[4000]", "input x: f32[4100]"];
    let count = "cast<index>(-max(-length[i], -90))";
    let sparse = format!("for i in 4000 {{ k = range({count}); y[i] = reduce<add>(x[i + k], k) }}");
    let ragged = format!("for i in 40 {{ for j in {count} {{ y[i * 100 + j] = x[j] }} }}");
    checked(&program(&buffers, &sparse));
    checked(&program(&["state y: f32[4000]", buffers[1], buffers[2]], &ragged));
    assert!(has_steps(&program(&buffers, &sparse), &avx512(), &["thread", "vector"]));
    assert!(has_steps(&program(&buffers, &sparse), &targets()[4], &["share"]));
    let refusal = |body: &str| Program::parse("wrong.uop", &program(&buffers, body)).unwrap_err().to_string();
    assert!(refusal(&sparse.replace(count, "cast<index>(length[i])")).contains("has no bound"));
    assert!(refusal(&sparse.replace(count, "cast<index>(cast<u8>(y[i]))")).contains("that the kernel writes"));
}

#[test]
fn kernels_that_are_no_plain_nest_get_threads_and_lanes() {
    let buffers = ["state y: f32[90000]", "state z: f32[90000]", "input x: f32[90000]"];
    for body in [
        "for i in 90000 { y[i] = x[i] + 1.0; z[i] = y[i] * 2.0 }",
        "for c in 900 { for t in range<serial>(99) { y[t * 900 + 900 + c] = y[t * 900 + c] * 0.5 + x[t * 900 + c] } }",
        "for i in 300, j in i + 1 { y[i * 300 + j] = x[j] }",
        "k = range(300); for i in 300 { y[i] = reduce<add>(x[i * 300 + k], k); z[i] = reduce<max>(x[i * 300 + k], k) }",
        "for i in 90000 { y[i] = x[i] * x[i] + 1.0 }; for i in 90000 { z[i] = y[89999 - i] }",
    ] {
        let text = program(&buffers, body);
        checked(&text);
        assert!(has_steps(&text, &avx512(), &["thread", "vector"]), "{body}");
        assert!(has_steps(&text, &targets()[4], &["item"]) || has_steps(&text, &targets()[4], &["share"]), "{body}");
    }
}

#[test]
fn a_serial_kernel_says_why() {
    let body = "for t in range<serial>(999) { y[t + 1] = y[t] * 0.5 }";
    let explanation = Explanation::new(&parse(&program(&["state y: f32[1000]"], body)), &avx512(), &Options::default());
    assert!(explanation.unwrap().to_string().contains("refused    its outermost loop is serial"));
}

#[test]
fn atomics_count_every_point_on_any_target() {
    let body = "for t in 300, c in 10 { atomic.fold<add>(y, cast<index>(at[t]) * 10 + c, x[t * 10 + c], t < 250) }";
    checked(&program(&["state y: f32[1000]", SCATTER[1], SCATTER[2]], body));
}

#[test]
fn short_inner_axes_share_a_vector() {
    for (value, inner) in
        [("x[r * 4 + 3 - j]", 4), ("x[j * 4000 + r]", 2), ("x[r] + cast<f32>(j)", 8), ("x[r * 2 + j if r + j > 1]", 2)]
    {
        let body = format!("for r in 999, j in {inner} {{ y[r * {inner} + j] = {value} }}");
        let text = program(&["state y: f32[8000]", "input x: f32[8000]"], &body);
        checked(&text);
        let listing = lower::listing(&parse(&text), &avx512(), &Options::default(), Stage::Vectorise).unwrap();
        assert!(listing.contains("x16"), "{listing}");
    }
}

#[test]
fn weights_stay_as_small_as_they_are_stored() {
    for (dtype, value) in [
        ("u8", "cast<f32>(w[j * 256 + k // 32 * 16 + k % 16] >> cast<u8>(k // 16 % 2 * 4) & 15) - 8.0"),
        ("f16", "cast<f32>(w[j * 512 + k])"),
    ] {
        let size = if dtype == "u8" { 40960 } else { 81920 };
        let text = format!(
            "input x: f32[3584]; weight w: {dtype}[{size}]; temp wide: f32[81920]; output y: f32[1120]
             kernel unpack(wide: f32[81920], w: {dtype}[{size}]) {{ for j in 160, k in 512 {{ wide[j * 512 + k] = {value} }} }}
             kernel product(y: f32[1120], x: f32[3584], wide: f32[81920]) {{
               k = range(512); for i in 7, j in 160 {{ y[i * 160 + j] = reduce<add>(x[i * 512 + k] * wide[j * 512 + k], k) }}
             }}
             unpack(wide, w); product(y, x, wide)"
        );
        checked(&text);
        let lowered = lower::lower(&parse(&text), &avx512(), &Options::default()).unwrap();
        let graph = lowered.graph();
        assert!(lowered.buffers().all(|id| graph.size(id) * (graph.dtype(id).bytes() as u64) < 200_000), "{dtype}");
    }
}

#[test]
fn what_nothing_reads_is_not_computed() {
    let text = "input x: f32[4096]; temp t: f32[64]; output y: f32[3]
        kernel sums(t: f32[64], x: f32[4096]) { k = range(64); for i in 64 { t[i] = reduce<add>(x[i * 64 + k], k) } }
        kernel some(y: f32[3], t: f32[64]) { for i in 3 { y[i] = t[i + 9] * t[i + 10] } }
        sums(t, x); some(y, t)";
    checked(text);
    assert!(operations(text) < 300);
}
