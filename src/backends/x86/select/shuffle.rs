//! The cheapest instructions that bring bytes of some registers into one.

use smallvec::SmallVec;

use super::moves::{self, Move};
use super::{SAME, WORD, in_vector_register, instruction, wide_shuffle};
use crate::backends::x86::isa::WIDEST;
use crate::uop::{DType, Graph, Id};

/// For each byte of a result, a value and a byte of it; `None` where any will do.
pub(super) type Picks = SmallVec<[Option<(Id, u8)>; 32]>;

/// Most shuffles stay within blocks of this many bytes, which are the halves of a `ymm`.
pub(super) const HALF: usize = 16;

pub(super) const BOTH: &str = "{r#}, {0#}, {1#}";

/// The start of a byte's block in its register.
fn block(byte: usize) -> usize {
    byte % WIDEST / HALF * HALF
}

/// The value of these bytes.
pub(super) fn from_bytes(graph: &mut Graph, dtype: DType, bytes: &[(Id, u8)]) -> Id {
    let mut in_vector = |value: Id| match in_vector_register(graph.dtype(value)) {
        true => value,
        false => Move::new("vmovq.bytes_in", "vmovq {r}, {0}", |at| at).node(graph, DType::F64, &[value], None),
    };
    let mut picks = Picks::new();
    for run in bytes.chunk_by(|a, b| a.0 == b.0) {
        let value = in_vector(run[0].0);
        picks.extend(run.iter().map(|&(_, byte)| Some((value, byte))));
    }
    let shuffled = shuffle(graph, &picks);
    let low = match graph.dtype(shuffled) {
        _ if !in_vector_register(dtype) => Move::new("vmovq.bytes_out", WORD, |at| at),
        own if own == dtype => return shuffled,
        own if own.bytes() == dtype.bytes() => return instruction(graph, "same_bits", dtype, &[shuffled]),
        _ => Move::new("low_part", SAME, |at| at),
    };
    low.node(graph, dtype, &[shuffled], None)
}

/// One of the fields of an immediate, which have this many bits.
pub(super) fn field(immediate: usize, bits: usize, position: usize) -> usize {
    immediate >> (bits * position) & ((1 << bits) - 1)
}

/// An instruction whose last operand is an immediate.
pub(super) fn with_immediate(name: &str, operands: &str, immediate: usize, byte: impl Fn(usize) -> usize) -> Move {
    Move::new(format!("{name}.{immediate}"), format!("{name} {operands}, {immediate}"), byte)
}

/// In each half, two words of the first source and then two of the one whose bytes count from `second`.
fn vshufps(operands: &str, words: usize, second: usize) -> Move {
    let byte = |at: usize| at % HALF / 8 * second + block(at) + field(words, 2, at % HALF / 4) * 4 + at % 4;
    with_immediate("vshufps", operands, words, byte)
}

fn vpermpd(quads: usize) -> Move {
    with_immediate("vpermpd", "{ry}, {0y}", quads, |at| field(quads, 2, at / 8) * 8 + at % 8)
}

/// Some bytes of one value or two: those of the second count from [`WIDEST`].
pub(super) struct Wanted {
    pub sources: SmallVec<[Id; 2]>,
    pub bytes: SmallVec<[Option<usize>; 32]>,
}

impl Wanted {
    fn new(picks: &[Option<(Id, u8)>]) -> Self {
        let mut sources = SmallVec::<[Id; 2]>::new();
        let mut number = |(value, byte): (Id, u8)| {
            let known = sources.iter().position(|&source| source == value);
            sources.extend(known.is_none().then_some(value));
            known.unwrap_or(sources.len() - 1) * WIDEST + usize::from(byte)
        };
        let bytes = picks.iter().map(|pick| pick.map(&mut number)).collect();
        Self { sources, bytes }
    }

    pub fn each(&self) -> impl Iterator<Item = (usize, usize)> {
        self.bytes.iter().enumerate().filter_map(|(at, byte)| Some((at, (*byte)?)))
    }

    pub fn all(&self, holds: impl Fn(usize, usize) -> bool) -> bool {
        self.each().all(|(at, byte)| holds(at, byte))
    }

    /// The bytes of the narrowest register that has all that it reads and writes.
    fn width(&self) -> usize {
        self.each().map(|(_, byte)| byte % WIDEST + 1).fold(self.bytes.len().max(HALF), usize::max).next_power_of_two()
    }

