//! The kinds of kernel that a training step adds: each keeps its meaning, and gets a schedule that suits it.

use uopc::lower::{MatrixUnit, Options, Stage, Target, Warps, listing};
use uopc::uop::Program;

use crate::schedules::{evaluated, target};
use crate::support::{Trial, tests};

/// An H100 with so few multiprocessors that the evaluator can run what fills them.
pub fn few(multiprocessors: u64) -> Target {
    target("cuda:sm_90a").with_warps(Warps::new(multiprocessors, 227 << 10).with_matrix_unit(MatrixUnit::default()))
}

fn listed(text: &str, target: &Target, stage: Stage) -> String {
    listing(&Program::parse("training", text).unwrap(), target, &Options::default(), stage).unwrap()
}

/// Runs the selected program, and returns the scheduled one.
fn checked(text: &str, target: &Target) -> String {
    let selected = Program::parse("selected", &listed(text, target, Stage::Select)).unwrap();
    crate::assert_agrees_with_evaluator(&Program::parse("training", text).unwrap(), &evaluated(&selected));
    listed(text, target, Stage::Schedule)
}

/// The most points of a loop that one item runs by itself.
fn longest_loop(scheduled: &str) -> u64 {
    let counts = scheduled.split("= range(").skip(1).filter_map(|rest| rest.split_once(')')?.0.parse().ok());
    counts.max().unwrap_or(1)
}

/// The gradient of a softmax's logarithm.
fn row_gradient(rows: u64, length: u64) -> String {
    let [x, g, y] = ["x", "g", "y"].map(|name| format!("{name}: f32[{}]", rows * length));
    let [m, c] = ["m", "c"].map(|name| format!("{name}: f32[{rows}]"));
    let ranges = format!("i = range({rows}); j = range({length}); k = range({length}); at = i * {length} + j");
    format!(
        "input {x}; input {g}; temp {m}; temp {c}; output {y}
        kernel greatest({m}, {x}) {{ {ranges}; for i {{ m[i] = reduce<max>(x[at], j) }} }}
        kernel scale({c}, {x}, {g}, {m}) {{
          {ranges}; for i {{ c[i] = reduce<add>(g[i * {length} + k], k) * recip(reduce<add>(exp2(x[at] - m[i]), j)) }}
        }}
        kernel spread({y}, {x}, {g}, {m}, {c}) {{ {ranges}; for i, j {{ y[at] = g[at] - exp2(x[at] - m[i]) * c[i] }} }}
        greatest(m, x); scale(c, x, g, m); spread(y, x, g, m, c)"
    )
}

fn items_share_every_sum_of_a_row() {
    let scheduled = checked(&row_gradient(9, 700), &few(2));
    assert!(!scheduled.contains("temp") && longest_loop(&scheduled) < 16, "{scheduled}");
}

fn a_group_that_is_alone_asks_for_its_next_row() {
    let (text, target) = (row_gradient(8, 24_579), few(4));
    assert!(checked(&text, &target).contains(" persistent 1"));
    assert!(listed(&text, &target, Stage::Source).contains("prefetch.global.L2"));
}

fn every_long_sum_of_a_norm_is_split() {
    let norm = |length: u64, count: u64| {
        let sum = |at: u64| format!("reduce<add>(x[{at} * {length} + j{at}] * x[{at} * {length} + j{at}], j{at})");
        let (sums, x) = (Vec::from_iter((0..count).map(sum)).join(" + "), format!("x: f32[{}]", length * count));
        let ranges: String = (0..count).map(|at| format!("j{at} = range({length}); ")).collect();
        format!(
            "input {x}; output y: f32[1]\nkernel norm(y: f32[1], {x}) {{ {ranges} for i in 1 {{ y[i] = {sums} }} }}\nnorm(y, x)"
        )
    };
    assert_eq!(checked(&norm(1 << 17, 2), &few(2)).matches("partial r").count(), 2);
    assert!(longest_loop(&listed(&norm(1 << 22, 11), &few(132), Stage::Schedule)) < 64);
    assert!(longest_loop(&checked(&norm(4000, 11), &few(2))) < 64);
}

