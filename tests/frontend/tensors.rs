use uopc::frontend::{Builder, Tensor, Window};
use uopc::uop::{DType, Op};

use crate::{assert_fails, interpret};

/// 0, 1, 2, ... in this shape.
fn counting<'b>(builder: &'b Builder, shape: &[u64]) -> Tensor<'b> {
    builder.arange(shape.iter().product::<u64>()).cast(DType::F32).reshape(shape).to_buffer().tensor()
}

fn values(build: impl FnOnce(&Builder) -> Tensor<'_>) -> (Vec<u64>, Vec<f32>) {
    let builder = Builder::new("values");
    let shape = build(&builder).cast(DType::F32).output("out").shape();
    let mut instance = interpret(&builder);
    instance.run().unwrap();
    (shape, instance.read("out").unwrap())
}

#[track_caller]
fn assert_close(got: &[f32], want: &[f32]) {
    assert!(got.len() == want.len() && got.iter().zip(want).all(|(got, want)| (got - want).abs() < 1e-5), "{got:?}");
}

#[test]
fn products_follow_numpy() {
    let product = |left: &[u64], right: &[u64]| values(|b| counting(b, left).matmul(counting(b, right)));
    assert_eq!(product(&[2, 3], &[3, 2]), (vec![2, 2], vec![10.0, 13.0, 28.0, 40.0]));
    assert_eq!(product(&[3], &[3]), (vec![], vec![5.0]));
    assert_eq!(product(&[2, 3], &[3]), (vec![2], vec![5.0, 14.0]));
    assert_eq!(product(&[2], &[2, 2, 2]), (vec![2, 2], vec![2.0, 3.0, 6.0, 7.0]));
    assert_eq!(product(&[2, 1, 2], &[2, 2]), (vec![2, 1, 2], vec![2.0, 3.0, 6.0, 11.0]));
}

#[test]
fn a_convolution_matches_its_loops() {
    let (channels, side, outputs, size) = (4i64, 6i64, 6i64, 3i64);
    for (stride, padding, dilation, groups) in [(1, 0, 1, 1), (2, 1, 1, 2), (1, 2, 2, 2)] {
        let (own, places) = (channels / groups, (side + 2 * padding - dilation * (size - 1) - 1) / stride + 1);
        let window = Window::default().with_stride(stride as u32).with_padding(padding as u32);
        let window = window.with_dilation(dilation as u32).with_groups(groups as u32);
        let [input, filter] =
            [[1, channels, side, side], [outputs, own, size, size]].map(|shape| shape.map(|side| side as u64));
        let (shape, got) = values(|b| counting(b, &input).conv(counting(b, &filter), window));
        assert_eq!(shape, [1, outputs as u64, places as u64, places as u64]);
        for (position, got) in (0..).zip(got) {
            let (output, row, column) = (position / places / places, position / places % places, position % places);
            let term = |tap: i64| {
                let channel = output / (outputs / groups) * own + tap / size / size;
                let [y, x] = [(row, tap / size % size), (column, tap % size)]
                    .map(|(at, tap)| at * stride + tap * dilation - padding);
                let inside = (0..side).contains(&y) && (0..side).contains(&x);
                i64::from(inside) * ((channel * side + y) * side + x) * (output * own * size * size + tap)
            };
            assert_eq!(got, (0..own * size * size).map(term).sum::<i64>() as f32);
        }
    }
}

#[test]
fn a_convolution_is_one_affine_kernel() {
    let builder = Builder::new("conv");
    let [x, filter, bias] = [("x", &[2, 8, 9, 9][..]), ("filter", &[4, 8, 3, 3]), ("bias", &[4, 1, 1])]
        .map(|(name, shape)| builder.input(name, DType::F32, shape).tensor());
    (x.conv(filter, Window::default().with_stride(2).with_padding(1)) + bias).relu().output("y");
    let program = builder.finish().unwrap();
    let ops: Vec<Op> = program.graph().postorder(program.root()).into_iter().map(|id| program.graph().op(id)).collect();
    assert_eq!(program.steps().len(), 1);
    assert!(!ops.contains(&Op::FloorDiv) && !ops.contains(&Op::FloorMod));
}

#[test]
fn a_factor_is_stored_as_the_half_that_it_is() {
    let builder = Builder::new("twice");
    let x = builder.input("x", DType::F16, &[8, 8]).tensor();
    x.matmul(x).gelu().matmul(x).output("y");
    let program = builder.finish().unwrap();
    let dtypes: Vec<DType> = program.buffers().map(|buffer| program.graph().dtype(buffer)).collect();
    assert_eq!(dtypes, [DType::F16; 3]);
}

#[test]
fn helpers_give_known_values() {
    let window = Window::default().with_stride(2).with_padding(1);
    assert_eq!(values(|b| (-counting(b, &[3, 3]) - 1).max_pool(&[2, 2], window)).1, [-1.0, -2.0, -4.0, -5.0]);
    assert_close(&values(|b| (counting(b, &[3]) + 1000).softmax(0)).1, &[0.090031, 0.244728, 0.665241]);
    assert_close(
        &values(|b| counting(b, &[2, 3]).layer_norm(0.0)).1,
        &[-1.224745, 0.0, 1.224745, -1.224745, 0.0, 1.224745],
    );
    assert_close(&values(|b| (counting(b, &[2]) + 3).rms_norm(0.0)).1, &[0.848528, 1.131371]);
    assert_eq!(values(|b| (counting(b, &[2, 4]) - 1).minimum(5).abs().argmax(-1)).1, [3.0, 2.0]);
    assert_eq!(values(|b| b.full(DType::F16, [70000], 2).mean(&[0])).1, [2.0]);
    assert_eq!(values(|b| counting(b, &[2, 2]).concat(counting(b, &[2, 1]), 1)).1, [0.0, 1.0, 0.0, 2.0, 3.0, 1.0]);
    assert_eq!(values(|b| counting(b, &[2, 3]).gather(1, b.arange(3) * 2 - 2)).1, [0.0, 0.0, 2.0, 0.0, 3.0, 5.0]);
}

