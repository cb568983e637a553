//! The builder's functions against `f64`, within the bounds of `docs/builder.md`.

use std::f64::consts::PI;

use uopc::Device;
use uopc::frontend::{Builder, Tensor, Window};
use uopc::uop::{DType, scalar};

use crate::{assert_fails, interpret};

const FLOATS: [DType; 4] = [DType::F16, DType::BF16, DType::F32, DType::F64];

type Build = for<'b> fn(Tensor<'b>) -> Tensor<'b>;

fn round(dtype: DType, value: f64) -> f64 {
    scalar::to_float(dtype.scalar(), scalar::from_float(dtype.scalar(), value))
}

/// What is built of rows of this length, on the evaluator and compiled.
fn compute(dtype: DType, values: &[f64], row: usize, build: Build) -> [Vec<f64>; 2] {
    let builder = Builder::new("mathematics");
    let result = build(builder.input("x", dtype, &[(values.len() / row) as u64, row as u64]).tensor());
    assert_eq!(result.dtype(), dtype);
    result.output("y");
    let (program, kind, width) = (builder.finish().unwrap(), dtype.scalar(), dtype.bytes());
    let encode = |&value: &f64| scalar::from_float(kind, value).to_le_bytes().into_iter().take(width);
    let decode =
        |bytes: &[u8]| scalar::to_float(kind, bytes.iter().rfold(0, |lane, &byte| lane << 8 | u64::from(byte)));
    ["interp", "cpu"].map(|name| {
        let mut instance = Device::open(name).unwrap().compile(&program).unwrap().instantiate().unwrap();
        instance.write_bytes("x", &values.iter().flat_map(encode).collect::<Vec<_>>()).unwrap();
        instance.run().unwrap();
        instance.read_bytes("y").unwrap().chunks(width).map(decode).collect()
    })
}

/// How far `got` is from `want`, in ulp of `scale`. An infinity is the step after the greatest number.
fn error(dtype: DType, got: f64, want: f64, scale: f64) -> f64 {
    let (digits, greatest_exponent) = match dtype {
        DType::F16 => (11, 15),
        DType::BF16 => (8, 127),
        DType::F32 => (24, 127),
        _ => (53, 1023),
    };
    if got == round(dtype, want) && got.is_infinite() || got.is_nan() && want.is_nan() {
        return 0.0;
    }
    let exponent = ((scale.abs().to_bits() >> 52) as i32 - 1023).clamp(1 - greatest_exponent, greatest_exponent);
    let end = 2f64.powi(greatest_exponent + 1);
    let error = (got.clamp(-end, end) - want.clamp(-end, end)).abs() / 2f64.powi(exponent) * 2f64.powi(digits - 1);
    if error.is_nan() { f64::INFINITY } else { error }
}

/// Numbers in `0..1` that are spread evenly, and use all their digits.
fn spread(count: u64) -> impl Iterator<Item = f64> + Clone {
    (1..=count).map(|at| at.wrapping_mul(0x9e37_79b9_7f4a_7c15) as f64 / 2f64.powi(64))
}

/// Every half. Of wider types: every binade, the stretches where the functions change, and their edges.
fn whole_range(dtype: DType) -> Vec<f64> {
    let (kind, bits) = (dtype.scalar(), dtype.scalar().bits());
    if bits == 16 {
        return (0..1 << 16).map(|lane| scalar::to_float(kind, lane)).collect();
    }
    let [least, greatest] = [1, scalar::from_float(kind, f64::INFINITY) - 1].map(|lane| scalar::to_float(kind, lane));
    let binades = spread(8000).map(|at| scalar::to_float(kind, (at * 2f64.powi(bits as i32 - 1)) as u64));
    let stretches =
        [2.0, 24.0, 110.0, 750.0, greatest].into_iter().flat_map(|end| spread(4000).map(move |at| at * end));
    let zeros_of_cos = (0..1000).map(|turn| (f64::from(turn) + 0.5) * PI);
    // The last two are where `cos` starts over in the highest binade.
    let edges = [0.0, least, 0.75, 1.0, greatest.ln(), least.ln(), greatest / 2.0, greatest, f64::INFINITY];
    let edges = edges.into_iter().chain([2.5229175724488532e38, 1.241672507613542e308]).flat_map(|edge| {
        (-2..=2).map(move |step| scalar::to_float(kind, scalar::from_float(kind, edge).saturating_add_signed(step)))
    });
    let sizes = binades.chain(stretches).chain(zeros_of_cos).chain(edges);
    sizes.flat_map(|size| [size, -size]).map(|value| round(dtype, value)).collect()
}

