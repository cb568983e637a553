//! Assembly as regalloc2 takes it: blocks, and values that are each written once.

use std::ops::Range;

use iced_x86::{Code, EncodingKind};
use regalloc2::{Block, Function, Inst, InstRange, Operand as Use, OperandConstraint, PReg, PRegSet, RegClass, VReg};
use smallvec::{SmallVec, smallvec};

use super::fault;
use super::instruction::{Effect, Instruction, Operand, Width};
use super::parse::{Line, Listed};
use crate::error::Result;

const fn general(number: usize) -> PReg {
    PReg::new(number, RegClass::Int)
}

/// `rdi`, `rsi` and `rdx`.
const ARGUMENTS: [PReg; 3] = [general(7), general(6), general(2)];
/// `rdx` and `rax`.
const PAIR: [PReg; 2] = [general(2), general(0)];

#[derive(Clone, Copy)]
pub(super) enum Step<'a> {
    Enter,
    /// Its operands are the names that it reads, in their order, its mask, and then those that it writes.
    Instruction(&'a Instruction),
    Jump,
    /// To the first successor if the condition holds.
    Branch(Code),
    Return,
}

#[derive(Default)]
struct Stretch {
    steps: Range<usize>,
    params: Vec<VReg>,
    /// For the params of its only successor.
    arguments: Vec<VReg>,
    successors: SmallVec<[Block; 2]>,
    predecessors: SmallVec<[Block; 2]>,
}

#[derive(Default)]
pub(super) struct Flow<'a> {
    pub steps: Vec<Step<'a>>,
    operands: Vec<SmallVec<[Use; 4]>>,
    blocks: Vec<Stretch>,
    values: usize,
    register_bytes: usize,
}

/// An `.if` or a `.loop` that is open.
struct Open {
    /// The block that branches, or the head of the loop.
    block: Block,
    /// The names that it changes, with the values that they had before it.
    changed: Vec<(u32, VReg)>,
    /// The last block of the first branch, once there is a second.
    first_branch: Option<Block>,
}

struct Builder<'a> {
    flow: Flow<'a>,
    has_evex: bool,
    /// The value of each name.
    current: Vec<Option<VReg>>,
    /// The last line at which each name's value may be needed.
    needed_until: Vec<usize>,
    open: Vec<Open>,
}

fn names(operand: &Operand) -> impl Iterator<Item = u32> + use<> {
    operand.names().map(|(_, name)| name)
}

fn written(line: &Line) -> SmallVec<[u32; 2]> {
    match line {
        Line::Copy { to, .. } => smallvec![*to],
        Line::Instruction(Instruction { pair: Some(pair), .. }) => SmallVec::from_slice(pair),
        Line::Instruction(Instruction { effect, operands, .. }) if *effect != Effect::Reads => {
            names(&operands[0]).collect()
        }
        _ => SmallVec::new(),
    }
}

impl<'a> Flow<'a> {
    pub fn new(listed: &'a Listed) -> Result<Self> {
        let (mut needed_until, mut ends, mut open) = (vec![0; listed.names], vec![0; listed.lines.len()], Vec::new());
        let unbalanced = || fault("its branches and loops do not nest");
        for (position, line) in listed.lines.iter().enumerate() {
            let mut mention = |name: u32| needed_until[name as usize] = position;
            match line {
                Line::Instruction(Instruction { operands, pair, mask, .. }) => {
                    let others = pair.iter().flatten().copied().chain(mask.map(|mask| mask.name));
                    operands.iter().flat_map(names).chain(others).for_each(mention);
                }
                Line::Copy { from, .. } => mention(*from),
                Line::If(_) => open.push((position, "if")),
                Line::Loop => open.push((position, "loop")),
                _ => match (line, open.pop().ok_or_else(unbalanced)?) {
                    (Line::Else, (start, "if")) => open.push((start, "else")),
                    (Line::End, (start, "if" | "else")) | (Line::While(_), (start, "loop")) => ends[start] = position,
                    _ => return Err(unbalanced()),
                },
            }
        }
        if !open.is_empty() {
            return Err(unbalanced());
        }
        let flow = Self { register_bytes: listed.isa.register_bytes(), ..Self::default() };
        let (current, has_evex) = (vec![None; listed.names], listed.isa.has_evex());
        let mut builder = Builder { flow, has_evex, current, needed_until, open: Vec::new() };
        builder.begin(&[]);
        let arguments =
            (0..).zip(ARGUMENTS).map(|(name, fixed)| Use::reg_fixed_def(builder.define(name, RegClass::Int), fixed));
        let arguments = arguments.collect();
        builder.push(Step::Enter, arguments);
        for (position, line) in listed.lines.iter().enumerate() {
            builder.line(line, listed.lines.get(position..ends[position]).unwrap_or_default(), ends[position])?;
        }
        builder.push(Step::Return, SmallVec::new());
        Ok(builder.flow)
    }
}

