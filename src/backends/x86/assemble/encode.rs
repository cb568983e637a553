//! Machine code for allocated blocks, with its frame and its constants.

use iced_x86::{Code, Encoder, IcedError, Register};
use regalloc2::{Allocation, Block, Edit, Function, InstOrEdit, Output, RegClass};
use smallvec::SmallVec;

use super::flow::{Flow, Step};
use super::instruction::{Base, Instruction, Operand, Placed, Width, in_memory, placed};
use super::parse::Listed;
use super::{SAVED, fault};
use crate::backends::cpu::pages;
use crate::backends::x86::isa::Isa;
use crate::error::Result;

const PAGE_BYTES: i64 = 4096;
const LINE_BYTES: usize = 64;
/// The constants start here, after the header.
const DATA: usize = LINE_BYTES;
const RSP: Placed = Placed::Register(Register::RSP);
const RAX: Placed = Placed::Register(Register::RAX);
/// The instructions that do nothing, by their lengths.
const NOPS: [&[u8]; 8] = [
    &[0x90],
    &[0x66, 0x90],
    &[0x0f, 0x1f, 0],
    &[0x0f, 0x1f, 0x40, 0],
    &[0x0f, 0x1f, 0x44, 0, 0],
    &[0x66, 0x0f, 0x1f, 0x44, 0, 0],
    &[0x0f, 0x1f, 0x80, 0, 0, 0, 0],
    &[0x0f, 0x1f, 0x84, 0, 0, 0, 0, 0],
];

pub(super) struct Encoded {
    pub bytes: Vec<u8>,
    /// Each with its offset as its address. Padding is left out.
    pub instructions: Vec<iced_x86::Instruction>,
    constants: usize,
    pub isa: Isa,
}

impl Encoded {
    /// Each constant with its offset.
    pub fn data(&self) -> impl Iterator<Item = (usize, &[u8])> {
        let size = self.isa.register_bytes();
        (DATA..).step_by(size).zip(self.bytes[DATA..].chunks(size)).take(self.constants)
    }
}

struct Coder {
    encoder: Encoder,
    code: Encoded,
    /// The frame holds the spills, the caller's stack pointer, and from here on what the assembly asked for.
    frame_start: i64,
    /// Each jump's position among the instructions, its end and its target.
    jumps: Vec<(usize, usize, Block)>,
}

type Coded = Result<(), IcedError>;

pub(super) fn encode(listed: &Listed, flow: &Flow, allocated: &Output) -> Result<Encoded> {
    let entry = (DATA + listed.isa.register_bytes() * listed.data.len()).next_multiple_of(LINE_BYTES);
    let mut bytes = pages::header(entry as u32);
    bytes.resize(DATA, 0);
    bytes.extend(listed.data.iter().flatten());
    bytes.resize(entry, 0);
    let mut coder = Coder {
        encoder: Encoder::new(64),
        code: Encoded {
            bytes,
            instructions: Vec::with_capacity(2 * flow.steps.len()),
            constants: listed.data.len(),
            isa: listed.isa,
        },
        frame_start: (8 * allocated.num_spillslots + 8).next_multiple_of(LINE_BYTES) as i64,
        jumps: Vec::new(),
    };
    coder.function(listed, flow, allocated).map_err(|error| fault(format!("cannot encode it: {error}")))?;
    Ok(coder.code)
}

fn spilled(allocation: Allocation) -> Placed {
    in_memory(Register::RSP, None, allocation.as_stack().map_or(0, |slot| 8 * slot.index() as i64))
}

fn operand(width: Width, allocation: Allocation) -> Placed {
    allocation.as_reg().map_or_else(|| spilled(allocation), |own| Placed::Register(width.register(own.hw_enc())))
}

impl Coder {
    fn put(&mut self, code: Code, operands: &[Placed]) -> Coded {
        self.put_made(placed(code, operands)?)
    }

    fn put_made(&mut self, mut instruction: iced_x86::Instruction) -> Coded {
        instruction.set_ip(self.code.bytes.len() as u64);
        self.encoder.set_buffer(std::mem::take(&mut self.code.bytes));
        let encoded = self.encoder.encode(&instruction, instruction.ip());
        self.code.bytes = self.encoder.take_buffer();
        self.code.instructions.push(instruction);
        encoded.map(drop)
    }