/// A half is within 1 ulp, and a wider type within `bound(x)`.
fn hold(build: Build, reference: fn(f64) -> f64, bound: fn(f64) -> f64) {
    for dtype in FLOATS {
        let values = whole_range(dtype);
        for results in compute(dtype, &values, 1, build) {
            for (&x, got) in values.iter().zip(results) {
                let (want, bound) = (reference(x), if dtype.bytes() == 2 { 1.0 } else { bound(x) });
                let error = error(dtype, got, want, want);
                assert!(error <= bound, "{dtype}: {x:e} gives {got:e} for {want:e}, which is {error} ulp off");
                assert!(
                    x != 0.0 || want.is_nan() || got.to_bits() == round(dtype, want).to_bits(),
                    "{dtype}: {x:?} gives {got:?}"
                );
            }
        }
    }
}

fn sigmoid(x: f64) -> f64 {
    if x < 0.0 { x.exp() / (1.0 + x.exp()) } else { 1.0 / (1.0 + (-x).exp()) }
}

#[test]
fn exp() {
    hold(|x| x.exp(), f64::exp, |_| 4.0);
}

#[test]
fn ln() {
    hold(|x| x.ln(), f64::ln, |_| 4.0);
}

#[test]
fn cos() {
    hold(|x| x.cos(), libm::cos, |_| 6.0);
}

#[test]
fn tanh() {
    hold(|x| x.tanh(), f64::tanh, |_| 4.0);
}

#[test]
fn logistic() {
    hold(|x| x.sigmoid(), sigmoid, |_| 6.0);
}

#[test]
fn gelu() {
    let reference = |x: f64| {
        let x = if x < -100.0 { -100.0 } else { x };
        x * sigmoid((8.0 / PI).sqrt() * (x + 0.044715 * x * x * x))
    };
    hold(|x| x.gelu(), reference, |x| 8.0 + 2.0 * x.min(0.0).powi(2) + x.min(0.0).abs().powi(3) / 2.0);
}

#[test]
fn near_zero() {
    hold(|x| x.exp_m1(), libm::expm1, |_| 8.0);
    hold(|x| x.ln_1p(), libm::log1p, |_| 8.0);
}

#[test]
fn circular() {
    hold(|x| x.tan(), libm::tan, |_| 8.0);
    hold(|x| x.atan(), libm::atan, |_| 8.0);
    hold(|x| x.asin(), libm::asin, |_| 8.0);
    hold(|x| x.acos(), libm::acos, |_| 8.0);
}

#[test]
fn hyperbolic() {
    hold(|x| x.sinh(), libm::sinh, |_| 8.0);
    hold(|x| x.cosh(), libm::cosh, |_| 8.0);
    hold(|x| x.asinh(), libm::asinh, |_| 8.0);
    hold(|x| x.acosh(), |x| if x < 1.0 { f64::NAN } else { libm::acosh(x) }, |_| 8.0);
    hold(|x| x.atanh(), libm::atanh, |_| 8.0);
}

#[test]
fn erf() {
    hold(|x| x.erf(), libm::erf, |_| 16.0);
    let values = whole_range(DType::F32);
    for results in compute(DType::F32, &values, 1, |x| x.gelu_erf()) {
        for (&x, got) in values.iter().zip(results).filter(|(x, _)| x.is_finite()) {
            let want = x * libm::erfc(-x / 2f64.sqrt()) / 2.0;
            assert!(
                (got - want).abs() <= (3e-7 * x.abs()).min(2e-4 * want.abs() + 1e-9) + 2e-45,
                "{x:e} gives {got:e} for {want:e}"
            );
        }
    }
}

#[test]
fn smooth_ramps() {
    hold(|x| x.softplus(), |x| if x > 0.0 { x + libm::log1p((-x).exp()) } else { libm::log1p(x.exp()) }, |_| 8.0);
    hold(
        |x| x.clamp(-80, f64::INFINITY).silu(),
        |x| x.clamp(-80.0, f64::INFINITY) * sigmoid(x.clamp(-80.0, f64::INFINITY)),
        |_| 8.0,
    );
}

#[test]
fn exact_functions() {
    hold(|x| x.floor(), f64::floor, |_| 0.0);
    hold(|x| x.ceil(), f64::ceil, |_| 0.0);
    hold(|x| x.round(), f64::round_ties_even, |_| 0.0);
    hold(|x| x.sign(), |x| if x == 0.0 { x } else { x.signum() }, |_| 0.0);
}

