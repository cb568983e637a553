//! `bitcast` between widths, and quantised blocks.

use uopc::frontend::{BlockFormat, Builder, Tensor};
use uopc::uop::DType;
use uopc::{Device, Instance};

use crate::assert_fails;

/// The shape of `out`, and an instance on each of two devices that has computed it from a weight of these bytes.
fn replay(
    dtype: DType,
    shape: &[u64],
    bytes: &[u8],
    build: impl for<'b> FnOnce(&'b Builder, Tensor<'b>) -> Tensor<'b>,
) -> (Vec<u64>, [Instance; 2]) {
    let builder = Builder::new("bits");
    let result = build(&builder, builder.weight("x", dtype, shape).tensor()).output("out").shape();
    let instances = ["interp", "cpu"].map(|device| {
        let compiled = Device::open(device).unwrap().compile(&builder.finish().unwrap()).unwrap();
        let mut instance = compiled.instantiate().unwrap();
        instance.write_bytes("x", bytes).and_then(|()| instance.run()).unwrap();
        instance
    });
    (result, instances)
}

#[test]
fn a_bitcast_keeps_the_bytes_and_resizes_the_last_axis() {
    // Sign bits are set in some, and no float among them is NaN.
    let bytes: Vec<u8> = (0..48).map(|at| at + (at % 3 % 2) * 128).collect();
    let dtypes = [DType::U8, DType::I8, DType::I16, DType::F16, DType::F32, DType::I64];
    for (from, to) in dtypes.into_iter().flat_map(|from| dtypes.map(|to| (from, to))) {
        let [given, wanted] = [from, to].map(|dtype| [3, 16 / dtype.bytes() as u64]);
        let (shape, instances) = replay(from, &given, &bytes, |_, x| x.bitcast(to));
        assert_eq!(shape, wanted);
        instances.iter().for_each(|instance| assert_eq!(instance.read_bytes("out").unwrap(), bytes, "{from} to {to}"));
    }
}

#[test]
fn a_bitcast_follows_views_and_variable_sizes() {
    let (_, instances) = replay(DType::U8, &[2, 2], &[1, 2, 3, 4], |_, x| x.transpose(0, 1).bitcast(DType::U16));
    instances.iter().for_each(|instance| assert_eq!(instance.read::<u16>("out").unwrap(), [0x0301, 0x0402]));

    let builder = Builder::new("variable");
    let bytes = builder.input("x", DType::U8, &[6]).tensor().slice(0, 0, builder.var("n", 1, 3) * 2);
    bytes.bitcast(DType::U16).sum(&[0]).output("out");
    let mut instance = crate::interpret(&builder);
    instance.write("x", &[1u8, 2, 3, 4, 5, 6]).and_then(|()| instance.set_var("n", 2)).unwrap();
    instance.run().unwrap();
    assert_eq!(instance.read::<u16>("out").unwrap(), [0x0201 + 0x0403]);
}

