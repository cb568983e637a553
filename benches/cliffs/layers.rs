//! Everyday layers and their gradients, with random sizes, dtypes and spellings.

use std::cell::{Cell, RefCell};

use uopc::frontend::{Builder, Tensor, Window};
use uopc::uop::DType;

use crate::Draw;

struct Dice {
    builder: Builder,
    state: Cell<u64>,
    dtype: Cell<DType>,
    /// The shapes of its buffers so far.
    shapes: RefCell<Vec<String>>,
    operations: Cell<u64>,
    scale: u64,
}

type Layer = for<'b> fn(&'b Dice) -> Tensor<'b>;

const LAYERS: [(&str, Layer); 21] = [
    ("linear", linear),
    ("linear_gradient", linear_gradient),
    ("batched_product", batched_product),
    ("quantised", quantised),
    ("conv", conv),
    ("conv_transposed", conv_transposed),
    ("conv_gradient", conv_gradient),
    ("pool", pool),
    ("attention", attention),
    ("softmax", softmax),
    ("norm", norm),
    ("fold", fold),
    ("scan", scan),
    ("embedding", embedding),
    ("scatter", scatter),
    ("concat", concat),
    ("permute", permute),
    ("upsample", upsample),
    ("dropout", dropout),
    ("topk", topk),
    ("distance", distance),
];

pub(crate) fn draw(seed: u64, scale: u64) -> uopc::Result<Draw> {
    let (builder, shapes, operations) = (Builder::new("draw"), RefCell::default(), Cell::new(0));
    let dice = Dice { builder, state: seed.into(), dtype: DType::F32.into(), shapes, operations, scale };
    dice.dtype.set(dice.pick([DType::F32, DType::F32, DType::F32, DType::F16, DType::BF16]));
    let (kind, layer) = dice.pick(LAYERS);
    _ = layer(&dice).output("out");
    let name = format!("{seed} {kind} {} {}", dice.dtype.get(), dice.shapes.borrow().join(" "));
    Ok(Draw { name, program: dice.builder.finish()?, operations: dice.operations.get() })
}

impl Dice {
    /// SplitMix64.
    fn below(&self, end: u64) -> u64 {
        self.state.set(self.state.get().wrapping_add(0x9e37_79b9_7f4a_7c15));
        let mix = |bits: u64, shift: u32, odd: u64| (bits ^ (bits >> shift)).wrapping_mul(odd);
        mix(mix(mix(self.state.get(), 30, 0xbf58_476d_1ce4_e5b9), 27, 0x94d0_49bb_1331_11eb), 31, 1) % end
    }

    fn pick<T: Copy, const N: usize>(&self, choices: [T; N]) -> T {
        choices[self.below(N as u64) as usize]
    }

    fn flip(&self) -> bool {
        self.below(2) == 0
    }

    /// Even in its logarithm, and half of the time round.
    fn size(&self, least: u64, most: u64) -> u64 {
        let size = (least as f64 * (most as f64 / least as f64).powf(self.below(1000) as f64 / 999.0)) as u64;
        if self.flip() {
            size
        } else {
            (size >> size.ilog2().saturating_sub(1) << size.ilog2().saturating_sub(1)).max(least)
        }
    }

    /// A size that grows with the scale.
    fn many(&self, least: u64, most: u64) -> u64 {
        self.size(least * self.scale, most * self.scale)
    }

    /// A shape of about a million elements, times the scale.
    fn shape(&self, rank: usize) -> Vec<u64> {
        let (mut left, mut shape) = (self.many(1 << 18, 1 << 22), Vec::new());
        for _ in 1..rank {
            shape.push(self.size(2, (left / 2).clamp(2, 1 << (24 / rank))));
            left = (left / shape[shape.len() - 1]).max(2);
        }
        shape.insert(self.below(rank as u64) as usize, left);
        shape
    }

    fn image(&self) -> [u64; 4] {
        let side = self.size(7, 96);
        [self.many(1, 8), self.size(3, 4096 / side), side, side]
    }