#[test]
fn sizes_follow_their_variables() {
    let builder = Builder::new("sizes");
    let n = builder.var("n", 1, 4);
    let rows = counting(&builder, &[5, 2]).slice(0, 0, 1 + n);
    let same = rows.reshape([-1]).reshape((n + 1, 2)) + counting(&builder, &[4, 1]).slice(0, 0, n).pad(0, 1, 0, 100);
    same.flip(0).mean(&[0]).output("mean");
    rows.index(0, n).output("last");
    let mut instance = interpret(&builder);
    for (n, mean, last) in [(1, [51.0, 52.0], [2.0, 3.0]), (3, [28.75, 29.75], [6.0, 7.0])] {
        instance.set_var("n", n).unwrap();
        instance.run().unwrap();
        assert_eq!([instance.read::<f32>("mean").unwrap(), instance.read("last").unwrap()], [mean, last]);
    }
}

#[test]
fn a_slice_that_leaves_its_tensor_touches_nothing_else() {
    let builder = Builder::new("outside");
    let (start, table) = (builder.var("start", 0, 3), builder.state("table", DType::F32, &[2, 3]));
    table.tensor().slice(1, start, 2).assign(7);
    counting(&builder, &[2, 3]).slice(1, start, 2).output("read");
    let mut instance = interpret(&builder);
    instance.set_var("start", 2).unwrap();
    instance.run().unwrap();
    assert_eq!(instance.read::<f32>("table").unwrap(), [0.0, 0.0, 7.0, 0.0, 0.0, 7.0]);
    assert_eq!(instance.read::<f32>("read").unwrap(), [2.0, 0.0, 5.0, 0.0]);
}

#[test]
fn a_loop_kernel_runs_among_tensors() {
    let (_, sums) = values(|builder| {
        let (x, sums) = ((counting(builder, &[4]) + 1).to_buffer(), builder.temp(DType::F32, &[4]));
        let [at, earlier] = builder.ranges([4, 4]);
        sums.store([at], x.at_if(earlier.le(at), [earlier]).sum([earlier]));
        sums.tensor() * 2
    });
    assert_eq!(sums, [2.0, 6.0, 12.0, 20.0]);
}

#[test]
fn a_long_chain_is_cut_into_kernels() {
    assert_eq!(values(|b| (0..60_000).fold(counting(b, &[2]), |x, _| x + 1)).1, [60_000.0, 60_001.0]);
}

#[test]
fn a_shape_error_names_the_op_and_both_shapes() {
    type Mistake = for<'b> fn(&'b Builder, Tensor<'b>) -> Tensor<'b>;
    let mistakes: [(Mistake, &str); 15] = [
        (|b, x| x + counting(b, &[2]), "add: shapes [2, 3] and [2] do not broadcast"),
        (|b, x| x * b.full(DType::F32, [b.var("n", 0, 4) + 1], 0), "mul: shapes [2, 3] and [n + 1] do not broadcast"),
        (|_, x| x.matmul(x), "matmul: shapes [2, 3] and [2, 3] do not multiply"),
        (|_, x| x.conv(x, Window::default()), "conv: shapes [2, 3] and [2, 3] do not convolve"),
        (|_, x| x.reshape([4, -1]), "reshape: shape [2, 3] cannot become [4, -1]"),
        (|_, x| x.expand([4, 3]), "expand: shape [2, 3] does not broadcast to [4, 3]"),
        (|_, x| x.slice(1, 2, 2), "slice: shape [2, 2] from [2] on axis 1 is outside shape [2, 3]"),
        (|_, x| x.concat(x.transpose(0, 1), 0), "concat: shapes [2, 3] and [3, 2] differ off axis 0"),
        (|_, x| x.unfold(0, 3, 1, 1), "unfold: a window of [3] does not fit axis 0 of [2, 3]"),
        (|_, x| x.sum(&[2]), "sum: shape [2, 3] has no axis 2"),
        (|_, x| x.permute(&[0, -2]), "permute: axis -2 of shape [2, 3] is named twice"),
        (|_, x| x.gather(0, x), "gather: the indices must be integers, not f32"),
        (|_, x| x + x.cast(DType::F16), "add<f32>(f32, f16): its operands must have one dtype"),
        (|b, x| x.slice(0, b.range(2), 1), "may depend only on variables and constants"),
        (|_, x| ((x + 1).assign(0), x).1, "only a view of a buffer can be written"),
    ];
    for (mistake, cause) in mistakes {
        let builder = Builder::new("mistake");
        // Nothing that follows a mistake may panic.
        let after = mistake(&builder, counting(&builder, &[2, 3]));
        after.conv(after, Window::default()).max_pool(&[2], Window::default()).softmax(0).argmax(5).output("out");
        assert_fails(builder.finish(), cause);
        assert_fails(builder.finish(), "tensors.rs:");
    }
}
