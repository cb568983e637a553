use uopc::frontend::{Builder, HostTensor, Inputs, Tolerance, compare};
use uopc::uop::{DType, Scalar};
use uopc::{Device, uop::Program};

fn doubles(values: &[f64]) -> HostTensor {
    HostTensor::new(Scalar::F64, &[values.len() as u64], values.iter().flat_map(|value| value.to_le_bytes()).collect())
        .unwrap()
}

fn agree(tolerance: Tolerance, got: &[f64], want: &[f64]) -> bool {
    tolerance.difference(&doubles(got), &doubles(want)).is_none()
}

#[test]
fn each_element_is_held_to_its_tolerance() {
    let (loose, exact) = (Tolerance::Each { rtol: 0.1, atol: 1.0 }, Tolerance::Each { rtol: 0.0, atol: 0.0 });
    assert!(
        agree(loose, &[12.0, 99.0], &[10.0]) && !agree(loose, &[12.1], &[10.0]) && !agree(loose, &[1.0], &[1.0, 1.0])
    );
    assert!(agree(loose, &[-0.0], &[0.0]) && !agree(exact, &[-0.0], &[0.0]));
    assert!(agree(exact, &[-f64::NAN, f64::INFINITY], &[f64::NAN, f64::INFINITY]));
    for (got, want) in [(f64::NAN, 1.0), (1.0, f64::NAN), (f64::MAX, f64::INFINITY), (f64::NEG_INFINITY, f64::INFINITY)]
    {
        assert!(!agree(loose, &[got], &[want]) && !agree(Tolerance::Norm(1.0), &[got], &[want]));
    }
    let integer = |value: u64| HostTensor::new(Scalar::U64, &[], value.to_le_bytes().into()).unwrap();
    let difference = loose.difference(&integer(1 << 60), &integer((1 << 60) + 1)).unwrap();
    assert_eq!(
        difference,
        "1 of 1 elements differ, the first at 0: got 1152921504606846976, expected 1152921504606846977"
    );
    assert_eq!(loose.difference(&integer(0), &doubles(&[0.0])).unwrap(), "it is u64[], but f64[1] is expected");
}

#[test]
fn the_norm_is_judged_at_any_scale() {
    for scale in [1e-200, 1.0, 1e200] {
        let want = [3.0 * scale, 4.0 * scale, f64::NAN];
        assert!(agree(Tolerance::Norm(1e-4), &[3.0004 * scale, 4.0 * scale, f64::NAN], &want));
        assert!(!agree(Tolerance::Norm(1e-4), &[3.0006 * scale, 4.0 * scale, f64::NAN], &want));
    }
    assert!(agree(Tolerance::Norm(1e-4), &[-0.0], &[0.0]) && !agree(Tolerance::Norm(1e-4), &[1e-30], &[0.0]));
}

/// Rounds the first `n` elements through a dtype, and is wrong at element `wrong_at`.
fn rounding(through: DType, wrong_at: i64) -> Program {
    let builder = Builder::new("rounding");
    let at = builder.range(builder.var("n", 0, 8));
    let element = builder.input("x", DType::F32, &[8]).at([at]).cast(through).cast(DType::F32);
    builder.output("y", DType::F32, &[8]).store([at], at.eq(wrong_at).select(element + 1, element));
    builder.finish().unwrap()
}

#[test]
fn the_narrowest_float_sets_the_tolerance() {
    for (dtype, limit) in [(DType::F64, 1e-4), (DType::F16, 3e-3), (DType::BF16, 2e-2)] {
        assert_eq!(Tolerance::for_program(&rounding(dtype, -1)), Tolerance::Norm(limit));
    }
}

#[test]
fn a_comparison_tries_the_ends_of_a_variable() {
    let (right, wrong) = (rounding(DType::F32, -1), rounding(DType::F32, 7));
    let [reference, tested] = [&right, &wrong].map(|program| Device::open("interp").unwrap().compile(program).unwrap());
    let verdicts = compare(&right, &tested, &reference, &Inputs::default().with_random(0)).unwrap();
    let verdicts: Vec<_> = verdicts.iter().map(|verdict| (verdict.name.as_str(), verdict.passed())).collect();
    assert_eq!(verdicts, [("n=4", true), ("n=0", true), ("n=8", false)]);
}