#[test]
fn a_remainder_is_exact_however_large_the_quotient() {
    for dtype in FLOATS {
        let all: Vec<f64> = whole_range(dtype).into_iter().step_by(13).collect();
        let pairs: Vec<f64> = (0..all.len()).flat_map(|at| [all[at], all[at * 7919 % all.len()]]).collect();
        for results in compute(dtype, &pairs, 2, |x| x.index(1, 0).fmod(x.index(1, 1))) {
            for (pair, got) in pairs.chunks(2).zip(results) {
                let want = pair[0] % pair[1];
                assert!(
                    got.to_bits() == want.to_bits() || got.is_nan() && want.is_nan(),
                    "{dtype}: {pair:?} gives {got:e}"
                );
            }
        }
    }
}

#[test]
fn a_huge_angle_beside_a_zero_keeps_its_digits() {
    let program = "output y: f64[1]; input x: f64[1]; kernel k(y: f64[1], x: f64[1]) { y[0] = sin(x[0]) }; k(y, x)";
    for name in ["interp", "cpu", "cc"] {
        let compiled =
            Device::open(name).unwrap().compile(&uopc::uop::Program::parse("sine.uop", program).unwrap()).unwrap();
        let mut instance = compiled.instantiate().unwrap();
        instance.write("x", &[1.241672507613542e308]).unwrap();
        instance.run().unwrap();
        // From 2,000 bits of precision.
        let (got, want) = (instance.read::<f64>("y").unwrap()[0], -2.586287505210448e-17);
        assert!(error(DType::F64, got, want, want) <= 1.0, "{name} gives {got:e}");
    }
}

#[test]
fn the_functions_that_are_ops() {
    hold(|x| x.exp2(), f64::exp2, |_| 4.0);
    hold(|x| x.log2(), f64::log2, |_| 4.0);
    hold(|x| x.sin(), libm::sin, |_| 4.0);
    hold(|x| x.abs().pow(x), |x| x.abs().powf(x), |_| 16.0);
    hold(|x| x.sqrt(), f64::sqrt, |_| 0.5);
    hold(|x| x.recip(), f64::recip, |_| 0.5);
}

const ROW: usize = 96;

/// Rows of every size that the dtype has: about zero, far from it, with one element far from the rest, and constant.
fn rows(dtype: DType) -> Vec<f64> {
    let greatest = scalar::to_float(dtype.scalar(), scalar::from_float(dtype.scalar(), f64::INFINITY) - 1);
    let sizes = (-21..=20).map(|step| greatest.powf(f64::from(step) / 20.0)).chain([3.0, 20.0, 90.0, 300.0]);
    let shapes: [fn(usize, f64) -> f64; 5] = [
        |_, noise| 2.0 * noise - 1.0,
        |_, noise| 1.0 - noise / 50.0,
        |at, noise| if at == 0 { -1.0 } else { noise / 1000.0 },
        |at, _| if at % 2 == 0 { 1.0 } else { -1.0 },
        |_, _| 0.7,
    ];
    let row = |size: f64, shape: fn(usize, f64) -> f64| {
        spread(ROW as u64).enumerate().map(move |(at, noise)| round(dtype, size * shape(at, noise)))
    };
    sizes.flat_map(|size| shapes.into_iter().flat_map(move |shape| row(size, shape))).collect()
}

fn greatest_size(values: &[f64]) -> f64 {
    values.iter().fold(0.0, |greatest, value| value.abs().max(greatest))
}

/// The sum with what each addition loses, as the reference for `f64` must be better than what it judges.
fn exact_sum(values: impl Iterator<Item = f64>) -> f64 {
    let (sum, lost) = values.fold((0.0, 0.0), |(sum, lost), value| {
        let next: f64 = sum + value;
        (next, lost + ((sum - (next - (next - sum))) + (value - (next - sum))))
    });
    sum + lost
}

/// `reference` gives, for each result of a row, the value, what the ulp is of, and the bound for `f32` and `f64`.
fn hold_rows(build: Build, keep: fn(DType, &[f64]) -> bool, reference: impl Fn(&[f64]) -> Vec<[f64; 3]>) {
    for dtype in FLOATS {
        let values: Vec<f64> = rows(dtype).chunks(ROW).filter(|row| keep(dtype, row)).flatten().copied().collect();
        let wanted: Vec<[f64; 3]> = values.chunks(ROW).flat_map(&reference).collect();
        for results in compute(dtype, &values, ROW, build) {
            assert_eq!(results.len(), wanted.len());
            for (at, (got, &[want, scale, bound])) in results.into_iter().zip(&wanted).enumerate() {
                let (error, bound) = (error(dtype, got, want, scale), if dtype.bytes() == 2 { 1.0 } else { bound });
                assert!(error <= bound, "{dtype}: result {at} is {got:e} for {want:e}, which is {error} ulp off");
            }
        }
    }
}