/// The gradient of a filter of 3 by 3, over images of 12 by 12.
fn filter_gradient(dtype: &str, images: u64, channels: u64) -> String {
    let [x, dy] = ["x", "dy"].map(|name| format!("{name}: {dtype}[{}]", images * channels * 144));
    let dw = format!("dw: f32[{}]", channels * channels * 9);
    format!(
        "input {x}; input {dy}; output {dw}
        kernel gradient({dw}, {x}, {dy}) {{
          n = range({images}); i = range(12); j = range(12)
          for o in {channels}, c in {channels}, s in 3, t in 3 {{
            is_inside = (0 < i + s) & (i + s < 13) & (0 < j + t) & (j + t < 13)
            seen = cast<f32>(x[(n * {channels} + c) * 144 + (i + s - 1) * 12 + j + t - 1 if is_inside])
            term = seen * cast<f32>(dy[(n * {channels} + o) * 144 + i * 12 + j])
            dw[(o * {channels} + c) * 9 + s * 3 + t] = reduce<add>(term, n, i, j)
          }}
        }}
        gradient(dw, x, dy)"
    )
}

fn the_gradient_of_a_filter_copies_its_input_once_and_stores_whole_rows() {
    for (dtype, parts) in [("f16", 1), ("f32", 3)] {
        let scheduled = listed(&filter_gradient(dtype, 64, 256), &few(132), Stage::Schedule);
        let halves = scheduled.split("f16[").skip(1).filter_map(|rest| rest.split_once(']')?.0.parse().ok());
        // A copy for each tap would be nine times the input. This one has padding, and rows that two parts share.
        let once = parts * 64 * 256 * 144;
        assert!((once + 1..2 * once).contains(&halves.max().unwrap_or(0u64)), "{scheduled}");
        assert!(scheduled.contains(" r0 r2 r3 r1; "), "{scheduled}");
    }
    assert!(checked(&filter_gradient("f16", 16, 16), &few(132)).contains(" r2 r3 r1"));
}

/// The gradient of a convolution's input, as a sum over taps of masked sums over channels.
fn input_gradient(taps: u64, mask: &str, at: &str) -> String {
    let w = format!("w: f32[{}]", 1024 * taps);
    format!(
        "input {w}; input dy: f32[65536]; output dx: f32[65536]
        kernel gradient(dx: f32[65536], {w}, dy: f32[65536]) {{
          t = range({taps}); o = range(32)
          for c in 32, i in 2048 {{
            dx[c * 2048 + i] = reduce<add>(where({mask}, reduce<add>(w[(o * 32 + c) * {taps} + t] * dy[o * 2048 + {at}], o), 0.0), t)
          }}
        }}
        gradient(dx, w, dy)"
    )
}

fn a_product_under_a_mask_gets_tiles() {
    for text in [input_gradient(3, "(t < i + 2) & (i < t + 2047)", "i + 1 - t"), input_gradient(2, "t < 1", "i")] {
        let scheduled = checked(&text, &few(4));
        assert!(scheduled.contains(" tile ") || scheduled.contains(" matrix "), "{scheduled}");
    }
}