    fn jump(&mut self, code: Code, to: Block) -> Coded {
        self.put_made(iced_x86::Instruction::with_branch(code, 0)?)?;
        self.jumps.push((self.code.instructions.len() - 1, self.code.bytes.len(), to));
        Ok(())
    }

    fn function(&mut self, listed: &Listed, flow: &Flow, allocated: &Output) -> Coded {
        let moves = allocated.edits.iter().map(|(_, Edit::Move { to, .. })| to);
        let used: SmallVec<[usize; 16]> = (allocated.allocs.iter().chain(moves).filter_map(|place| place.as_reg()))
            .filter(|own| own.class() == RegClass::Int)
            .fold(regalloc2::PRegSet::empty(), regalloc2::PRegSet::with)
            .into_iter()
            .map(|own| own.hw_enc())
            .collect();
        let saved: Vec<_> =
            SAVED.iter().filter(|number| used.contains(number)).map(|&n| Width::Quad.register(n)).collect();
        self.enter(&saved, self.frame_start + i64::from(listed.frame_bytes.next_multiple_of(LINE_BYTES as u32)))?;

        // A block that only jumps is left out, and what led to it leads on.
        let blocks = || (0..flow.num_blocks()).map(Block::new);
        let only_jumps = |block: Block| {
            let first = allocated.block_insts_and_edits(flow, block).next();
            matches!(first, Some(InstOrEdit::Inst(step)) if matches!(flow.steps[step.index()], Step::Jump))
        };
        let is_empty: Vec<bool> = blocks().map(only_jumps).collect();
        let target = |mut block: Block| {
            while is_empty[block.index()] {
                block = flow.block_succs(block)[0];
            }
            block
        };
        let mut starts = vec![0; flow.num_blocks()];
        let mut kept = blocks().filter(|block| !is_empty[block.index()]).peekable();
        while let Some(block) = kept.next() {
            if flow.block_preds(block).iter().any(|from| from.index() == block.index() + 1) {
                self.align_loop();
            }
            starts[block.index()] = self.code.bytes.len();
            let (next, successors) = (kept.peek().copied(), flow.block_succs(block));
            let targets = || [successors[0], successors[successors.len() - 1]].map(target);
            for item in allocated.block_insts_and_edits(flow, block) {
                match item {
                    InstOrEdit::Edit(&Edit::Move { from, to }) => self.transfer(to, from)?,
                    InstOrEdit::Inst(step) => match flow.steps[step.index()] {
                        Step::Enter => {}
                        Step::Instruction(instruction) => self.instruction(instruction, allocated.inst_allocs(step))?,
                        Step::Jump => self.branch(None, targets(), next)?,
                        Step::Branch(condition) => self.branch(Some(condition), targets(), next)?,
                        Step::Return => self.leave(&saved)?,
                    },
                }
            }
        }
        for &(position, end, to) in &self.jumps {
            let distance = starts[to.index()] as i32 - end as i32;
            self.code.bytes[end - 4..end].copy_from_slice(&distance.to_le_bytes());
            self.code.instructions[position].set_near_branch64(starts[to.index()] as u64);
        }
        Ok(())
    }

    /// Goes to the first target if the condition holds, and else to the last.
    fn branch(&mut self, condition: Option<Code>, [first, mut last]: [Block; 2], next: Option<Block>) -> Coded {
        match condition {
            Some(condition) if next == Some(first) => {
                self.jump(condition.negate_condition_code(), last)?;
                last = first;
            }
            Some(condition) => self.jump(condition, first)?,
            None => {}
        }
        if next == Some(last) { Ok(()) } else { self.jump(Code::Jmp_rel32_64, last) }
    }

    /// An innermost loop starts a line of the instruction cache, or half of one.
    fn align_loop(&mut self) {
        let bytes = &mut self.code.bytes;
        while let missing @ 1.. = bytes.len().next_multiple_of(LINE_BYTES / 2) - bytes.len() {
            bytes.extend(NOPS[missing.min(NOPS.len()) - 1]);
        }
    }

