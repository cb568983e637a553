//! Sorting and selection. Each element becomes a 64-bit key that also holds its position, so no two are equal, and both
//! are stable.

use super::Tensor;
use crate::error::ensure;
use crate::uop::tensor::Shape;
use crate::uop::{DType, Scalar};

/// Keys up to which each is ranked by comparing it with all others.
const RANKED: u64 = 320;
const MANY_COMPARISONS: u64 = 1 << 21;
/// Past this many, a search for the least of them is faster than selecting by blocks.
const MOST_SELECTED: u64 = 256;
/// Elements that fill a vector.
const SHORTEST_BLOCK: u64 = 16;
const LOW_WORD: i64 = u32::MAX as i64;

impl<'b> Tensor<'b> {
    /// Its elements in order along an axis, whose size must be constant. NaN counts as greatest.
    #[track_caller]
    pub fn sort(self, axis: isize, descending: bool) -> Self {
        self.take_along(axis, self.argsort(axis, descending))
    }

    /// The positions, as `i32`, that [`Tensor::sort`] takes its elements from. Equal elements keep their order.
    #[track_caller]
    pub fn argsort(self, axis: isize, descending: bool) -> Self {
        self.by_rows("argsort", axis, 0, |rows, length| {
            let mut order = None;
            for word in rows.ordered_words() {
                let word = order.map_or(word, |order| word.take_along(1, order));
                let keys = if descending { word } else { !word }.with_positions(length);
                let moved = keys.descending(length).held_positions();
                order = Some(order.map_or(moved, |order: Self| order.take_along(1, moved)));
            }
            order.unwrap_or(rows)
        })
    }

    /// The `k` greatest elements along an axis, from the greatest down, and their positions as `i32`. These are the first
    /// of a descending [`Tensor::sort`], but elements of at most 32 bits are found in linear time.
    #[track_caller]
    pub fn topk(self, axis: isize, k: u64) -> (Self, Self) {
        let positions = self.by_rows("topk", axis, k, |rows, length| match rows.dtype().bytes() <= 4 {
            true if (1..=MOST_SELECTED).contains(&k) => rows.selected(length, k),
            true if (1..=length / 2).contains(&k) => rows.searched(length, k),
            _ => rows.argsort(1, true).slice(1, 0, k),
        });
        (self.take_along(axis, positions), positions)
    }

    /// What `find` makes of this tensor as a matrix whose rows run along an axis of at least this size.
    #[track_caller]
    fn by_rows(self, what: &str, axis: isize, least: u64, find: impl FnOnce(Self, u64) -> Self) -> Self {
        let Some(at) = self.position(what, axis) else { return self };
        let mut length = None;
        _ = self.derive(what, |graph, sizes| {
            let fits = |size: &i128| (i128::from(least)..=1 << 30).contains(size);
            length = graph.const_int(sizes[at]).filter(fits).map(|size| size as u64);
            let shape = Shape(graph, sizes);
            ensure!(
                length.is_some(),
                Invalid,
                "axis {axis} of shape {shape} needs a constant size from {least} to 2^30"
            );
            Ok(self.id)
        });
        let Some(length) = length.filter(|&length| length > 0) else { return self.cast(DType::I32) };
        let mut sizes = self.transpose(axis, -1).shape();
        sizes.pop();
        let rows = sizes.iter().fold(self.builder.constant(DType::INDEX, 1), |rows, &size| rows * size);
        let found = find(self.transpose(axis, -1).reshape((rows, length)), length);
        sizes.push(found.size(1));
        found.cast(DType::I32).contiguous().reshape(sizes).transpose(axis, -1)
    }

    /// Signed 32-bit words that are ordered as the elements are, the least significant first.
    fn ordered_words(self) -> Vec<Self> {
        let signed = if self.dtype().bytes() == 8 { DType::I64 } else { DType::I32 };
        let greatest = if signed == DType::I64 { i64::MAX } else { i32::MAX.into() };
        let key = match self.dtype().scalar() {
            Scalar::U32 | Scalar::U64 => self.bitcast(signed) ^ !greatest,
            scalar if scalar.is_float() => {
                // Adding zero makes -0.0 equal to 0.0.
                let bits =
                    (self.cast(if signed == DType::I64 { DType::F64 } else { DType::F32 }) + 0.0).bitcast(signed);
                self.ne(self).select(greatest, bits.lt(0).select(bits ^ greatest, bits))
            }
            _ => self.cast(signed),
        };
        match signed {
            DType::I64 => vec![key.cast(DType::I32) ^ i32::MIN, (key >> 32).cast(DType::I32)],
            _ => vec![key],
        }
    }

    /// Keys of rows of words, of which the earlier is the greater where words are equal. All are above `i64::MIN`.
    fn with_positions(self, length: u64) -> Self {
        (self.cast(DType::I64) << 32) | (LOW_WORD - self.builder.arange(length).cast(DType::I64))
    }

    fn held_positions(self) -> Self {
        (LOW_WORD - (self & LOW_WORD)).cast(DType::I32)
    }