impl<'a> Builder<'a> {
    fn define(&mut self, name: u32, class: RegClass) -> VReg {
        self.flow.values += 1;
        *self.current[name as usize].insert(VReg::new(self.flow.values - 1, class))
    }

    fn value(&self, name: u32) -> Result<VReg> {
        self.current[name as usize].ok_or_else(|| fault(format!("register {name} is read before it is written")))
    }

    fn last(&self) -> Block {
        Block::new(self.flow.blocks.len() - 1)
    }

    fn push(&mut self, step: Step<'a>, operands: SmallVec<[Use; 4]>) -> Block {
        self.flow.steps.push(step);
        self.flow.operands.push(operands);
        let last = self.last();
        self.flow.blocks[last.index()].steps.end += 1;
        last
    }

    fn begin(&mut self, predecessors: &[Block]) {
        self.flow.blocks.push(Stretch { steps: self.flow.steps.len()..self.flow.steps.len(), ..Stretch::default() });
        predecessors.iter().for_each(|&from| self.link(from, self.last()));
    }

    fn link(&mut self, from: Block, to: Block) {
        self.flow.blocks[from.index()].successors.push(to);
        self.flow.blocks[to.index()].predecessors.push(from);
    }

    /// Ends a block with a jump that passes on the values of these names.
    fn jump(&mut self, changed: &[(u32, VReg)]) -> Result<Block> {
        let block = self.push(Step::Jump, SmallVec::new());
        self.flow.blocks[block.index()].arguments =
            changed.iter().map(|&(name, _)| self.value(name)).collect::<Result<_>>()?;
        Ok(block)
    }

    /// Begins a block that takes them.
    fn join(&mut self, predecessors: &[Block], changed: &[(u32, VReg)]) {
        self.begin(predecessors);
        let (params, block) =
            (changed.iter().map(|&(name, value)| self.define(name, value.class())).collect(), self.last());
        self.flow.blocks[block.index()].params = params;
    }

    /// The names that have values, and get others in these lines.
    fn changed(&self, lines: &[Line]) -> Vec<(u32, VReg)> {
        let mut changed: Vec<_> =
            lines.iter().flat_map(written).filter_map(|name| Some((name, self.current[name as usize]?))).collect();
        changed.sort_unstable();
        changed.dedup();
        changed
    }

    /// `inside` has the lines of the branch or loop that this one opens, which ends at line `end`.
    fn line(&mut self, line: &'a Line, inside: &[Line], end: usize) -> Result<()> {
        match *line {
            Line::Instruction(ref instruction) => self.instruction(instruction)?,
            Line::Copy { to, from } => self.current[to as usize] = Some(self.value(from)?),
            Line::Loop => {
                let changed = self.changed(inside);
                for &(name, _) in &changed {
                    self.needed_until[name as usize] = self.needed_until[name as usize].max(end);
                }
                let before = self.jump(&changed)?;
                self.join(&[before], &changed);
                self.open.push(Open { block: self.last(), changed, first_branch: None });
            }
            Line::If(condition) => {
                let mut changed = self.changed(inside);
                changed.retain(|&(name, _)| self.needed_until[name as usize] > end);
                let block = self.push(Step::Branch(condition), SmallVec::new());
                self.begin(&[block]);
                self.open.push(Open { block, changed, first_branch: None });
            }
            _ => {
                let Some(open) = self.open.pop() else { return Ok(()) };
                self.close(line, open)?;
            }
        }
        Ok(())
    }

