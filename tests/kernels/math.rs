//! The decomposed functions and casts, compiled, against the evaluator's scalar meaning.

use uopc::Device;
use uopc::uop::{DType, Op, scalar};

use crate::harness::{Dice, parse};

/// Runs `value`, an expression in `x`, on these lanes.
fn map(from: &str, to: &str, value: &str, lanes: &[u64]) -> Vec<u64> {
    let (size, [source, result]) = (lanes.len(), [from, to].map(|name| name.parse::<DType>().unwrap().scalar()));
    let program = parse(&format!(
        "output ys: {to}[{size}]\ninput xs: {from}[{size}]\n\
         kernel f(to: {to}[{size}], from: {from}[{size}]) {{ for i in {size} {{ x = from[i]; to[i] = {value} }} }}\nf(ys, xs)"
    ));
    let mut instance = Device::open("cpu").unwrap().compile(&program).unwrap().instantiate().unwrap();
    let bytes: Vec<u8> = lanes.iter().flat_map(|lane| lane.to_le_bytes().into_iter().take(source.bytes())).collect();
    instance.write_bytes("xs", &bytes).unwrap();
    instance.run().unwrap();
    let lane =
        |bytes: &[u8]| scalar::wrap(result, bytes.iter().rev().fold(0, |lane, &byte| lane << 8 | u64::from(byte)));
    instance.read_bytes("ys").unwrap().chunks(result.bytes()).map(lane).collect()
}

#[test]
fn exp2_log2_and_sin_are_within_four_ulp() {
    let edges =
        [0.0, -0.0, 1.0, 128.0, -149.0, -149.5, -150.0, f32::INFINITY, f32::NEG_INFINITY, f32::NAN, f32::MAX, 1e-45];
    // The f32 that lies closest to a multiple of pi.
    let hardest = (16_367_173f32 * 2f32.powi(73)).to_bits();
    let near_one = (0..20_000).map(|step| 0x3f30_0000 + step * 499);
    let lanes: Vec<u64> = (0..=u32::MAX)
        .step_by(8191)
        .chain(near_one)
        .chain(edges.map(f32::to_bits))
        .chain([hardest])
        .map(u64::from)
        .collect();
    for op in [Op::Exp2, Op::Log2, Op::Sin] {
        for (&x, got) in lanes.iter().zip(map("f32", "f32", &format!("{op}(x)"), &lanes)) {
            let want = scalar::apply(op, DType::F32.scalar(), DType::F32.scalar(), [x, 0, 0]).unwrap();
            let [x, got, want] = [x, got, want].map(|bits| f32::from_bits(bits as u32));
            let allowed = if x == 0.0 || x.is_infinite() || x == 1.0 && op != Op::Sin { 0 } else { 4 };
            assert!(
                got.is_nan() && want.is_nan() || got.to_bits().abs_diff(want.to_bits()) <= allowed,
                "{op}({x:e}) = {got:e}, not {want:e}"
            );
        }
    }
}

#[test]
fn casts_to_and_from_halves_round_once() {
    let mut dice = Dice::new(1);
    for half in ["f16", "bf16"] {
        for (from, to) in
            [(half, "f32"), (half, "i32"), ("f32", half), ("f64", half), ("i32", half), ("i64", half), ("u64", half)]
        {
            let [source, result] = [from, to].map(|name| name.parse::<DType>().unwrap().scalar());
            // Few leading bits and one far below them, which puts many values just beside a tie.
            let mut beside_a_tie = || {
                let kept =
                    dice.bits() >> dice.between(0, if source.is_float() { 0 } else { 40 }) >> (64 - source.bits());
                let cut = (64 - kept.leading_zeros()).saturating_sub(dice.between(9, 24) as u32);
                scalar::wrap(source, (kept >> cut << cut).wrapping_add(dice.pick(&[0, 1, u64::MAX])))
            };
            let lanes: Vec<u64> =
                (0..65_539).map(|at| if source.bits() == 16 { at & 0xffff } else { beside_a_tie() }).collect();
            for (&x, got) in lanes.iter().zip(map(from, to, &format!("cast<{to}>(x)"), &lanes)) {
                let want = scalar::cast(source, result, x);
                let are_nan = [got, want].iter().all(|&lane| scalar::to_float(result, lane).is_nan());
                assert!(got == want || are_nan, "{from} {x:#x} to {to} is {got:#x}, not {want:#x}");
            }
        }
    }
}