    pub fn stays_in_halves(&self) -> bool {
        self.all(|at, byte| block(at) == block(byte))
    }

    /// If it moves whole units of this size, what `field` makes of each. Units that are `count` apart must agree.
    pub fn fields(&self, size: usize, count: usize, field: impl Fn(usize) -> usize) -> Option<SmallVec<[usize; 8]>> {
        let mut fields: SmallVec<[Option<usize>; 8]> = smallvec::smallvec![None; count];
        let agrees = self.each().all(|(at, byte)| {
            let wanted = field(byte / size);
            at % size == byte % size && *fields[at / size % count].get_or_insert(wanted) == wanted
        });
        agrees.then(|| fields.iter().map(|field| field.unwrap_or(0)).collect())
    }

    /// Those fields in an immediate, each with this many bits.
    pub fn immediate(&self, size: usize, count: usize, field: impl Fn(usize) -> usize) -> Option<usize> {
        let fields = self.fields(size, count, field)?;
        Some(fields.iter().enumerate().map(|(position, field)| field << (position * 8 / count)).sum())
    }

    /// The instruction on the sources, with `#` for the letter of the registers' width.
    pub fn instruction(&self, graph: &mut Graph, chosen: Move, table: Option<&[u8; WIDEST]>) -> Id {
        let (width, bytes) = (self.width(), |count: usize| DType::U8.with_lanes(count as u16));
        let table = table.map(|table| moves::constant(graph, bytes(width), &table[..width]));
        chosen.with_width(["x", "y", "z"][width / 32]).node(graph, bytes(width), &self.sources, table)
    }

    /// What `entry` makes of the byte that is wanted in each place.
    pub fn table(&self, entry: impl Fn(usize) -> usize) -> [u8; WIDEST] {
        std::array::from_fn(|at| self.bytes.get(at).copied().flatten().map_or(0, |byte| entry(byte) as u8))
    }

    /// The one instruction that does it within halves, or in place.
    fn direct_from_two(&self) -> Option<Move> {
        if self.all(|at, byte| at == byte % WIDEST) {
            let seconds = self.immediate(4, 8, |unit| unit / 16)?;
            return Some(with_immediate("vblendps", BOTH, seconds, |at| field(seconds, 1, at / 4) * WIDEST + at));
        }
        if let Some(halves) = self.immediate(HALF, 2, |unit| unit / 4 * 2 + unit % 2).filter(|_| self.width() > HALF) {
            return Some(match halves {
                0x20 => with_immediate("vinsertf128", "{ry}, {0y}, {1x}", 1, |at| at / HALF % 2 * WIDEST + at % HALF),
                _ => with_immediate("vperm2f128", BOTH, halves, |at| {
                    [0, HALF, WIDEST, WIDEST + HALF][field(halves, 4, at / HALF)] + at % HALF
                }),
            });
        }
        self.within_halves()
    }

    /// The one instruction that does it from two sources, the same way in each block.
    pub fn within_halves(&self) -> Option<Move> {
        if !self.stays_in_halves() {
            return None;
        }
        for (size, low, high) in [
            (8, "vunpcklpd", "vunpckhpd"),
            (4, "vunpcklps", "vunpckhps"),
            (2, "vpunpcklwd", "vpunpckhwd"),
            (1, "vpunpcklbw", "vpunpckhbw"),
        ] {
            for (name, first) in [(low, 0), (high, HALF / 2)] {
                let source =
                    |at: usize| at / size % 2 * WIDEST + block(at) + first + at % HALF / (2 * size) * size + at % size;
                if self.all(|at, byte| byte == source(at)) {
                    return Some(Move::new(name, format!("{name} {BOTH}"), source));
                }
            }
        }
        let words =
            self.immediate(4, 4, |unit| unit % 4).filter(|_| self.all(|at, byte| byte / WIDEST == at % HALF / 8));
        Some(vshufps(BOTH, words?, WIDEST))
    }
}

