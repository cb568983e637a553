//! What the items of a warp do together, in a C-like language: shuffles and products of tiles.

use super::Intrinsic;
use super::c_like::Writer;
use crate::error::{Error, ErrorKind, Result};
use crate::uop::{DType, Scalar, Space};

fn unspelled(what: &str) -> Error {
    Error::new(ErrorKind::Unsupported, format!("the target lists {what}, but its dialect does not spell them"))
}

impl Writer<'_> {
    /// A scalar as item `item ^ mask` has it. It travels in words.
    pub fn shuffled(&mut self, scalar: Scalar, value: &str, mask: &str) -> Result<String> {
        let (dialect, prelude, bits) = (self.dialect, &mut self.prelude, scalar.to_int(false));
        let is_float = matches!(scalar, Scalar::F32 | Scalar::F64);
        let whole = if is_float { dialect.bitcast(prelude, scalar.into(), bits.into(), value) } else { value.into() };
        let mut moved = |part: &str| {
            let word = dialect.cast(bits, Scalar::U32, part);
            let other = dialect.intrinsic(prelude, Intrinsic::Shuffle, DType::U32, &[&word, mask]);
            other.map(|other| dialect.cast(Scalar::U32, bits, &other)).ok_or_else(|| unspelled("warps"))
        };
        let mut other = moved(&whole)?;
        if bits == Scalar::U64 {
            other = format!("({other} | {} << 32)", moved(&format!("({whole} >> 32)"))?);
        }
        Ok(match is_float {
            true => dialect.bitcast(prelude, bits.into(), scalar.into(), &other),
            false => dialect.cast(bits, scalar.to_int(scalar.is_int() && scalar.is_signed()), &other),
        })
    }

    /// The element of a tile at a position. `own` is the name of what the item flips in it, within the bits of `moving`.
    fn tile_element(&mut self, tile: u32, position: u64, own: &str, moving: u64) -> Result<String> {
        let (node, inputs) = (self.node_of(tile), self.kernel.nest.steps()[tile as usize].inputs());
        let [memory, start] = [0, 1].map(|input| self.mention(inputs[input]));
        if self.graph.space(node) != Some(Space::Registers) {
            return Ok(format!("{memory}[{start} + ({own} ^ {}) + {}]", position & moving, position & !moving));
        }
        let size = self.graph.size(self.graph.storage(node));
        let element = format!("{memory}[{}]", position % size);
        if moving == 0 && position < size {
            return Ok(element);
        }
        self.shuffled(self.graph.dtype(node).scalar(), &element, &format!("(({own} ^ {position}) / {size})"))
    }

    /// Writes a `tile.mma` as a block of the dialect's instructions, each on vectors of an item's elements.
    pub fn product(&mut self, position: usize) -> Result<()> {
        let (step, instruction) = (&self.kernel.nest.steps()[position], self.dialect.matrix_instruction());
        let product = instruction.and_then(|instruction| instruction.product(self.graph, step.node()));
        let (product, tiles) = (product.ok_or_else(|| unspelled("matrix units"))?, step.inputs());
        let (item, adds) = (self.dialect.item_index(), self.mention(tiles[3]));
        let mut lines = Vec::new();
        for (at, flips) in product.flips.iter().enumerate().skip(1) {
            let flips = flips.iter().zip(0..).filter(|&(&flip, _)| flip > 0);
            let terms: String = flips.map(|(flip, bit)| format!(" ^ ({item} >> {bit} & 1) * {flip}")).collect();
            lines.push(format!("const int own{at} = 0{terms};"));
        }
        let declare = |this: &mut Self, name: &str, at: usize, fragment: &[u64]| -> Result<String> {
            let (own, moving) = (format!("own{at}"), product.moving(at));
            let element = |&position: &u64| {
                let element = this.tile_element(tiles[at], position, &own, moving)?;
                Ok(if at == 0 { format!("({adds} ? {element} : 0.0f)") } else { element })
            };
            let lanes = fragment.iter().map(element).collect::<Result<Vec<_>>>()?;
            let dtype = this.dtype_of(tiles[at]).with_lanes(lanes.len() as u16);
            Ok(format!("{} {name} = {};", this.type_name(dtype), this.assemble(dtype, lanes)))
        };
        for (number, fragment) in product.sums.iter().enumerate() {
            lines.push(declare(self, &format!("sums{number}"), 0, fragment)?);
        }
        for (deep, [lefts, rights]) in product.steps.iter().enumerate() {
            for (row, fragment) in lefts.iter().enumerate() {
                lines.push(declare(self, &format!("left{deep}_{row}"), 1, fragment)?);
            }
            for (column, fragment) in rights.iter().enumerate() {
                let (right, dtype) =
                    (format!("right{deep}_{column}"), self.dtype_of(tiles[2]).with_lanes(fragment.len() as u16));
                lines.push(declare(self, &right, 2, fragment)?);
                for row in 0..lefts.len() {
                    let (sums, left) = (format!("sums{}", column * lefts.len() + row), format!("left{deep}_{row}"));
                    let sum =
                        self.dialect.intrinsic(&mut self.prelude, Intrinsic::Product, dtype, &[&sums, &left, &right]);
                    lines.push(format!("{sums} = {};", sum.ok_or_else(|| unspelled("matrix units"))?));
                }
            }
        }
        for (number, fragment) in product.sums.iter().enumerate() {
            for (&position, lane) in fragment.iter().zip(0..) {
                let sum = self.dialect.lane(&format!("sums{number}"), lane);
                lines.push(format!("{} = {sum};", self.tile_element(tiles[0], position, "0", 0)?));
            }
        }
        self.line(&["{"]);
        lines.iter().for_each(|line| self.line(&["  ", line]));
        self.line(&["}"]);
        Ok(())
    }
}