    fn close(&mut self, line: &Line, mut open: Open) -> Result<()> {
        if let Line::While(condition) = *line {
            // The way back has a block of its own, for the moves that only it needs.
            let last = self.push(Step::Branch(condition), SmallVec::new());
            self.begin(&[last]);
            let back = self.jump(&open.changed)?;
            self.link(back, open.block);
            self.begin(&[last]);
            return Ok(());
        }
        let first = match open.first_branch {
            Some(first) => first,
            None => {
                let first = self.jump(&open.changed)?;
                open.changed.iter().for_each(|&(name, value)| self.current[name as usize] = Some(value));
                self.begin(&[open.block]);
                *open.first_branch.insert(first)
            }
        };
        if let Line::Else = line {
            self.open.push(open);
        } else {
            let second = self.jump(&open.changed)?;
            self.join(&[first, second], &open.changed);
        }
        Ok(())
    }

    fn value_as(&self, width: Width, name: u32) -> Result<VReg> {
        let value = Some(self.value(name)?).filter(|value| value.class() == width.class());
        value.ok_or_else(|| fault(format!("register {name} is used both as one kind of register and as another")))
    }

    fn instruction(&mut self, instruction: &'a Instruction) -> Result<()> {
        let Instruction { code, operands, effect, may_spill, pair, mask, .. } = instruction;
        let is_limited = self.has_evex && code.encoding() != EncodingKind::EVEX;
        let reachable = |own: Use| match (own.class(), own.constraint()) {
            (RegClass::Vector, OperandConstraint::Reg | OperandConstraint::Any) if is_limited => {
                Use::new(own.vreg(), OperandConstraint::Limit(16), own.kind(), own.pos())
            }
            _ => own,
        };
        let mut uses = SmallVec::<[Use; 4]>::new();
        for (position, operand) in operands.iter().enumerate().skip(instruction.unread()) {
            for (width, name) in operand.names() {
                let value = self.value_as(width, name)?;
                // A gather must not write its indices.
                uses.push(match pair.is_some() || (position > 0 && instruction.is_gather()) {
                    true => Use::reg_use_at_end(value),
                    false if *may_spill == Some(position) => Use::any_use(value),
                    false => Use::reg_use(value),
                });
            }
        }
        if let Some(mask) = mask {
            uses.push(Use::reg_use(self.value_as(Width::Mask, mask.name)?));
        }
        for (&name, fixed) in pair.iter().flatten().zip(PAIR) {
            uses.push(Use::reg_fixed_use(self.value(name)?, fixed));
            uses.push(Use::reg_fixed_def(self.define(name, RegClass::Int), fixed));
        }
        if let Some(&Operand::Name(width, name)) = operands.first().filter(|_| *effect != Effect::Reads) {
            let value = self.define(name, width.class());
            uses.push(if *effect == Effect::Updates { Use::reg_reuse_def(value, 0) } else { Use::reg_def(value) });
        }
        self.push(Step::Instruction(instruction), uses.into_iter().map(reachable).collect());
        Ok(())
    }
}

impl Function for Flow<'_> {
    fn num_insts(&self) -> usize {
        self.steps.len()
    }

    fn num_blocks(&self) -> usize {
        self.blocks.len()
    }

    fn entry_block(&self) -> Block {
        Block::new(0)
    }

    fn block_insns(&self, block: Block) -> InstRange {
        let steps = &self.blocks[block.index()].steps;
        InstRange::new(Inst::new(steps.start), Inst::new(steps.end))
    }

    fn block_succs(&self, block: Block) -> &[Block] {
        &self.blocks[block.index()].successors
    }

    fn block_preds(&self, block: Block) -> &[Block] {
        &self.blocks[block.index()].predecessors
    }

    fn block_params(&self, block: Block) -> &[VReg] {
        &self.blocks[block.index()].params
    }

    fn is_ret(&self, step: Inst) -> bool {
        matches!(self.steps[step.index()], Step::Return)
    }

    fn is_branch(&self, step: Inst) -> bool {
        matches!(self.steps[step.index()], Step::Jump | Step::Branch(_))
    }

    fn branch_blockparams(&self, block: Block, _: Inst, _: usize) -> &[VReg] {
        &self.blocks[block.index()].arguments
    }

    fn inst_operands(&self, step: Inst) -> &[Use] {
        &self.operands[step.index()]
    }

    fn inst_clobbers(&self, _: Inst) -> PRegSet {
        PRegSet::empty()
    }

    fn num_vregs(&self) -> usize {
        self.values
    }

    /// In units of 8 bytes.
    fn spillslot_size(&self, class: RegClass) -> usize {
        if class == RegClass::Vector { self.register_bytes / 8 } else { 1 }
    }
}