pub(super) fn shuffle(graph: &mut Graph, picks: &[Option<(Id, u8)>]) -> Id {
    let wanted = Wanted::new(picks);
    match wanted.sources[..] {
        [_] | [_, _] if wanted.width() == WIDEST && !wanted.stays_in_halves() => {
            wide_shuffle::across(graph, &wanted, picks)
        }
        [source] => from_one(graph, source, &wanted, picks),
        [_, _] if wanted.width() == WIDEST => wide_shuffle::from_two(graph, &wanted, picks),
        [_, _] => from_two(graph, &wanted, picks),
        _ => {
            let (half, mut joined) = (picks.len() / 2, Picks::new());
            for picks in picks.chunks(half) {
                let part = shuffle(graph, picks);
                joined.extend((0..half as u8).map(|byte| Some((part, byte))));
            }
            shuffle(graph, &joined)
        }
    }
}

fn from_one(graph: &mut Graph, source: Id, wanted: &Wanted, picks: &[Option<(Id, u8)>]) -> Id {
    if wanted.all(|at, byte| at == byte) {
        return source;
    }
    if wanted.stays_in_halves() {
        if let Some(words) = wanted.immediate(4, 4, |unit| unit % 4) {
            return wanted.instruction(graph, vshufps("{r#}, {0#}, {0#}", words, 0), None);
        }
        let table = wanted.table(|byte| byte % HALF);
        let bytes = Move::new("vpshufb", "vpshufb {r#}, {0#}, {1#m}", |at| block(at) + usize::from(table[at]));
        return wanted.instruction(graph, bytes, Some(&table));
    }
    let other_half = if wanted.all(|at, byte| at < HALF && byte >= HALF) {
        let high = with_immediate("vextractf128", "{r}, {0y}", 1, |at| HALF + at % HALF);
        high.node(graph, DType::U8.with_lanes(16), &[source], None)
    } else if let Some(quads) = wanted.immediate(8, 4, |unit| unit) {
        return wanted.instruction(graph, vpermpd(quads), None);
    } else if let Some(words) = wanted.fields(4, 8, |unit| unit) {
        let table = std::array::from_fn(|at| if at % 4 == 0 { words[at / 4 % 8] as u8 } else { 0 });
        let words = Move::new("vpermps", "vpermps {ry}, {1y}, {0y}", |at| words[at / 4 % 8] * 4 + at % 4);
        return wanted.instruction(graph, words, Some(&table));
    } else {
        wanted.instruction(graph, with_immediate("vperm2f128", "{ry}, {0y}, {0y}", 1, |at| at ^ HALF), None)
    };
    let near = |(at, pick): (usize, &Option<(Id, u8)>)| {
        pick.map(
            |(_, byte)| if at & HALF == usize::from(byte) & HALF { (source, byte) } else { (other_half, byte ^ 16) },
        )
    };
    shuffle(graph, &picks.iter().enumerate().map(near).collect::<Picks>())
}

fn from_two(graph: &mut Graph, wanted: &Wanted, picks: &[Option<(Id, u8)>]) -> Id {
    if let Some(direct) = wanted.direct_from_two() {
        return wanted.instruction(graph, direct, None);
    }
    if wanted.all(|at, byte| at == byte % WIDEST) {
        let table = wanted.table(|byte| byte / WIDEST * 255);
        let blend = Move::new("vpblendvb.bytes", "vpblendvb {r#}, {0#}, {1#}, {2#}", |at| {
            usize::from(table[at] >> 7) * WIDEST + at
        });
        return wanted.instruction(graph, blend, Some(&table));
    }
    // Even or odd lanes are one instruction away but for the order of the middle quarters.
    if picks.len() == 2 * HALF {
        let crossed = Wanted::new(&[0, 16, 8, 24].map(|first| &picks[first..first + 8]).concat());
        if let Some(direct) = crossed.direct_from_two() {
            let shuffled = crossed.instruction(graph, direct, None);
            return vpermpd(216).node(graph, DType::U8.with_lanes(32), &[shuffled], None);
        }
    }
    each_then_blend(graph, wanted, picks)
}

/// Brings the bytes of each source to their places, and then picks between the two.
pub(super) fn each_then_blend(graph: &mut Graph, wanted: &Wanted, picks: &[Option<(Id, u8)>]) -> Id {
    let mut in_place = Picks::from_slice(picks);
    for &source in &wanted.sources {
        let own: Picks = picks.iter().map(|pick| pick.filter(|&(value, _)| value == source)).collect();
        let moved = shuffle(graph, &own);
        for (at, _) in own.iter().enumerate().filter(|(_, pick)| pick.is_some()) {
            in_place[at] = Some((moved, at as u8));
        }
    }
    shuffle(graph, &in_place)
}
