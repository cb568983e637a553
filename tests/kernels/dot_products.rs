//! Integer products on the instructions that add up several terms at once.

use uopc::backends::cpu;
use uopc::lower::{Options, Stage, Step, Tail, Target, listing};

use crate::harness::{Case, parse, routes, seeds};
use crate::integer_products::{in_blocks, program};

fn x86(variant: &str) -> Option<Target> {
    uopc::Registry::new().target(&format!("x86:{variant}")).ok()?
}

#[test]
fn they_keep_the_meaning() {
    let arms = ["dotprod", "i8mm"].map(|name| cpu::variant(name).unwrap());
    let targets: Vec<Target> = ["avx2", "avx512", "avx512vnni"].into_iter().filter_map(x86).chain(arms).collect();
    let mut packed = 0;
    for seed in seeds(0..200) {
        let (case, target) = (Case::new(&program(seed), seed), &targets[seed as usize % targets.len()]);
        case.check_with_text(target, if seed % 2 == 0 { Stage::Select } else { Stage::Schedule });
        packed += usize::from(
            listing(&case.program, target, &Options::default(), Stage::Schedule).unwrap().contains(" dot r"),
        );
    }
    assert!(4 * packed > seeds(0..200).count(), "only {packed} have dot products");
}

#[test]
fn the_processor_agrees() {
    for (device, target, _) in routes().into_iter().filter(|route| route.0.starts_with("x86")) {
        for seed in seeds(200..400) {
            Case::new(&program(seed), seed).check_on(device, &target, Stage::Source);
        }
    }
}

#[test]
#[cfg(feature = "x86")]
fn each_product_gets_the_widest_that_cannot_saturate() {
    for (rows, left, right, variant, wanted) in [
        (64, "i8", "cast<i32>(b[j * 256 + k])", "avx512vnni", "vpdpbusd"),
        (1, "u8", "cast<i32>(b[j * 256 + k])", "avx512vnni", "vpdpbusd"),
        (64, "i16", "cast<i32>(b[j * 256 + k])", "avx512vnni", "vpdpwssd"),
        (64, "u8", "cast<i32>(b[j * 256 + k])", "avx2", "vpmaddwd"),
        (1, "i8", "cast<i32>(b[j * 256 + k])", "avx512", "vpmaddwd"),
        (64, "i8", "cast<i32>(b[j * 256 + k] & 15)", "avx2", "vpmaddubsw"),
        (1, "i8", "cast<i32>(b[j * 256 + k] & 15)", "avx512", "vpmaddubsw"),
    ] {
        let (inputs, outputs) = (rows * 256, rows * 64);
        let text = format!(
            "input a: {left}[{inputs}]; weight b: i8[16384]; output c: i32[{outputs}]
            kernel product(c: i32[{outputs}], a: {left}[{inputs}], b: i8[16384]) {{
              k = range(256)
              for i in {rows}, j in 64 {{ c[i * 64 + j] = reduce<add>(cast<i32>(a[i * 256 + k]) * {right}, k) }}
            }}
            product(c, a, b)"
        );
        let code = listing(&parse(&text), &x86(variant).unwrap(), &Options::default(), Stage::Source).unwrap();
        let best = ["vpdpbusd", "vpdpwssd", "vpmaddubsw", "vpmaddwd"].into_iter().find(|name| code.contains(name));
        assert_eq!(best, Some(wanted), "{rows} rows of {left} by {right} for {variant}");
    }
}

#[test]
fn sums_over_blocks_keep_the_meaning() {
    let arms = ["dotprod", "i8mm"].map(|name| cpu::variant(name).unwrap());
    let targets: Vec<Target> = ["avx2", "avx512", "avx512vnni"].into_iter().filter_map(x86).chain(arms).collect();
    let (mut packed, mut lifted) = (0, 0);
    for seed in seeds(0..150) {
        let (case, target) = (Case::new(&in_blocks(seed), seed), &targets[seed as usize % targets.len()]);
        case.check_with_text(target, if seed % 2 == 0 { Stage::Select } else { Stage::Schedule });
        for (device, target, _) in routes().into_iter().filter(|route| route.0.starts_with("x86")) {
            case.check_on(device, &target, Stage::Source);
        }
        let steps = listing(&case.program, target, &Options::default(), Stage::Schedule).unwrap();
        (packed, lifted) =
            (packed + usize::from(steps.contains(" dot r")), lifted + usize::from(steps.contains("lift r")));
    }
    let all = seeds(0..150).count();
    assert!(3 * packed > 2 * all && 8 * lifted > all, "{packed} have dot products, and {lifted} are lifted");
}

