//! The cheapest instructions that bring bytes of some registers into one.

use smallvec::SmallVec;

use super::{SAME, asm, bytes_constant, in_vector_register};
use crate::uop::{DType, Graph, Id, Scalar};

/// For each byte of a result, a value and a byte of it; `None` where any will do.
type Picks = SmallVec<[Option<(Id, u8)>; 32]>;

/// Most shuffles stay within the halves of a register.
const HALF: usize = 16;

/// The value of these bytes.
pub(super) fn from_bytes(graph: &mut Graph, dtype: DType, bytes: &[(Id, u8)]) -> Id {
    let mut in_vector = |value: Id| match in_vector_register(graph.dtype(value)) {
        true => value,
        false => asm(graph, DType::F64, "vmovq {r}, {0}", &[value]),
    };
    let mut picks = Picks::new();
    for run in bytes.chunk_by(|a, b| a.0 == b.0) {
        let value = in_vector(run[0].0);
        picks.extend(run.iter().map(|&(_, byte)| Some((value, byte))));
    }
    let shuffled = shuffle(graph, &picks);
    match dtype {
        _ if !in_vector_register(dtype) => asm(graph, dtype, "vmovq {r}, {0x}; {e}", &[shuffled]),
        _ if graph.dtype(shuffled) == dtype => shuffled,
        _ => asm(graph, dtype, SAME, &[shuffled]),
    }
}

/// Some bytes of one value or two: those of the second count from 32.
struct Wanted {
    sources: SmallVec<[Id; 2]>,
    bytes: SmallVec<[Option<usize>; 32]>,
}

impl Wanted {
    fn new(picks: &[Option<(Id, u8)>]) -> Self {
        let mut sources = SmallVec::<[Id; 2]>::new();
        let mut number = |(value, byte): (Id, u8)| {
            let known = sources.iter().position(|&source| source == value);
            sources.extend(known.is_none().then_some(value));
            known.unwrap_or(sources.len() - 1) * 2 * HALF + usize::from(byte)
        };
        let bytes = picks.iter().map(|pick| pick.map(&mut number)).collect();
        Self { sources, bytes }
    }

    fn each(&self) -> impl Iterator<Item = (usize, usize)> {
        self.bytes.iter().enumerate().filter_map(|(at, byte)| Some((at, (*byte)?)))
    }

    fn all(&self, holds: impl Fn(usize, usize) -> bool) -> bool {
        self.each().all(|(at, byte)| holds(at, byte))
    }

    fn is_wide(&self) -> bool {
        self.bytes.len() > HALF || !self.all(|_, byte| byte & HALF == 0)
    }

    fn stays_in_halves(&self) -> bool {
        self.all(|at, byte| at & HALF == byte & HALF)
    }

    /// If it moves whole units of this size, what `field` makes of each. Units that are `count` apart must agree.
    fn fields(&self, size: usize, count: usize, field: impl Fn(usize) -> usize) -> Option<SmallVec<[usize; 8]>> {
        let mut fields: SmallVec<[Option<usize>; 8]> = smallvec::smallvec![None; count];
        let agrees = self.each().all(|(at, byte)| {
            let wanted = field(byte / size);
            at % size == byte % size && *fields[at / size % count].get_or_insert(wanted) == wanted
        });
        agrees.then(|| fields.iter().map(|field| field.unwrap_or(0)).collect())
    }

    /// Those fields in an immediate, each with this many bits.
    fn immediate(&self, size: usize, count: usize, field: impl Fn(usize) -> usize) -> Option<usize> {
        let fields = self.fields(size, count, field)?;
        Some(fields.iter().enumerate().map(|(position, field)| field << (position * 8 / count)).sum())
    }

    /// `text` on the sources and then `more`, with `#` for the letter of the registers' width.
    fn instruction(&self, graph: &mut Graph, text: &str, more: &[Id]) -> Id {
        let (letter, lanes) = if self.is_wide() { ("y", 32) } else { ("x", 16) };
        asm(graph, DType::U8.with_lanes(lanes), &text.replace('#', letter), &[&self.sources[..], more].concat())
    }

