//! Linear-scan allocation of registers over steps in loops, with no spilling.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use crate::uop::{NestStep, StepKind};

/// The register of each step that `defines` one, and how many are taken. `uses` has the steps whose registers each step
/// reads. A result never shares a register with an operand of its own step.
pub(super) fn allocate(steps: &[NestStep], defines: &[bool], uses: &[Vec<usize>], reuses: bool) -> (Vec<usize>, usize) {
    let mut closes = vec![0; steps.len()];
    for (position, step) in steps.iter().enumerate().filter(|(_, step)| step.kind() == StepKind::Close) {
        closes[step.inputs()[0] as usize] = position;
    }
    let (mut last_use, mut loops): (Vec<usize>, Vec<usize>) = ((0..steps.len()).collect(), Vec::new());
    for (position, step) in steps.iter().enumerate() {
        for &value in &uses[position] {
            // What a loop reads from outside is needed again in its next turn.
            let end = loops.iter().find(|&&open| open > value).map_or(position, |&open| closes[open]);
            last_use[value] = last_use[value].max(end);
        }
        match step.kind() {
            StepKind::Open => loops.push(position),
            StepKind::Close => _ = loops.pop(),
            _ => {}
        }
    }
    let (mut registers, mut count) = (vec![0; steps.len()], 0);
    let (mut free, mut live) = (BinaryHeap::new(), BinaryHeap::new());
    for position in (0..steps.len()).filter(|&position| defines[position]) {
        while let Some(&Reverse((_, register))) = live.peek().filter(|Reverse((end, _))| reuses && *end < position) {
            free.push(Reverse(register));
            live.pop();
        }
        registers[position] = free.pop().map_or(count, |Reverse(register)| register);
        count = count.max(registers[position] + 1);
        live.push(Reverse((last_use[position], registers[position])));
    }
    (registers, count)
}