    fn enter(&mut self, saved: &[Register], frame_bytes: i64) -> Coded {
        saved.iter().try_for_each(|&register| self.put(Code::Push_r64, &[Placed::Register(register)]))?;
        self.put(Code::Mov_r64_rm64, &[RAX, RSP])?;
        self.put(Code::And_rm64_imm8, &[RSP, Placed::Number(-(LINE_BYTES as i64))])?;
        if frame_bytes >= PAGE_BYTES {
            // Each page is touched in turn, so that a stack that is too small ends at its guard page.
            let pages = Placed::Register(Register::ECX);
            self.put(Code::Mov_r32_imm32, &[pages, Placed::Number(frame_bytes / PAGE_BYTES)])?;
            let again = self.code.bytes.len() as u64;
            self.put(Code::Sub_rm64_imm32, &[RSP, Placed::Number(PAGE_BYTES)])?;
            self.put(Code::Test_rm64_r64, &[in_memory(Register::RSP, None, 0), RAX])?;
            self.put(Code::Dec_rm32, &[pages])?;
            self.put_made(iced_x86::Instruction::with_branch(Code::Jne_rel8_64, again)?)?;
        }
        self.put(Code::Sub_rm64_imm32, &[RSP, Placed::Number(frame_bytes % PAGE_BYTES)])?;
        self.put(Code::Mov_rm64_r64, &[in_memory(Register::RSP, None, self.frame_start - 8), RAX])
    }

    fn leave(&mut self, saved: &[Register]) -> Coded {
        self.put(Code::Mov_r64_rm64, &[RSP, in_memory(Register::RSP, None, self.frame_start - 8)])?;
        saved.iter().rev().try_for_each(|&register| self.put(Code::Pop_r64, &[Placed::Register(register)]))?;
        self.put(Code::VEX_Vzeroupper, &[])?;
        self.put(Code::Retnq, &[])
    }

    fn transfer(&mut self, to: Allocation, from: Allocation) -> Coded {
        let class = to.as_reg().or(from.as_reg()).map_or(RegClass::Int, |own| own.class());
        let (width, load, store) = match class {
            RegClass::Int => (Width::Quad, Code::Mov_r64_rm64, Code::Mov_rm64_r64),
            super::MASKS => (Width::Mask, Code::VEX_Kmovq_kr_km64, Code::VEX_Kmovq_m64_kr),
            _ if self.code.isa.has_evex() => {
                (Width::Zmm, Code::EVEX_Vmovaps_zmm_k1z_zmmm512, Code::EVEX_Vmovaps_zmmm512_k1z_zmm)
            }
            _ => (Width::Ymm, Code::VEX_Vmovaps_ymm_ymmm256, Code::VEX_Vmovaps_ymmm256_ymm),
        };
        let code = if to.is_reg() { load } else { store };
        self.put(code, &[operand(width, to), operand(width, from)])
    }

    fn instruction(&mut self, instruction: &Instruction, allocations: &[Allocation]) -> Coded {
        let (mut read, written) =
            (allocations.iter().copied(), allocations.last().copied().unwrap_or(Allocation::none()));
        let mut next = || read.next().unwrap_or(written);
        let register =
            |width: Width, place: Allocation| place.as_reg().map_or(Register::None, |own| width.register(own.hw_enc()));
        let place = |(position, own): (usize, &Operand)| match *own {
            Operand::Name(width, _) => operand(width, if position < instruction.unread() { written } else { next() }),
            Operand::Number(number) => Placed::Number(number),
            Operand::Memory { base, index, offset, .. } => {
                let (base, start) = match base {
                    Base::Name(_) => (register(Width::Quad, next()), 0),
                    Base::Frame => (Register::RSP, self.frame_start),
                    Base::Data(number) => {
                        (Register::RIP, (DATA + self.code.isa.register_bytes() * number as usize) as i64)
                    }
                };
                let index = index.map(|index| (register(index.width, next()), index.scale));
                in_memory(base, index, start + i64::from(offset))
            }
        };
        let operands: SmallVec<[Placed; 4]> = instruction.operands.iter().enumerate().map(place).collect();
        let mut mask = instruction.mask.map_or(Register::None, |_| register(Width::Mask, next()));
        if instruction.is_gather() {
            self.put(Code::VEX_Kmovq_kr_km64, &[Register::K7, mask].map(Placed::Register))?;
            mask = Register::K7;
        }
        let is_near = allocations.iter().all(|place| place.as_reg().is_some_and(|own| own.hw_enc() < 16));
        let code = instruction.short.filter(|_| is_near).unwrap_or(instruction.code);
        self.put_made(instruction.made(code, &operands, mask)?)
    }
}
