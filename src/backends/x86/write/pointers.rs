//! Address modes. What does not change in a loop is summed before it, once for all accesses that share it.

use std::fmt;

use smallvec::SmallVec;

use super::{Place, Register, Writer, emit};

/// `base + index * scale + offset`. No base is the frame.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Pointer {
    base: Option<Register>,
    index: Option<(Register, u8)>,
    offset: i32,
}

impl Pointer {
    /// With an offset of whole cache lines.
    pub fn by_lines(self) -> Self {
        Self { offset: self.offset & -(super::LINE_BYTES as i32), ..self }
    }

    pub fn at(base: Register) -> Self {
        Self { base: Some(base), index: None, offset: 0 }
    }

    pub fn in_frame(offset: i32) -> Self {
        Self { base: None, index: None, offset }
    }
}

impl fmt::Display for Pointer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.base {
            Some(base) => write!(f, "[{base}")?,
            None => f.write_str("[frame")?,
        }
        if let Some((index, scale)) = self.index {
            write!(f, " + {index}*{scale}")?;
        }
        write!(f, " + {}]", self.offset)
    }
}

impl Writer<'_> {
    /// Where an address step points to in a buffer.
    pub fn pointer(&mut self, memory: u32, address: u32) -> Pointer {
        let Place::Buffer(mut pointer) = self.places[memory as usize] else { return Pointer::in_frame(0) };
        let (steps, width) = (self.steps, self.dtype(memory).bytes() as i64);
        let bytes = |step: u32| (self.bits(step).unwrap_or(0) as i64).wrapping_mul(width);
        // The first input of each sum is the one before it, and of the first the constant.
        let first_input = |&step: &u32| steps[step as usize].inputs().first().copied();
        let sums: SmallVec<[u32; 4]> = std::iter::successors(Some(address), first_input).collect();
        let (mut offset, mut terms) =
            (bytes(sums[sums.len() - 1]).wrapping_add(pointer.offset.into()), SmallVec::<[_; 8]>::new());
        let pairs = sums.iter().rev().skip(1).flat_map(|&sum| steps[sum as usize].inputs()[1..].chunks(2));
        for (term, factor) in pairs.map(|pair| (pair[0], bytes(pair[1]))) {
            match self.places[term as usize] {
                Place::Point(point) => offset = offset.wrapping_add(factor.wrapping_mul(point.into())),
                _ if factor == 0 => {}
                _ => terms.push((self.depths[term as usize], term, factor)),
            }
        }
        // A loop's counter is the earliest of its steps, and goes last to stay the index.
        terms.sort_unstable_by_key(|&(depth, term, _)| (depth, std::cmp::Reverse(term)));
        for (position, &(depth, term, factor)) in terms.iter().enumerate() {
            pointer.index = Some(self.scaled(term, factor));
            if position + 1 < terms.len() || depth < self.depth() {
                pointer = Pointer::at(self.sum(pointer, depth));
            }
        }
        match i32::try_from(offset) {
            Ok(offset) => Pointer { offset, ..pointer },
            Err(_) => {
                let (near, far) = (self.fresh(b'q'), self.fresh(b'q'));
                emit!(self, "lea {near}, {}\nmov {far}, {offset}", Pointer { offset: 0, ..pointer });
                Pointer { index: Some((far, 1)), ..Pointer::at(near) }
            }
        }
    }

    /// The elements of a buffer at the offsets in a vector.
    pub fn scattered(&self, memory: u32, offsets: Register) -> Pointer {
        let Place::Buffer(start) = self.places[memory as usize] else { return Pointer::in_frame(0) };
        Pointer { index: Some((offsets, self.dtype(memory).bytes() as u8)), ..start }
    }

    /// A register and a scale whose product is `term * factor`.
    fn scaled(&mut self, term: u32, factor: i64) -> (Register, u8) {
        if let scale @ (1 | 2 | 4 | 8) = factor {
            return (self.register(term), scale as u8);
        }
        if let Place::Register(counter) = self.places[term as usize]
            && let Some(multiple) = self.multiple(counter, factor)
        {
            return multiple;
        }
        let (value, depth) = (self.register(term), self.depths[term as usize]);
        if let Some(&product) = self.levels[depth].products.get(&(value, factor)) {
            return (product, 1);
        }
        let product = self.fresh(b'q');
        match i32::try_from(factor) {
            Ok(factor) => emit!(self, at depth, "imul {product}, {value}, {factor}"),
            Err(_) => emit!(self, at depth, "mov {product}, {factor}\nimul {product}, {value}"),
        }
        self.levels[depth].products.insert((value, factor), product);
        (product, 1)
    }

    /// The base and the index of a pointer in one register.
    fn sum(&mut self, pointer: Pointer, depth: usize) -> Register {
        let pointer = Pointer { offset: 0, ..pointer };
        if let Some(&sum) = self.levels[depth].sums.get(&pointer) {
            return sum;
        }
        let sum = self.fresh(b'q');
        emit!(self, at depth, "lea {sum}, {pointer}");
        self.levels[depth].sums.insert(pointer, sum);
        sum
    }
}