    fn buffer(&self, dtype: DType, shape: &[u64], is_weight: bool) -> Tensor<'_> {
        let name = format!("x{}", self.shapes.borrow().len());
        self.shapes.borrow_mut().push(format!("{shape:?}"));
        if is_weight { self.builder.weight(&name, dtype, shape) } else { self.builder.input(&name, dtype, shape) }
            .tensor()
    }

    fn input(&self, shape: &[u64]) -> Tensor<'_> {
        self.buffer(self.dtype.get(), shape, false)
    }

    fn weight(&self, shape: &[u64]) -> Tensor<'_> {
        self.buffer(self.dtype.get(), shape, self.below(4) > 0)
    }

    /// A matrix that may be stored transposed.
    fn matrix(&self, rows: u64, columns: u64) -> Tensor<'_> {
        if self.flip() { self.weight(&[rows, columns]) } else { self.weight(&[columns, rows]).transpose(0, 1) }
    }

    fn indices(&self, shape: &[u64], below: u64) -> Tensor<'_> {
        (self.buffer(DType::U32, shape, false) * 2_654_435_761u32 % below).cast(DType::I32)
    }

    fn axis(&self, tensor: Tensor<'_>) -> isize {
        self.below(tensor.rank() as u64) as isize
    }

    /// Counts a result's sums of this many products each.
    fn count<'b>(&self, result: Tensor<'b>, depth: u64) -> Tensor<'b> {
        self.operations.set(self.operations.get() + 2 * depth * result.max_shape().iter().product::<u64>());
        result
    }

    fn activation<'b>(&self, x: Tensor<'b>) -> Tensor<'b> {
        match self.below(4) {
            0 => x.relu(),
            1 => x.gelu(),
            _ => x,
        }
    }
}

fn linear(dice: &Dice) -> Tensor<'_> {
    let (rows, depth, columns) = (dice.size(1, 512 * dice.scale), dice.size(16, 4096), dice.many(8, 2048));
    let x = dice.input(&if dice.flip() { vec![rows, depth] } else { vec![rows, 1, depth] });
    let y = dice.activation(dice.count(x.matmul(dice.matrix(depth, columns)), depth) + dice.weight(&[columns]));
    if dice.below(4) == 0 { (y * y).reshape([-1]).mean(&[0]) } else { y }
}

fn linear_gradient(dice: &Dice) -> Tensor<'_> {
    let (rows, inputs, outputs) = (dice.many(4, 4096), dice.size(8, 1024), dice.size(8, 1024));
    let upstream = dice.input(&[rows, outputs]);
    let upstream = if dice.flip() { dice.input(&[rows, outputs]).gt(0).select(upstream, 0) } else { upstream };
    dice.count(upstream.transpose(0, 1).matmul(dice.input(&[rows, inputs])), rows)
}

fn batched_product(dice: &Dice) -> Tensor<'_> {
    let [rows, depth, columns] = [1, 3, 1].map(|least| dice.size(least, 128));
    let batch = dice.many(1 << 18, 1 << 21).div_ceil(depth * (rows + columns) + rows * columns);
    let right = if dice.flip() {
        dice.input(&[batch, depth, columns])
    } else {
        dice.input(&[batch, columns, depth]).transpose(1, 2)
    };
    dice.count(dice.input(&[batch, rows, depth]).matmul(right), depth)
}

fn quantised(dice: &Dice) -> Tensor<'_> {
    let (rows, blocks, block, columns) =
        (dice.size(1, 128), dice.size(8, 64), dice.pick([32, 64, 128]), dice.many(64, 2048));
    let digits = if dice.flip() {
        dice.buffer(DType::I8, &[columns, blocks, block], true).cast(dice.dtype.get())
    } else {
        let bytes = dice.buffer(DType::U8, &[columns, blocks, block / 2], true);
        (bytes & 15).concat(bytes >> 4, 2).cast(dice.dtype.get()) - 8
    };
    let weights =
        (digits * dice.buffer(dice.dtype.get(), &[columns, blocks, 1], true)).reshape([columns, blocks * block]);
    dice.count(dice.input(&[rows, blocks * block]).matmul(weights.transpose(0, 1)), blocks * block)
}

