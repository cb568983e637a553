//! Shuffles that read or fill all of a `zmm`.

use super::moves::Move;
use super::shuffle::{BOTH, HALF, Picks, Wanted, each_then_blend, field, shuffle, with_immediate};
use crate::backends::x86::isa::WIDEST;
use crate::uop::{DType, Graph, Id};

/// From two values, where no byte leaves its block.
pub(super) fn from_two(graph: &mut Graph, wanted: &Wanted, picks: &[Option<(Id, u8)>]) -> Id {
    if let Some(direct) = wanted.within_halves() {
        return wanted.instruction(graph, direct, None);
    }
    if wanted.all(|at, byte| at == byte % WIDEST) {
        let table = wanted.table(|byte| byte / WIDEST * 255);
        let spelling = "vmovaps {rz}, {0z}; vpternlogd {rz}, {1z}, {2zm}, 216";
        let blend = Move::new("vpternlogd.bytes", spelling, |at| usize::from(table[at] >> 7) * WIDEST + at);
        return wanted.instruction(graph, blend, Some(&table));
    }
    permuted(graph, wanted).unwrap_or_else(|| each_then_blend(graph, wanted, picks))
}

/// From one value or two, where some bytes leave their blocks.
pub(super) fn across(graph: &mut Graph, wanted: &Wanted, picks: &[Option<(Id, u8)>]) -> Id {
    if let Some(part) = from_a_part(graph, wanted, picks) {
        return part;
    }
    if let Some(direct) = by_blocks(wanted) {
        return wanted.instruction(graph, direct, None);
    }
    permuted(graph, wanted).unwrap_or_else(|| {
        // Only pairs of bytes can leave their blocks: first those for the even places, and then those for the odd.
        let moved = [0, 1].map(|parity| {
            let pair = |at: usize| picks[at & !1 | parity].map(|(value, byte)| (value, byte & !1 | at as u8 & 1));
            (0..picks.len()).map(pair).collect::<Picks>()
        });
        let moved = moved.map(|pairs| pairs.iter().any(Option::is_some).then(|| shuffle(graph, &pairs)));
        let near = |(at, pick): (usize, &Option<(Id, u8)>)| Some((moved[at % 2]?, at as u8 & !1 | (*pick)?.1 & 1));
        shuffle(graph, &picks.iter().enumerate().map(near).collect::<Picks>())
    })
}

/// A narrow result that is all in one upper block, or in the upper half, of one value.
fn from_a_part(graph: &mut Graph, wanted: &Wanted, picks: &[Option<(Id, u8)>]) -> Option<Id> {
    let (_, first) = wanted.each().next().filter(|_| wanted.sources.len() == 1)?;
    let holds = |&(size, _): &(usize, &str)| picks.len() <= size && wanted.all(|_, byte| byte / size == first / size);
    let (size, name) = [(HALF, "vextractf32x4"), (2 * HALF, "vextractf32x8")].into_iter().find(holds)?;
    let extract = with_immediate(name, "{r}, {0z}", first / size, |at| first / size * size + at % size);
    let part = extract.node(graph, DType::U8.with_lanes(size as u16), &wanted.sources, None);
    Some(shuffle(graph, &picks.iter().map(|pick| pick.map(|(_, byte)| (part, byte % size as u8))).collect::<Picks>()))
}

/// The instruction that moves whole blocks, with the lower two from the first source and the upper from the last.
fn by_blocks(wanted: &Wanted) -> Option<Move> {
    let (second, upper) = ((wanted.sources.len() - 1) * WIDEST, WIDEST / 2);
    let in_order = wanted.all(|at, byte| byte / WIDEST * WIDEST == at / upper * second);
    let blocks = wanted.immediate(HALF, 4, |unit| unit % 4).filter(|_| in_order)?;
    let operands = if second == 0 { "{rz}, {0z}, {0z}" } else { BOTH };
    let byte = |at: usize| at / upper * second + field(blocks, 2, at / HALF) * HALF + at % HALF;
    Some(with_immediate("vshuff32x4", operands, blocks, byte))
}

/// One instruction with a table, if the bytes move in fours or in pairs.
fn permuted(graph: &mut Graph, wanted: &Wanted) -> Option<Id> {
    let whole =
        |(size, kind): (usize, &'static str)| Some((size, kind, wanted.fields(size, WIDEST / size, |unit| unit)?));
    let (size, kind, units) = [(4, "ps"), (2, "w")].into_iter().find_map(whole)?;
    let table = std::array::from_fn(|at| if at % size == 0 { units[at / size] as u8 } else { 0 });
    let (name, spelling) = match wanted.sources.len() {
        1 => (format!("vperm{kind}"), format!("vperm{kind} {{rz}}, {{1z}}, {{0z}}")),
        _ => (format!("vpermi2{kind}"), format!("vmovups {{rz}}, {{2zm}}; vpermi2{kind} {{rz}}, {{0z}}, {{1z}}")),
    };
    Some(wanted.instruction(graph, Move::new(name, spelling, |at| units[at / size] * size + at % size), Some(&table)))
}
