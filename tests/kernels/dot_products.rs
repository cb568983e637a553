//! Integer products on the instructions that add up several terms at once.

use uopc::backends::cpu;
use uopc::lower::{Options, Stage, Target, listing};

use crate::harness::{Case, routes, seeds};
use crate::integer_products::program;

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
        let code =
            listing(&crate::harness::parse(&text), &x86(variant).unwrap(), &Options::default(), Stage::Source).unwrap();
        let best = ["vpdpbusd", "vpdpwssd", "vpmaddubsw", "vpmaddwd"].into_iter().find(|name| code.contains(name));
        assert_eq!(best, Some(wanted), "{rows} rows of {left} by {right} for {variant}");
    }
}
