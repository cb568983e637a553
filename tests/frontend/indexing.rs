//! Scans, scatters, sorts and random numbers, against plain Rust, on the evaluator and as lowered for the host.

use uopc::Device;
use uopc::frontend::{Builder, Tensor, Window};
use uopc::uop::DType;

use crate::assert_fails;

/// Small integers with many ties.
fn numbers(count: usize, below: u32, seed: u32) -> Vec<f32> {
    (0..count as u32).map(|at| ((at + seed).wrapping_mul(2_654_435_761) >> 9) % below).map(|n| n as f32 - 2.0).collect()
}

/// The result on both devices, which must agree bit for bit.
fn run(inputs: &[(&[u64], &[f32])], build: impl for<'b> Fn(&'b Builder, &[Tensor<'b>]) -> Tensor<'b>) -> Vec<f32> {
    let builder = Builder::new("indexing");
    let declare =
        |(at, (shape, _)): (usize, &(&[u64], _))| builder.input(&format!("x{at}"), DType::F32, shape).tensor();
    let tensors: Vec<Tensor> = inputs.iter().enumerate().map(declare).collect();
    _ = build(&builder, &tensors).cast(DType::F32).output("out");
    let [plain, lowered] = ["interp", "cpu"].map(|device| {
        let mut instance =
            Device::open(device).unwrap().compile(&builder.finish().unwrap()).unwrap().instantiate().unwrap();
        inputs.iter().enumerate().for_each(|(at, (_, values))| instance.write(&format!("x{at}"), values).unwrap());
        instance.run().unwrap();
        instance.read::<f32>("out").unwrap()
    });
    assert!(plain.iter().zip(&lowered).all(|(a, b)| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan())));
    lowered
}

#[test]
fn scans_run_along_any_axis() {
    let (shape, x) = ([3, 301, 9], numbers(3 * 301 * 9, 7, 0));
    for (axis, stride) in [(1, 9), (-1, 1)] {
        let length = shape[(axis + 3) as usize % 3] as usize;
        let scanned = |fold: fn(f32, f32) -> f32| {
            let mut all = x.clone();
            (0..all.len())
                .filter(|at| at / stride % length > 0)
                .for_each(|at| all[at] = fold(all[at - stride], all[at]));
            all
        };
        assert_eq!(run(&[(&shape, &x)], |_, x| x[0].cumsum(axis)), scanned(|a, b| a + b));
        assert_eq!(run(&[(&shape, &x)], |_, x| x[0].cummax(axis)), scanned(f32::max));
    }
    assert_eq!(run(&[(&[4], &[1.0, 2.0, 3.0, 4.0])], |_, x| x[0].cumprod(0)), [1.0, 2.0, 6.0, 24.0]);
    assert_eq!(run(&[(&[3], &[1.0, -1.0, 1.0])], |_, x| x[0].gt(0).cumsum(0)), [1.0, 1.0, 2.0]);
}

#[test]
fn scatters_take_rows_or_elements_and_skip_indices_outside() {
    let (rows, width, count) = (70, 9, 100);
    let (x, updates) = (numbers(rows * width, 9, 1), numbers(count * width, 9, 2));
    for own in [1, width] {
        let indices = numbers(count * own, 75, 3);
        let expected = |fold: fn(f32, f32) -> f32| {
            let mut all = x.clone();
            for (at, &update) in updates.iter().enumerate() {
                let row = indices[at / width * own + at % own];
                if let Some(element) = all.get_mut(row as usize * width + at % width).filter(|_| row >= 0.0) {
                    *element = fold(*element, update);
                }
            }
            all
        };
        let inputs: [(&[u64], &[f32]); 3] = [(&[70, 9], &x), (&[100, own as u64], &indices), (&[100, 9], &updates)];
        assert_eq!(run(&inputs, |_, x| x[0].scatter_add(0, x[1].cast(DType::I32), x[2])), expected(|a, b| a + b));
        assert_eq!(run(&inputs, |_, x| x[0].scatter(0, x[1].cast(DType::I32), x[2])), expected(|_, b| b));
    }
    let inputs: [(&[u64], &[f32]); 2] = [(&[2, 2], &[1.0, 2.0, 3.0, 4.0]), (&[2, 2], &[1.0, 2.0, -1.0, 0.0])];
    assert_eq!(run(&inputs, |_, x| x[0].take_along(1, x[1].cast(DType::I32))), [2.0, 0.0, 0.0, 3.0]);
}