#[test]
fn softmax() {
    hold_rows(
        |x| x.softmax(-1),
        |_, _| true,
        |row| {
            let top = row.iter().copied().fold(f64::MIN, f64::max);
            let sum = exact_sum(row.iter().map(|x| (x - top).exp()));
            row.iter().map(|x| ((x - top).exp() / sum, top - x)).map(|(y, below)| [y, y, 16.0 + 3.0 * below]).collect()
        },
    );
}

fn normalised(row: &[f64], epsilon: f64, is_centred: bool) -> Vec<f64> {
    let unit = f64::from_bits(greatest_size(row).max(epsilon.sqrt()).max(f64::MIN_POSITIVE).to_bits() >> 52 << 52);
    let mut row: Vec<f64> = row.iter().map(|x| x / unit).collect();
    for _ in 0..2 * usize::from(is_centred) {
        let mean = exact_sum(row.iter().copied()) / ROW as f64;
        row.iter_mut().for_each(|x| *x -= mean);
    }
    let root = (exact_sum(row.iter().map(|x| x * x)) / ROW as f64).sqrt().hypot(epsilon.sqrt() / unit);
    row.iter().map(|x| x / root).collect()
}

#[test]
fn rms_norm() {
    for (build, epsilon) in [((|x| x.rms_norm(1e-12)) as Build, 1e-12), (|x| x.rms_norm(0.0), 0.0)] {
        hold_rows(build, |_, _| true, |row| normalised(row, epsilon, false).iter().map(|&y| [y, y, 16.0]).collect());
    }
}

#[test]
fn layer_norm() {
    let reference = |row: &[f64]| {
        let results = normalised(row, 1e-5, true);
        results.iter().map(|&y| [y, greatest_size(&results), 16.0]).collect()
    };
    hold_rows(|x| x.layer_norm(1e-5), |_, _| true, reference);
}

#[test]
fn sums_and_means() {
    let fits = |dtype: DType, row: &[f64]| {
        round(if dtype.bytes() == 2 { DType::F32 } else { dtype }, greatest_size(row) * ROW as f64 * 1.01).is_finite()
    };
    for (build, count) in [((|x| x.sum(&[-1])) as Build, 1.0), (|x| x.mean(&[-1]), ROW as f64)] {
        hold_rows(build, fits, |row| {
            vec![[exact_sum(row.iter().copied()) / count, exact_sum(row.iter().map(|x| x.abs())) / count, 16.0]]
        });
    }
}

#[test]
fn halves_multiply_and_add_in_f32() {
    let cases: [(Build, &[f64], f64); 5] = [
        (|x| x.sum(&[1]), &[1.0; 20480], 20480.0),
        (|x| x.sum(&[1]), &[[32768.0; 4096], [-32768.0; 4096]].concat(), 0.0),
        (|x| x.product(&[1]), &[1024.0, 1024.0, 1.0 / 1024.0, 1.0 / 2048.0], 0.5),
        (|x| x.matmul(x.abs().transpose(0, 1)), &[300.0, -300.0, 2.0], 4.0),
        (|x| x.unsqueeze(0).conv(x.abs().unsqueeze(0), Window::default()), &[300.0, -300.0, 2.0], 4.0),
    ];
    for (build, values, want) in cases {
        for dtype in [DType::F16, DType::BF16] {
            assert_eq!(compute(dtype, values, values.len(), build), [[want]; 2], "{dtype}");
        }
    }
}

#[test]
fn truths_are_counted_and_small_integers_averaged() {
    let builder = Builder::new("counts");
    let (x, at) = (builder.input("x", DType::U8, &[400]), builder.range(400));
    x.tensor().gt(0).sum(&[0]).output("count");
    builder.output("by_loop", DType::I32, &[]).store((), x.at([at]).gt(0).sum([at]));
    x.tensor().gt(0).mean(&[0]).output("share");
    x.tensor().mean(&[0]).output("mean");
    assert_eq!(builder.full(DType::BOOL, [1u64 << 31], true).sum(&[0]).dtype(), DType::I64);
    let mut instance = interpret(&builder);
    instance.write("x", &[200u8, 0, 201, 202].repeat(100)).unwrap();
    instance.run().unwrap();
    assert_eq!(["count", "by_loop"].map(|name| instance.read::<i32>(name).unwrap()), [[300]; 2]);
    assert_eq!(instance.read::<f32>("share").unwrap(), [0.75]);
    assert_eq!(instance.read::<u8>("mean").unwrap(), [150]);
    x.tensor().tanh().output("refused");
    assert_fails(builder.finish(), "tanh: it takes floats, not u8");
}