#[test]
#[cfg(feature = "x86")]
fn the_rows_of_a_tile_share_a_zero_point() {
    let (case, vnni) = (Case::new(include_str!("four_bit_blocks.uop"), 1), x86("avx512vnni").unwrap());
    case.check_with_text(&vnni, Stage::Select);
    for (device, target, _) in routes().into_iter().filter(|route| route.0.starts_with("x86")) {
        case.check_on(device, &target, Stage::Source);
    }
    let code = listing(&case.program, &vnni, &Options::default(), Stage::Source).unwrap();
    assert!(code.matches("vpmaddwd").count() == 1 && !code.contains("vpsubw"), "{code}");
}

#[test]
fn only_an_exact_sum_that_is_a_factor_is_lifted() {
    for (dtype, term, cause) in [
        ("i8", "sum * s[b]", None),
        ("i16", "sum * s[b]", Some("f32 may not hold its sum")),
        ("i8", "sum + s[b]", Some("no factor")),
        ("i8", "sum * sum", Some("more than once")),
    ] {
        let text = format!(
            "input x: {dtype}[128]; input s: f32[4]; output y: f32[1]
            kernel sum(y: f32[1], x: {dtype}[128], s: f32[4]) {{
              b = range(4); k = range(16); at = b * 32 + k
              sum = cast<f32>(reduce<add>(cast<i32>(x[at]) * cast<i32>(x[at + 16]), k))
              y[0] = reduce<add>({term}, b)
            }}
            sum(y, x, s)"
        );
        let target = cpu::target().with_heuristic(|scheduler| {
            let axis = (0..2).find(|&axis| scheduler.extent(axis) == 16).unwrap();
            scheduler.split(axis, 4, Tail::Mask).and_then(|inner| scheduler.apply(Step::Lift(inner)))
        });
        match cause {
            None => drop(Case::new(&text, 1).check(&target, Stage::Guard)),
            Some(cause) => {
                let error = listing(&parse(&text), &target, &Options::default(), Stage::Schedule).unwrap_err();
                assert!(error.to_string().contains(cause), "{error}");
            }
        }
    }
}

#[test]
#[cfg(feature = "x86")]
fn zero_points_leave_the_factors_narrow() {
    for (rows, wanted) in [(1, "vpdpwssd"), (9, "vpdpbusd")] {
        let (inputs, outputs) = (rows * 520, rows * 150);
        let text = format!(
            "input a: u8[{inputs}]; input z: u8[1]; weight b: i8[78000]; weight w: i8[150]
            temp t: i32[{inputs}]; output c: i32[{outputs}]
            kernel centre(t: i32[{inputs}], a: u8[{inputs}], z: u8[1]) {{
              for i in {inputs} {{ t[i] = cast<i32>(a[i]) - cast<i32>(z[0]) }}
            }}
            kernel product(c: i32[{outputs}], t: i32[{inputs}], b: i8[78000], w: i8[150]) {{
              k = range(520)
              for i in {rows}, j in 150 {{
                c[i * 150 + j] = reduce<add>(t[i * 520 + k] * (cast<i32>(b[k * 150 + j]) - cast<i32>(w[j])), k)
              }}
            }}
            centre(t, a, z); product(c, t, b, w)"
        );
        let (case, target) = (Case::new(&text, 3), x86("avx512vnni").unwrap());
        case.check(&target, Stage::Guard);
        let code = listing(&case.program, &target, &Options::default(), Stage::Source).unwrap();
        assert!(code.contains(wanted), "{rows} rows");
    }
}
