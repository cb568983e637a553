//! The builder's joining, windows, resizing and attention, against values that are worked out by hand or in plain Rust.

use uopc::frontend::{Border, Builder, Interpolation, Tensor, Window};
use uopc::uop::DType;

use crate::{assert_fails, interpret};

type Build = for<'b> fn(&'b Builder, Tensor<'b>) -> Tensor<'b>;

/// What is built of 1, 2, 3, ... in this shape.
#[track_caller]
fn gives(shape: &[u64], build: Build, want_shape: &[u64], want: &[f32]) {
    let builder = Builder::new("layers");
    let counted = (builder.arange(shape.iter().product::<u64>()) + 1).cast(DType::F32).reshape(shape);
    let result = build(&builder, counted).cast(DType::F32).output("y");
    let mut instance = interpret(&builder);
    instance.run().unwrap();
    let got: Vec<f32> = instance.read("y").unwrap();
    assert_eq!(result.shape(), want_shape);
    assert!(got.len() == want.len() && got.iter().zip(want).all(|(got, want)| (got - want).abs() < 1e-5), "{got:?}");
}

#[test]
fn tensors_join_split_and_repeat() {
    gives(&[2], |b, x| b.stack(&[x, -x, x * 2], -1), &[2, 3], &[1., -1., 2., 2., -2., 4.]);
    gives(
        &[5],
        |b, x| b.concat(&x.split(0, [2, 0, 3]).into_iter().rev().collect::<Vec<_>>(), 0),
        &[5],
        &[3., 4., 5., 1., 2.],
    );
    gives(&[2], |_, x| x.tile(0, 2).repeat(0, 2), &[8], &[1., 1., 2., 2., 1., 1., 2., 2.]);
    gives(&[6], |_, x| x.unflatten(0, [2, -1, 1]).move_axis(0, -1).flatten(1, 2), &[3, 2], &[1., 4., 2., 5., 3., 6.]);
    gives(
        &[3],
        |b, x| x + b.vector(DType::F32, [10, 20, 40]) + x.positions(0).cast(DType::F32),
        &[3],
        &[11., 23., 45.],
    );
    gives(&[3], |_, x| x.pad_with(0, 2, 3, Border::Reflect), &[8], &[3., 2., 1., 2., 3., 2., 1., 2.]);
    gives(
        &[3],
        |_, x| x.pad_with(0, 2, 1, Border::Edge).pad_with(0, 1, 0, Border::Wrap),
        &[7],
        &[3., 1., 1., 1., 2., 3., 3.],
    );
}

#[test]
fn einsum_multiplies_sums_and_takes_diagonals() {
    gives(&[2, 2], |b, x| b.einsum("ij,jk,kl->li", &[x, x, x]), &[2, 2], &[37., 81., 54., 118.]);
    gives(&[2, 2, 2], |b, x| b.einsum("...ii", &[x]), &[2], &[5., 13.]);
    gives(&[2], |b, x| b.einsum("b , a", &[x, x * 10 + 1]), &[2, 2], &[11., 22., 21., 42.]);
}

#[test]
fn mistakes_are_named() {
    let builds: [(Build, &str); 5] = [
        (|b, x| b.einsum("i->i", &[x]), "\"i\" does not name 2 axes"),
        (|b, x| b.einsum("ij->k", &[x]), "one that no operand has"),
        (|b, _| b.einsum("", &[]), "1 terms, for 0 operands"),
        (|b, _| b.concat(&[], 0), "no tensors to join"),
        (|_, x| x.split(0, [1])[0], "do not add up"),
    ];
    for (build, cause) in builds {
        let builder = Builder::new("mistaken");
        _ = build(&builder, builder.input("x", DType::F32, &[2, 2]).tensor());
        assert_fails(builder.finish(), cause);
    }
}

#[test]
fn windows_move_along_each_axis_in_their_own_way() {
    gives(
        &[2, 3],
        |_, x| x.sum_pool(&[1, 2], Window::default().with_strides(&[1, 2]).with_paddings(&[[0, 0], [1, 0]])),
        &[2, 2],
        &[1., 5., 4., 11.],
    );
    gives(&[3], |_, x| x.average_pool(&[3], Window::default().with_padding(1)), &[3], &[1.5, 2., 2.5]);
    let spread: Build = |_, x| x.conv_transpose(x, Window::default().with_stride(2).with_paddings(&[[1, 0]]), &[1]);
    gives(&[1, 1, 3], spread, &[1, 1, 7], &[2., 5., 4., 9., 6., 9., 0.]);
}

#[test]
fn resizing_keeps_the_edges_in_place() {
    gives(&[2], |_, x| x.resize(0, 4, Interpolation::Linear), &[4], &[1., 1.25, 1.75, 2.]);
    gives(&[4], |_, x| x.resize(0, 2, Interpolation::Nearest), &[2], &[2., 4.]);
    // This cubic keeps a line straight, where it has four elements to go by.
    gives(&[6], |_, x| x.resize(0, 12, Interpolation::Cubic(-0.5)).slice(0, 4, 2), &[2], &[2.75, 3.25]);
}

#[test]
fn folds_and_scatters_have_their_other_kinds() {
    gives(&[2, 2], |_, x| (x - 3).abs().min(&[0]), &[2], &[0., 1.]);
    gives(&[4], |_, x| (x - 3).abs().argmin(0), &[], &[2.]);
    gives(&[2], |_, x| (x * 1000).log_sum_exp(&[0]), &[], &[2000.]);
    gives(&[2], |_, x| (x * 30).log_softmax(0).index(0, 1) * 30f64.exp(), &[], &[-1.]);
    gives(&[3], |b, x| x.scatter_mul(0, b.vector(DType::I32, [2, 0, 2]), x + 1), &[3], &[3., 2., 24.]);
    gives(&[3], |b, x| x.scatter_max(0, b.vector(DType::I32, [2, 0, 0]), x), &[3], &[3., 2., 3.]);
}

#[test]
fn attention_shares_keys_and_keeps_to_its_mask() {
    // Two heads of two queries each, over one head of two keys, which are the values too.
    let causal: Build = |_, x| {
        let keys = x.slice(1, 0, 1);
        x.attention(keys, keys, 0.5, Some(x.positions(2).squeeze(1).le(x.positions(2))))
    };
    let second = |query: f32| 1.0 + 1.0 / (1.0 + (-query / 2.0).exp());
    gives(&[1, 2, 2, 1], causal, &[1, 2, 2, 1], &[1., second(2.), 1., second(4.)]);
    gives(
        &[5],
        |b, x| x.rotate_pairs(b.vector(DType::F32, [0, 1]), b.vector(DType::F32, [1, 0]), false),
        &[5],
        &[-3., 2., 1., 4., 5.],
    );
    gives(
        &[4],
        |b, x| x.rotate_pairs(b.vector(DType::F32, [0, 1]), b.vector(DType::F32, [1, 0]), true),
        &[4],
        &[-2., 1., 3., 4.],
    );
}
