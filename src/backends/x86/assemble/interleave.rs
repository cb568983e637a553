//! Lets independent chains of vector instructions take turns. One after another, a long chain fills the processor's queue
//! with instructions that wait, and the next cannot start.

use hashbrown::HashMap;
use iced_x86::Mnemonic;
use regalloc2::RegClass;
use smallvec::SmallVec;

use super::instruction::{Effect, Operand};
use super::parse::Line;

/// The name that a line writes and those that it reads, if it changes nothing but a vector or a mask.
fn names(line: &Line) -> Option<(Option<u32>, SmallVec<[u32; 4]>)> {
    let instruction = match line {
        &Line::Copy { to, from } => return Some((Some(to), [from].into_iter().collect())),
        Line::Instruction(instruction) => instruction,
        _ => return None,
    };
    let written = match instruction.operands[..] {
        [Operand::Name(width, name), ..] if width.class() != RegClass::Int && instruction.effect != Effect::Reads => {
            Some(name)
        }
        _ if instruction.code.mnemonic() == Mnemonic::Prefetcht1 => None,
        _ => return None,
    };
    let read = instruction.operands.iter().flat_map(Operand::names).map(|(_, name)| name);
    Some((written, read.chain(instruction.mask.map(|mask| mask.name)).collect()))
}

/// Reorders the last run of such lines, each as late as those that wait for it allow.
pub(super) fn last_run(lines: &mut Vec<Line>) {
    // For each name, the greatest height of a later line that writes it, and of one that names it at all.
    let (mut later, mut heights) = (HashMap::<u32, [u32; 2]>::new(), Vec::new());
    for (written, read) in lines.iter().rev().map_while(names) {
        let of = |name: &u32, kind: usize| later.get(name).map_or(0, |heights| heights[kind]);
        let height = 1 + read.iter().map(|name| of(name, 0)).chain(written.map(|name| of(&name, 1))).max().unwrap_or(0);
        for name in read.into_iter().chain(written) {
            let [writes, names] = later.entry(name).or_default();
            (*writes, *names) = (if written == Some(name) { height } else { *writes }, height.max(*names));
        }
        heights.push(height);
    }
    let mut run: Vec<(Line, u32)> = lines.drain(lines.len() - heights.len()..).zip(heights.into_iter().rev()).collect();
    run.sort_by_key(|&(_, height)| std::cmp::Reverse(height));
    lines.extend(run.into_iter().map(|(line, _)| line));
}