    /// With a constant that has `byte(place, wanted)` in each place.
    fn with_table(&self, graph: &mut Graph, text: &str, byte: impl Fn(usize, usize) -> usize) -> Id {
        let bytes = (0..2 * HALF).map(|at| self.bytes.get(at).copied().flatten().map_or(0, |b| byte(at, b) as u8));
        let table = bytes_constant(graph, DType::from(Scalar::U8).with_lanes(32), bytes);
        self.instruction(graph, text, &[table])
    }

    /// The one instruction that does it within halves, or in place.
    fn direct_from_two(&self) -> Option<String> {
        let on_both = |name: &str, last: Option<usize>| {
            format!("{name} {{r#}}, {{0#}}, {{1#}}{}", last.map(|last| format!(", {last}")).unwrap_or_default())
        };
        if self.all(|at, byte| at == byte % 32) {
            return Some(on_both("vblendps", Some(self.immediate(4, 8, |unit| unit / 8)?)));
        }
        if let Some(halves) = self.immediate(HALF, 2, |unit| unit).filter(|_| self.is_wide()) {
            let inserts = halves == 0x20;
            return Some(if inserts {
                "vinsertf128 {ry}, {0y}, {1x}, 1".into()
            } else {
                on_both("vperm2f128", Some(halves))
            });
        }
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
                    |at: usize| at / size % 2 * 32 + (at & HALF) + first + at % HALF / (2 * size) * size + at % size;
                if self.all(|at, byte| byte == source(at)) {
                    return Some(on_both(name, None));
                }
            }
        }
        let words = self.immediate(4, 4, |unit| unit % 4).filter(|_| self.all(|at, byte| byte / 32 == at % HALF / 8));
        Some(on_both("vshufps", Some(words?)))
    }
}

fn shuffle(graph: &mut Graph, picks: &[Option<(Id, u8)>]) -> Id {
    let wanted = Wanted::new(picks);
    match wanted.sources[..] {
        [source] => from_one(graph, source, &wanted, picks),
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
        return match wanted.immediate(4, 4, |unit| unit % 4) {
            Some(words) => wanted.instruction(graph, &format!("vshufps {{r#}}, {{0#}}, {{0#}}, {words}"), &[]),
            None => wanted.with_table(graph, "vpshufb {r#}, {0#}, {1#m}", |_, byte| byte % HALF),
        };
    }
    let other_half = if wanted.all(|at, byte| at < HALF && byte >= HALF) {
        asm(graph, DType::U8.with_lanes(16), "vextractf128 {r}, {0y}, 1", &[source])
    } else if let Some(quads) = wanted.immediate(8, 4, |unit| unit) {
        return wanted.instruction(graph, &format!("vpermpd {{ry}}, {{0y}}, {quads}"), &[]);
    } else if let Some(words) = wanted.fields(4, 8, |unit| unit) {
        let table = words.iter().flat_map(|&word| (word as u32).to_le_bytes());
        let table = bytes_constant(graph, DType::U8.with_lanes(32), table);
        return wanted.instruction(graph, "vpermps {ry}, {1y}, {0y}", &[table]);
    } else {
        wanted.instruction(graph, "vperm2f128 {ry}, {0y}, {0y}, 1", &[])
    };
    let near = |(at, pick): (usize, &Option<(Id, u8)>)| {
        pick.map(
            |(_, byte)| if at & HALF == usize::from(byte) & HALF { (source, byte) } else { (other_half, byte ^ 16) },
        )
    };
    shuffle(graph, &picks.iter().enumerate().map(near).collect::<Picks>())
}

fn from_two(graph: &mut Graph, wanted: &Wanted, picks: &[Option<(Id, u8)>]) -> Id {
    if let Some(text) = wanted.direct_from_two() {
        return wanted.instruction(graph, &text, &[]);
    }
    if wanted.all(|at, byte| at == byte % 32) {
        return wanted.with_table(graph, "vpblendvb {r#}, {0#}, {1#}, {2#}", |_, byte| byte / 32 * 255);
    }
    // Even or odd lanes are one instruction away but for the order of the middle quarters.
    if picks.len() == 2 * HALF {
        let crossed = Wanted::new(&[0, 16, 8, 24].map(|first| &picks[first..first + 8]).concat());
        if let Some(text) = crossed.direct_from_two() {
            let shuffled = crossed.instruction(graph, &text, &[]);
            return asm(graph, DType::U8.with_lanes(32), "vpermpd {r}, {0y}, 216", &[shuffled]);
        }
    }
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