    /// Rows of keys from the greatest down, by a bitonic network.
    fn descending(self, length: u64) -> Self {
        let (rows, padded) = (self.size(0), length.next_power_of_two());
        let (mut keys, is_first) =
            (self.pad(1, 0, padded - length, i64::MIN), self.builder.arange(2).lt(1).along(2, 4));
        for merged in 0..padded.ilog2() {
            for distance in (0..=merged).rev().map(|power| 1u64 << power) {
                let pairs = keys.contiguous().reshape((rows, padded / distance / 2, 2, distance));
                // Two sorted runs meet from their far ends.
                let others = if distance == 1 << merged { pairs.flip(2).flip(3) } else { pairs.flip(2) };
                keys = (pairs.gt(others) ^ is_first).select(others, pairs).reshape((rows, padded));
            }
        }
        keys.slice(1, 0, length)
    }

    /// The positions of the `k` greatest elements in each row. Only those of the `k` best blocks become keys. Blocks are
    /// runs, so that an earlier one wins a tie as its elements would.
    fn selected(self, length: u64, k: u64) -> Self {
        let (rows, size) = (self.size(0), length.div_ceil(k).isqrt().next_multiple_of(SHORTEST_BLOCK));
        let (word, blocks) = (|tensor: Self| tensor.ordered_words()[0], length.div_ceil(size));
        if blocks < 2 * k {
            return word(self).with_positions(length).greatest(length, k);
        }
        let arange = self.builder.arange(size).cast(DType::I32);
        let words = word(self.pad(1, 0, blocks * size - length, 0));
        let words = self.builder.arange(blocks * size).lt(length).select(words, i32::MIN).reshape((rows, blocks, size));
        let best = words.max(&[2]).with_positions(blocks).greatest(blocks, k);
        let places = best.unsqueeze(2) * size + arange;
        let elements = self.unsqueeze(1).take_along(2, places);
        let keys = (word(elements).cast(DType::I64) << 32) | (LOW_WORD - places.cast(DType::I64));
        let keys =
            places.lt(length).select(keys, places.cast(DType::I64) + i64::MIN).reshape((rows, k * size)).contiguous();
        keys.take_along(1, keys.greatest(k * size, k)).held_positions()
    }

    /// Like [`Tensor::selected`]. The least of them is found bit by bit, and only those that reach it are sorted.
    fn searched(self, length: u64, k: u64) -> Self {
        let (rows, words) = (self.size(0), self.ordered_words()[0].contiguous());
        let mut least = self.builder.full(DType::I32, (rows, 1), i32::MIN);
        // As data, so that all steps are one kernel.
        let mut bit = self.builder.full(DType::U32, (rows, 1), 1u32 << 31).contiguous();
        for _ in 0..32 {
            let tried = (least ^ bit.bitcast(DType::I32)).contiguous();
            least = words.ge(tried).sum(&[1]).unsqueeze(1).ge(k).select(tried, least).contiguous();
            bit = (bit >> 1).contiguous();
        }
        // Those that tie with it follow the greater ones, for as long as there is room.
        let [above, ties] = [words.gt(least), words.eq(least)];
        let slots = above.select(above.cumsum(1), ties.select(ties.cumsum(1) + above.sum(&[1]).unsqueeze(1), 0)) - 1;
        let positions = self.builder.arange(length).cast(DType::I32).unsqueeze(0);
        let places =
            self.builder.full(DType::I32, (rows, k), 0).scatter_max(1, slots.contiguous(), positions).contiguous();
        let keys = words.take_along(1, places).with_positions(k);
        places.take_along(1, if k <= RANKED { keys.greatest(k, k) } else { keys.descending(k).held_positions() })
    }

    /// The positions of the `k` greatest keys in each row. They lie in the `k` blocks whose own greatest keys are greatest.
    fn greatest(self, length: u64, k: u64) -> Self {
        let (rows, arange) = (self.size(0), |count: u64| self.builder.arange(count).cast(DType::I32));
        // Another level takes more launches, which many rows repay.
        let are_many = self.max_shape()[0].saturating_mul(length.saturating_mul(length)) > MANY_COMPARISONS;
        if length <= if are_many { 4 * k } else { RANKED.max(8 * k) } {
            let keys = self.contiguous();
            let ranks = keys.unsqueeze(1).gt(keys.unsqueeze(2)).sum(&[2]).contiguous();
            return ranks.unsqueeze(1).eq(arange(k).unsqueeze(1)).select(arange(length), 0).sum(&[2]).contiguous();
        }
        let size = length.div_ceil(k).isqrt();
        let blocks = length.div_ceil(size);
        let keys = self.pad(1, 0, blocks * size - length, i64::MIN);
        let best = keys.reshape((rows, size, blocks)).max(&[1]).greatest(blocks, k);
        let places = (best.unsqueeze(1) + arange(size).unsqueeze(1) * blocks).reshape((rows, size * k)).contiguous();
        places.take_along(1, keys.take_along(1, places).contiguous().greatest(size * k, k))
    }
}