fn conv(dice: &Dice) -> Tensor<'_> {
    let ([batch, channels, side, _], taps) = (dice.image(), dice.pick([1, 3, 3, 5]));
    let (groups, each, outputs) = match dice.below(4) {
        0 => (channels, 1, 1),
        1 => (4, channels.div_ceil(4), dice.size(4, 32)),
        _ => (1, channels, dice.size(8, 128)),
    };
    let x = dice.input(&[batch, groups * each, side, side]);
    let window =
        Window::default().with_stride(dice.pick([1, 1, 2])).with_padding(taps as u32 / 2).with_groups(groups as u32);
    let window = window.with_dilation(if taps == 3 { dice.pick([1, 1, 2]) } else { 1 });
    dice.activation(dice.count(x.conv(dice.weight(&[groups * outputs, each, taps, taps]), window), each * taps * taps))
}

fn conv_transposed(dice: &Dice) -> Tensor<'_> {
    let ([batch, channels, side, _], outputs, taps) = (dice.image(), dice.size(3, 64), dice.pick([2, 3, 4]));
    let spread = dice.input(&[batch, channels, side, 1, side, 1]).pad(3, 0, 1, 0).pad(5, 0, 1, 0);
    let weight = dice.weight(&[channels, outputs, taps, taps]).transpose(0, 1).flip(2).flip(3);
    let y = spread
        .reshape([batch, channels, 2 * side, 2 * side])
        .conv(weight, Window::default().with_padding(taps as u32 / 2));
    dice.count(y, channels * taps * taps / 4)
}

fn conv_gradient(dice: &Dice) -> Tensor<'_> {
    let (image @ [batch, _, side, _], outputs) = (dice.image(), dice.size(8, 128));
    let [x, upstream] = [image, [batch, outputs, side, side]].map(|shape| dice.input(&shape).transpose(0, 1));
    dice.count(x.conv(upstream, Window::default().with_padding(1)).transpose(0, 1), batch * side * side)
}

fn pool(dice: &Dice) -> Tensor<'_> {
    let (x, taps, stride) = (dice.input(&dice.image()), dice.pick([2, 3]), dice.pick([1, 2, 3]));
    if dice.flip() {
        return x.max_pool(&[taps, taps], Window::default().with_stride(stride).with_padding(dice.pick([0, 1])));
    }
    x.unfold(2, taps, stride, 1).unfold(3, taps, stride, 1).mean(&[-1, -2])
}

fn attention(dice: &Dice) -> Tensor<'_> {
    let (heads, keys, size) = (dice.many(1, 16), dice.size(32, 1024), dice.pick([32, 64, 80, 128]));
    let queries = dice.pick([1, keys, keys, keys.div_ceil(4)]);
    let [q, k, v] = [queries, keys, keys].map(|length| dice.input(&[heads, length, size]));
    let scores = dice.count(q.matmul(k.transpose(1, 2)), size) * (size as f64).powf(-0.5);
    let is_seen = dice.builder.arange(keys).le(dice.builder.arange(queries).unsqueeze(1) + (keys - queries));
    dice.count(if dice.flip() { is_seen.select(scores, f64::NEG_INFINITY) } else { scores }.softmax(-1).matmul(v), keys)
}

fn softmax(dice: &Dice) -> Tensor<'_> {
    let shape = dice.shape(dice.pick([2, 3]));
    let x = dice.input(&shape);
    let axis = dice.axis(x);
    if dice.flip() {
        return x.softmax(axis);
    }
    let upstream = dice.input(&shape);
    x * (upstream - (upstream * x).sum(&[axis]).unsqueeze(axis))
}

fn norm(dice: &Dice) -> Tensor<'_> {
    if dice.flip() {
        let shape = dice.shape(2);
        let x = dice.input(&shape);
        return if dice.flip() { x.layer_norm(1e-5) } else { x.rms_norm(1e-5) } * dice.weight(&shape[1..]);
    }
    let x = dice.input(&dice.image()).cast(DType::F32);
    let centred = x - x.mean(&[0, 2, 3]).reshape([-1, 1, 1]);
    (centred / ((centred * centred).mean(&[0, 2, 3]) + 1e-5).sqrt().reshape([-1, 1, 1])).cast(dice.dtype.get())
}