#[test]
fn bytes_that_do_not_fit_are_refused() {
    let refuse = |dtype, shape: &[u64], build: fn(Tensor<'_>) -> Tensor<'_>, cause| {
        let builder = Builder::new("wrong");
        build(builder.input("x", dtype, shape).tensor()).output("out");
        assert_fails(builder.finish().map(drop), cause);
    };
    refuse(DType::U8, &[4, 6], |x| x.bitcast(DType::F32), "the rows of u8[4, 6] are not whole elements of f32");
    refuse(DType::F32, &[], |x| x.bitcast(DType::U8), "f32 needs an axis");
    refuse(DType::BOOL, &[4], |x| x.bitcast(DType::U32), "bool cannot become u32");
    refuse(DType::U8, &[18, 2], |x| x.unpack(BlockFormat::Q4_0), "not whole Q4_0 blocks, of 18 u8 each");
    refuse(DType::I8, &[34], |x| x.unpack(BlockFormat::Q8_0), "the rows of i8[34] are not whole Q8_0 blocks");
    refuse(DType::U8, &[], |x| x.unpack(BlockFormat::Q6_K), "not whole Q6_K blocks");
    refuse(DType::U8, &[2, 20], |x| x.cast(DType::F32).matmul_quantised(x, BlockFormat::Q4_0), "not whole Q4_0 blocks");
    refuse(DType::U8, &[2, 18], |x| x.cast(DType::F32).matmul_quantised(x, BlockFormat::Q4_0), "[2, 18]");
    refuse(DType::F32, &[2, 4], |x| x.matmul_scaled(x, x), "floats and integers");
    refuse(DType::F32, &[2, 4], |x| x.matmul_scaled(x.cast(DType::I8), x), "digits with more axes");
}

/// Checks a block that is zeros but for `fields`, each at its byte. Its elements are those of `runs`, each repeated
/// equally often, but for `others`.
#[track_caller]
fn assert_unpacks(format: BlockFormat, fields: &[(usize, &[u8])], runs: &[f32], others: &[(usize, f32)]) {
    let (bytes, elements) = (format.bytes() as usize, format.elements() as usize);
    // It is the second of a row, after one of zeros.
    let (mut row, mut wanted) = (vec![0; 2 * bytes], vec![0.0; elements]);
    fields.iter().for_each(|(start, field)| row[bytes + start..][..field.len()].copy_from_slice(field));
    wanted.extend((0..elements).map(|at| runs[at * runs.len() / elements]));
    others.iter().for_each(|&(at, value)| wanted[elements + at] = value);
    for instance in replay(DType::U8, &[row.len() as u64], &row, |_, x| x.unpack(format)).1 {
        assert_eq!(instance.read::<f32>("out").unwrap(), wanted, "{format}");
    }
}

/// As `f16`.
const HALF: &[u8] = &[0, 0x38];
const TWO: &[u8] = &[0, 0x40];

#[test]
fn blocks_of_32_unpack() {
    let elements = [(0, -2.5), (15, 1.0), (16, 3.5), (31, 0.5)];
    assert_unpacks(BlockFormat::Q4_0, &[(0, HALF), (2, &[0xf3]), (17, &[0x9a])], &[-4.0], &elements);
    let elements = [(0, 3.5), (15, 7.0), (16, 9.5), (31, 6.5)];
    assert_unpacks(BlockFormat::Q4_1, &[(0, HALF), (2, TWO), (4, &[0xf3]), (19, &[0x9a])], &[2.0], &elements);
    let elements = [(0, -6.5), (1, 0.0), (16, 7.5), (31, 0.0)];
    assert_unpacks(BlockFormat::Q5_0, &[(0, HALF), (2, &[2, 0, 1, 0x80, 0xf3])], &[-8.0], &elements);
    let elements = [(0, 3.5), (1, 10.0), (16, 17.5), (31, 10.0)];
    assert_unpacks(BlockFormat::Q5_1, &[(0, HALF), (2, TWO), (4, &[2, 0, 1, 0x80, 0xf3])], &[2.0], &elements);
    let elements = [(0, -256.0), (1, 254.0), (31, -2.0)];
    assert_unpacks(BlockFormat::Q8_0, &[(0, TWO), (2, &[0x80, 0x7f]), (33, &[0xff])], &[0.0], &elements);
}

#[test]
fn blocks_of_256_with_offsets_unpack() {
    // The scales are 1, 2, 3, 4, 9, 26, 43 and 60 halves. The offsets are 5, 6, 7, 40, 49, 34, 19 and 4 twos.
    let head = &[HALF, TWO, &[0x01, 0x42, 0x83, 0xc4, 0xc5, 0x86, 0x47, 0x28, 0x19, 0x2a, 0x3b, 0x4c]].concat();
    let runs = [-10.0, -12.0, -14.0, -80.0, -98.0, -68.0, -38.0, -8.0];
    assert_unpacks(
        BlockFormat::Q4_K,
        &[(0, head), (16, &[0x21]), (49, &[0x43]), (82, &[0x65]), (143, &[0xf7])],
        &runs,
        &[(0, -9.5), (32, -10.0), (65, -9.5), (97, -72.0), (130, -75.5), (162, 10.0), (223, 112.5), (255, 442.0)],
    );
    assert_unpacks(
        BlockFormat::Q5_K,
        &[(0, head), (16, &[0x02]), (47, &[0x90, 0x21]), (175, &[0xf7])],
        &runs,
        &[(0, -9.5), (32, 6.0), (159, -26.0), (223, 112.5), (255, 922.0)],
    );
}

#[test]
fn blocks_of_six_bits_unpack() {
    let scales = [1i8, 2, 3, 4, 5, 6, 7, 8, -1, -2, -3, -4, -5, -6, -7, -8];
    let bytes = scales.map(|scale| scale as u8);
    assert_unpacks(
        BlockFormat::Q6_K,
        &[(0, &[0x21]), (32, &[0x43]), (127, &[0xf5, 0b11_10_01_00]), (191, &[0xc0]), (192, &bytes), (208, HALF)],
        &scales.map(|scale| f32::from(scale) * -16.0),
        &[(0, -15.5), (32, -19.5), (64, 5.0), (96, 70.0), (191, 54.0), (255, -124.0)],
    );
}

/// A matrix of blocks: the shape of its bytes, those bytes, and the elements that they unpack to.
fn some_blocks(format: BlockFormat, [rows, columns]: [u64; 2]) -> ([u64; 2], Vec<u8>, Vec<f32>) {
    let shape = [rows, columns / format.elements() * format.bytes()];
    // Without bit 6 of its high byte, a half is less than 2.
    let byte = |at: u64| ((at * at * 2_654_435_761) >> 13) as u8 & if at % 2 == 1 { 0xbf } else { 0xff };
    let bytes: Vec<u8> = (0..shape[0] * shape[1]).map(byte).collect();
    let elements = replay(DType::U8, &shape, &bytes, |_, w| w.unpack(format)).1[0].read::<f32>("out").unwrap();
    (shape, bytes, elements)
}

#[test]
fn a_product_with_blocks_is_that_with_their_elements() {
    for format in [BlockFormat::Q4_0, BlockFormat::Q8_0, BlockFormat::Q4_K, BlockFormat::Q6_K] {
        let (shape, bytes, elements) = some_blocks(format, [24, 512]);
        for rows in [1, 9] {
            let (_, [_, cpu]) = replay(DType::U8, &shape, &bytes, |builder, w| {
                let x = (builder.arange(rows * 512) % 7).cast(DType::F32).reshape((rows, 512)).contiguous();
                x.matmul(w.unpack(format).transpose(0, 1))
            });
            for (at, got) in cpu.read::<f32>("out").unwrap().into_iter().enumerate() {
                let terms = (0..512).map(|k| ((at / 24 * 512 + k) % 7) as f32 * elements[at % 24 * 512 + k]);
                let (sum, size) = (terms.clone().sum::<f32>(), terms.map(f32::abs).sum::<f32>());
                assert!((got - sum).abs() <= size * 1e-5, "{format}, {rows} rows, at {at}: {got} for {sum}");
            }
        }
    }
}

#[test]
fn a_quantised_product_rounds_its_rows_by_half_a_step_at_most() {
    for format in [BlockFormat::Q4_0, BlockFormat::Q5_0, BlockFormat::Q8_0, BlockFormat::Q4_K] {
        let (shape, bytes, elements) = some_blocks(format, [22, 256]);
        // Blocks have sizes of their own, and every fourth is zeros.
        let value = |at: usize| ((at * 37 % 101) as f32 - 50.0) * (at / 32 % 4) as f32;
        let rounded = |at: usize| {
            let step = (0..32).map(|own| value(at / 32 * 32 + own).abs()).fold(1e-30, f32::max) / 127.0;
            if format == BlockFormat::Q4_K { value(at) } else { (value(at) / step).round_ties_even() * step }
        };
        for rows in [1, 3, 19] {
            let (sides, instances) = replay(DType::U8, &shape, &bytes, |builder, w| {
                let at = builder.arange(rows * 256).cast(DType::I32);
                let x = ((at * 37 % 101 - 50) * ((at >> 5) & 3)).cast(DType::F32);
                x.reshape((rows, 256)).contiguous().matmul_quantised(w, format)
            });
            assert_eq!(sides, [rows, 22]);
            for (at, got) in instances.iter().flat_map(|own| own.read::<f32>("out").unwrap().into_iter().enumerate()) {
                let terms = (0..256).map(|k| rounded(at / 22 * 256 + k) * elements[at % 22 * 256 + k]);
                let (sum, size) = (terms.clone().sum::<f32>(), terms.map(f32::abs).sum::<f32>());
                assert!((got - sum).abs() <= size * 1e-5, "{format}, {rows} rows, at {at}: {got} for {sum}");
            }
        }
    }
}

#[test]
fn a_quantised_product_of_what_is_not_finite_is_nan() {
    for value in [f64::NAN, f64::INFINITY] {
        let (_, instances) = replay(DType::U8, &[5, 34], &[0x21; 170], |builder, w| {
            let x = builder.arange(32).eq(7).select(builder.full(DType::F32, (), value), 1);
            x.matmul_quantised(w, BlockFormat::Q8_0)
        });
        assert!(instances.iter().flat_map(|own| own.read::<f32>("out").unwrap()).all(f32::is_nan));
    }
}