fn order(row: &[f32], descending: bool) -> Vec<f32> {
    let mut all: Vec<usize> = (0..row.len()).collect();
    let key = |at: usize| if row[at].is_nan() { f32::NAN } else { row[at] + 0.0 };
    all.sort_by(|&a, &b| if descending { key(b).total_cmp(&key(a)) } else { key(a).total_cmp(&key(b)) });
    all.into_iter().map(|at| at as f32).collect()
}

#[test]
fn a_gather_along_an_inner_axis_is_stored_in_its_own_order() {
    let builder = Builder::new("gathers");
    let [x, at] = [("x", DType::F32, &[6, 5][..]), ("at", DType::I32, &[7])]
        .map(|(name, dtype, shape)| builder.input(name, dtype, shape).tensor());
    _ = x.gather(1, at).gather(0, at).output("out");
    let text = builder.finish().unwrap().to_string();
    assert!(text.contains("f32[6, 7]") && !text.contains("f32[7, 6]"), "{text}");
}

#[test]
fn a_pooling_names_the_first_greatest_element_of_each_window() {
    let x = [f32::NEG_INFINITY, f32::NEG_INFINITY, 3.0, 3.0, 1.0, f32::NAN, 9.0];
    let window = uopc::frontend::Window::default().with_padding(1);
    let found = run(&[(&[7], &x)], |_, x| x[0].max_pool_labels(&[3], window, x[0].positions(0)));
    assert_eq!(found, [0.0, 2.0, 2.0, 2.0, 5.0, 5.0, 5.0]);
}

#[test]
fn building_goes_on_after_a_mistake_is_taken() {
    let (builder, other) = (Builder::new("own"), Builder::new("other"));
    let x = builder.arange(3).detach();
    _ = builder.tensor_of(x).reshape([2]);
    assert!(builder.take_mistake().unwrap_err().message().contains("cannot become"));
    _ = builder.tensor_of(x).output("out");
    assert_eq!(builder.finish().unwrap().steps().len(), 1);
    _ = other.tensor_of(x);
    assert!(other.take_mistake().unwrap_err().message().contains("did not make it"));
}

#[test]
fn sorts_are_stable_and_put_nan_last() {
    let mut x = numbers(2 * 37, 11, 4);
    x[..5].copy_from_slice(&[-f32::NAN, -0.0, f32::INFINITY, f32::NEG_INFINITY, 0.0]);
    for (dtype, descending) in [(DType::F32, false), (DType::F64, true), (DType::F16, true)] {
        let want: Vec<f32> = x.chunks(37).flat_map(|row| order(row, descending)).collect();
        assert_eq!(run(&[(&[2, 37], &x)], |_, x| x[0].cast(dtype).argsort(-1, descending)), want);
    }
    let inputs: [(&[u64], &[f32]); 1] = [(&[3, 2], &[3e9, 0.0, 1.0, 5.0, 2.0, 4.0])];
    assert_eq!(run(&inputs, |_, x| x[0].cast(DType::U32).sort(0, false)), [1.0, 0.0, 2.0, 4.0, 3e9, 5.0]);
}