fn a_product_that_is_spread_out_is_computed_once() {
    let text = "input a: f16[4096]; input b: f16[4096]; output y: f32[8192]
        kernel spread(y: f32[8192], a: f16[4096], b: f16[4096]) {
          k = range(64)
          for i in 64, j in 128 {
            y[i * 128 + j] = where(j % 2 < 1, reduce<add>(cast<f32>(a[i * 64 + k]) * cast<f32>(b[j // 2 * 64 + k]), k), 0.0)
          }
        }
        spread(y, a, b)";
    let scheduled = checked(text, &few(4));
    assert!(scheduled.contains(": f32[4096]") && scheduled.contains(" matrix "), "{scheduled}");
}

fn stencils_load_whole_vectors() {
    let large = crate::large_kernels().into_iter().find(|(name, _)| name == "windows").unwrap().1;
    for program in [crate::kernel("stencils"), large] {
        let ptx = listing(&program, &few(132), &Options::default(), Stage::Source).unwrap();
        assert!(ptx.contains("ld.global.v4.b32") && !ptx.contains("ld.global.b32"), "{ptx}");
        // Only the weights of one row of taps are read singly.
        assert!(ptx.matches("ld.global.b16").count() <= 7, "{ptx}");
    }
}

fn the_taps_of_a_depthwise_gradient_share_their_loads() {
    let ptx = listed(include_str!("kernels/depthwise_gradient.uop"), &few(2), Stage::Source);
    assert!(ptx.contains("ld.global.v4.b32") && !ptx.contains("ld.global.b"), "{ptx}");
}

fn a_scatter_loads_several_terms_before_it_adds_one() {
    let ptx = listed(include_str!("large/scatter.uop"), &few(132), Stage::Source);
    assert_eq!(ptx.split_once("red.global").unwrap().0.matches("ld.global").count(), 4, "{ptx}");
}

fn an_item_reads_what_it_has_added() {
    let text = "state y: i32[64]; output z: i32[64]
        kernel k(y: i32[64], z: i32[64]) {
          i = range<thread>(64)
          for i { added = atomic.fold<add>(y, i, 1); z[i] = after(y, added)[i] }
        }
        k(y, z)";
    let ptx = listed(text, &few(132), Stage::Source);
    assert!(ptx.find("red.global").unwrap() < ptx.find("ld.global").unwrap(), "{ptx}");
}

fn a_fold_may_read_nothing() {
    let text = "output y: i32[40]
        kernel k(y: i32[40]) { j = range(300); for i in 40 { y[i] = reduce<max>(cast<i32>(i * j % 37), j) } }
        k(y)";
    assert!(checked(text, &few(132)).contains(" share "));
}

fn what_follows_a_group_norm_joins_it() {
    let text = "input x: f32[4, 12, 64]; temp m: f32[12]; temp t: f32[3072]; output y: f32[4, 12, 64]
        kernel mean(m: f32[12], x: f32[3072]) {
          k = range(256); for n in 4, g in 3 { m[n * 3 + g] = reduce<add>(x[n * 768 + g * 256 + k], k) / 256.0 }
        }
        kernel centre(t: f32[3072], x: f32[3072], m: f32[12]) {
          for n in 4, g in 3, c in 4, i in 64 { at = n * 768 + g * 256 + c * 64 + i; t[at] = x[at] - m[n * 3 + g] }
        }
        kernel rectify(y: f32[3072], t: f32[3072]) {
          for n in 4, c in 12, i in 64 { at = n * 768 + c * 64 + i; y[at] = max(t[at], 0.0) }
        }
        mean(m, x); centre(t, x, m); rectify(y, t)";
    let scheduled = checked(text, &few(2));
    assert!(!scheduled.contains("temp"), "{scheduled}");
}

fn a_few_long_rows_are_folded_in_parts() {
    let text = "input x: f32[3, 40000]; output y: f32[3]
        kernel k(y: f32[3], x: f32[120000]) { j = range(40000); for i in 3 { y[i] = reduce<add>(x[i * 40000 + j], j) } }
        k(y, x)";
    assert!(checked(text, &few(132)).contains("partial"));
}

fn a_scan_loads_whole_vectors() {
    let scan = crate::reshapes::program([&[4096, 4096]], |[x]| x.cumsum(1));
    let ptx = listing(&scan, &few(132), &Options::default(), Stage::Source).unwrap();
    assert!(ptx.contains("ld.global.v4.b32") && !ptx.contains("ld.global.b"), "{ptx}");
}

/// The gradient of causal attention for its keys and values, from the logarithms of the rows' totals. Heads lie within rows.
pub fn gradient_from_logarithms(heads: u64, length: u64, size: u64) -> String {
    let (width, scores) = (heads * size, heads * length * length);
    let [q, k, v, g, dk, dv] = ["q", "k", "v", "g", "dk", "dv"].map(|name| format!("{name}: f16[{}]", length * width));
    let [l, c] = ["l", "c"].map(|name| format!("{name}: f32[{}]", heads * length));
    let (p, ds) = (format!("p: f32[{scores}]"), format!("ds: f16[{scores}]"));
    let ranges = format!("i = range({length}); j = range({length})");
    let by_heads =
        format!("{ranges}; h = range({heads}); d = range({size}); row = h * {length} + i; at = row * {length} + j");
    let dot = |a: &str, b: &str| {
        format!(
            "reduce<add>(cast<f32>({a}[i * {width} + h * {size} + d]) * cast<f32>({b}[j * {width} + h * {size} + d]), d)"
        )
    };
    let back = |to: &str, weight: &str, value: &str| {
        format!(
            "{ranges}; e = range({width}); at = (e // {size} * {length} + i) * {length} + j
            for j, e {{ {to}[j * {width} + e] = cast<f16>(reduce<add>(cast<f32>({weight}) * cast<f32>({value}[i * {width} + e]), i)) }}"
        )
    };
    let (score, change, keys, values) =
        (dot("q", "k"), dot("g", "v"), back("dk", "ds[at]", "q"), back("dv", "cast<f16>(p[at])", "g"));
    format!(
        "input {q}; input {k}; input {v}; input {g}; input {l}; input {c}; temp {p}; temp {ds}; output {dk}; output {dv}
        kernel weigh({p}, {q}, {k}, {l}) {{
          {by_heads}; for h, i, j {{ p[at] = exp2(where(i < j, -inf, {score} * 0.125) - l[row] - 6.0) }}
        }}
        kernel slope({ds}, {p}, {g}, {v}, {c}) {{ {by_heads}; for h, i, j {{ ds[at] = cast<f16>(p[at] * ({change} - c[row])) }} }}
        kernel keys({dk}, {ds}, {q}) {{ {keys} }}
        kernel values({dv}, {p}, {g}) {{ {values} }}
        weigh(p, q, k, l); slope(ds, p, g, v, c); keys(dk, ds, q); values(dv, p, g)"
    )
}

fn attention_has_its_gradient_from_logarithms_without_scores() {
    let scheduled = checked(&gradient_from_logarithms(2, 190, 8), &few(1));
    assert!(!scheduled.contains("temp") && scheduled.matches(" attend ").count() == 2, "{scheduled}");
    // Each kernel has two panels that change, as the queries serve twice for the keys' gradient.
    let scheduled = listed(&gradient_from_logarithms(8, 2048, 64), &few(132), Stage::Schedule);
    assert_eq!(scheduled.matches(&format!("size {} shared", 3 * 64 * 64)).count(), 4, "{scheduled}");
    // Only one branch of each tests the mask.
    assert_eq!(scheduled.matches("-inf").count(), 2, "{scheduled}");
}

pub fn trials() -> Vec<Trial> {
    tests![
        items_share_every_sum_of_a_row,
        a_group_that_is_alone_asks_for_its_next_row,
        every_long_sum_of_a_norm_is_split,
        the_gradient_of_a_filter_copies_its_input_once_and_stores_whole_rows,
        a_product_under_a_mask_gets_tiles,
        a_product_that_is_spread_out_is_computed_once,
        stencils_load_whole_vectors,
        the_taps_of_a_depthwise_gradient_share_their_loads,
        a_scatter_loads_several_terms_before_it_adds_one,
        an_item_reads_what_it_has_added,
        a_fold_may_read_nothing,
        what_follows_a_group_norm_joins_it,
        a_few_long_rows_are_folded_in_parts,
        a_scan_loads_whole_vectors,
        attention_has_its_gradient_from_logarithms_without_scores,
    ]
}