fn fold(dice: &Dice) -> Tensor<'_> {
    let x = dice.input(&dice.shape(dice.pick([2, 3, 4])));
    match dice.below(4) {
        0 => x.argmax(dice.axis(x)),
        1 => x.max(&[dice.axis(x)]),
        2 => (x * x).sum(&[0, -1]),
        _ => x.sum(&[dice.axis(x)]),
    }
}

fn scan(dice: &Dice) -> Tensor<'_> {
    let x = dice.input(&dice.shape(dice.pick([1, 2, 3])));
    let axis = dice.axis(x);
    match dice.below(3) {
        0 => x.flip(axis).cumsum(axis).flip(axis),
        1 => x.cummax(axis),
        _ => x.cumsum(axis),
    }
}

fn embedding(dice: &Dice) -> Tensor<'_> {
    let (words, width) = (dice.size(64, 4096), dice.size(4, 512));
    let tokens = dice.indices(&[dice.many(words, 16384)], words);
    if dice.flip() {
        dice.weight(&[words, width]).gather(0, tokens)
    } else {
        dice.input(&[width, words]).gather(1, tokens)
    }
}

fn scatter(dice: &Dice) -> Tensor<'_> {
    let (rows, width, updates) = (dice.size(16, 16384), dice.size(1, 256), dice.many(256, 16384));
    let (x, indices) = (dice.input(&[rows, width]), dice.indices(&[updates, dice.pick([1, 1, width])], rows));
    let updates = dice.input(&[updates, width]);
    if dice.flip() { x.scatter_add(0, indices, updates) } else { x.scatter(0, indices, updates) }
}

fn concat(dice: &Dice) -> Tensor<'_> {
    let (mut shape, parts) = (dice.shape(dice.pick([2, 3])), dice.size(2, 24));
    let (axis, is_even) = (dice.below(shape.len() as u64) as usize, dice.flip());
    let each = shape[axis].div_ceil(parts);
    let part = |_| {
        shape[axis] = if is_even { each } else { 1 + dice.below(2 * each) };
        dice.input(&shape)
    };
    (0..parts).map(part).reduce(|all, more| all.concat(more, axis as isize)).expect("there are two parts")
}

fn permute(dice: &Dice) -> Tensor<'_> {
    let x = dice.input(&dice.shape(dice.pick([2, 3, 4])));
    x.transpose(dice.axis(x), -1).transpose(0, dice.axis(x))
}

fn upsample(dice: &Dice) -> Tensor<'_> {
    let ([batch, channels, side, _], factor) = (dice.image(), dice.pick([2, 2, 3, 4]));
    let larger = match dice.flip() {
        true => dice.input(&[batch, channels, side, 1, side, 1]).expand([batch, channels, side, factor, side, factor]),
        false => dice.input(&[batch, channels, factor, factor, side, side]).permute(&[0, 1, 4, 2, 5, 3]),
    };
    larger.reshape([batch, channels, side * factor, side * factor])
}

fn dropout(dice: &Dice) -> Tensor<'_> {
    let shape = dice.shape(2);
    // Threefry has 20 rounds of an add, a rotation and an exclusive or, each of which takes the place of a multiply-add.
    dice.count(dice.builder.random_uniform(&shape[..], 7), 60).lt(0.9).select(dice.input(&shape) / 0.9, 0)
}

fn topk(dice: &Dice) -> Tensor<'_> {
    dice.input(&[dice.size(1, 64 * dice.scale), dice.size(4096, 131_072)]).topk(1, dice.size(1, 64)).0
}

fn distance(dice: &Dice) -> Tensor<'_> {
    let (points, centres, depth) = (dice.many(64, 4096), dice.size(8, 512), dice.size(3, 256));
    let difference = dice.input(&[points, 1, depth]) - dice.input(&[centres, depth]);
    let squares = dice.count((difference * difference).sum(&[2]), depth * 3 / 2);
    if dice.flip() { squares } else { (-squares).argmax(1) }
}