#[test]
fn topk_is_the_start_of_a_sort() {
    for (length, k) in [(5, 5), (5003, 1), (5003, 7), (700, 40), (1300, 40), (700, 300), (800, 400)] {
        let x = numbers(2 * length, 1000, 5);
        let want: Vec<f32> = x.chunks(length).flat_map(|row| order(row, true)[..k].to_vec()).collect();
        let values: Vec<f32> =
            want.iter().enumerate().map(|(at, &place)| x[at / k * length + place as usize]).collect();
        assert_eq!(run(&[(&[2, length as u64], &x)], |_, x| x[0].topk(1, k as u64).1), want);
        assert_eq!(run(&[(&[2, length as u64], &x)], |_, x| x[0].topk(1, k as u64).0), values);
    }
}

#[test]
fn random_bits_are_threefry_and_the_distributions_have_their_moments() {
    // The first known answer of Threefry-2x32-20, for a key and a counter of zeros.
    assert_eq!(run(&[], |b, _| b.random_bits([1], 0).eq(0x6b20_0159)), [1.0]);
    let uniform = run(&[], |b, _| b.random_uniform([100, 200], 1));
    assert_ne!(uniform, run(&[], |b, _| b.random_uniform([100, 200], 1u64 << 32 | 1)));
    let moment = |all: &[f32], power: i32| all.iter().map(|x| x.powi(power)).sum::<f32>() / all.len() as f32;
    assert!(uniform.iter().all(|x| (0.0..1.0).contains(x)) && (moment(&uniform, 2) - 1.0 / 3.0).abs() < 0.01);
    let normal = run(&[], |b, _| (b.random_normal([20_000], 2) * 4.0 + 100.5).trunc() * 0.25 - 25.0);
    assert!(
        moment(&normal, 1).abs() < 0.03
            && (moment(&normal, 2) - 1.0).abs() < 0.04
            && (moment(&normal, 4) - 3.0).abs() < 0.3
    );
}

#[test]
fn a_product_of_bytes_can_sum_in_words() {
    let inputs: [(&[u64], &[f32]); 1] = [(&[2], &[100.0, 120.0])];
    assert_eq!(run(&inputs, |_, x| x[0].cast(DType::I8).matmul_as(x[0].cast(DType::U8), DType::I32)), [24400.0]);
}

#[test]
fn mistakes_name_their_cause() {
    let fails = |cause: &str, build: for<'b> fn(&'b Builder, Tensor<'b>) -> Tensor<'b>| {
        let builder = Builder::new("wrong");
        _ = build(&builder, builder.input("x", DType::F32, &[4, 3]).tensor()).output("out");
        assert_fails(builder.finish(), cause);
    };
    fails("cumsum: shape [4, 3] has no axis 2", |_, x| x.cumsum(2));
    fails("must be integers", |_, x| x.scatter(0, x, x));
    fails("do not have the rank", |b, x| x.scatter_add(0, b.arange(4), x));
    fails("needs a constant size from 4", |_, x| x.topk(1, 4).0);
    fails("needs a constant size", |b, x| x.slice(0, 0, b.var("n", 1, 4)).sort(0, false));
}

#[test]
fn ties_for_the_last_of_many_places_go_to_the_earliest() {
    let x = numbers(700, 3, 1);
    assert_eq!(run(&[(&[700], &x)], |_, x| x[0].topk(0, 300).1), order(&x, true)[..300]);
}

#[test]
fn large_poolings_equal_the_folds_of_their_windows() {
    let x = numbers(2 * 13 * 17, 100, 4);
    let (inputs, window) = ([(&[2, 13, 17][..], &x[..])], Window::default().with_strides(&[2, 1]).with_padding(2));
    let whole = run(&inputs, |_, x| x[0].windows(&[5, 7], window, f64::NEG_INFINITY).max(&[-2, -1]));
    assert_eq!(run(&inputs, |_, x| x[0].max_pool(&[5, 7], window)), whole);
    let whole = run(&inputs, |_, x| x[0].windows(&[5, 7], window, 0).sum(&[-2, -1]));
    assert_eq!(run(&inputs, |_, x| x[0].sum_pool(&[5, 7], window)), whole);
}
