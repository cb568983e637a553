//! Finds the encoding for a mnemonic and its operands, from the names that iced-x86 gives its codes.

use std::fmt::Write;
use std::sync::LazyLock;

use hashbrown::HashMap;
use iced_x86::{Code, InstructionInfoFactory, InstructionInfoOptions, OpAccess, Register};
use smallvec::SmallVec;

use super::instruction::{Effect, Instruction, Operand, Placed, Width, in_memory, placed};

/// What may stand in one position. `memory_bits` is 0 for memory of any size.
#[derive(Clone, Copy, Default)]
struct Kind {
    register: Option<Width>,
    memory_bits: Option<u16>,
    number_bits: Option<u32>,
}

struct Form {
    code: Code,
    is_vex: bool,
    kinds: SmallVec<[Kind; 4]>,
}

impl Kind {
    /// Reads `r64`, `rm32`, `r32m8`, `ymm`, `xmmm128`, `m`, `imm8` and their like.
    fn parse(text: &str) -> Option<Self> {
        let general = |bits: &str| {
            let position = ["8", "16", "32", "64"].iter().position(|known| *known == bits)?;
            Some([Width::Byte, Width::Word, Width::Double, Width::Quad][position])
        };
        let (register, memory) = match text.split_at_checked(3).unwrap_or_default() {
            ("imm", bits) => return Some(Self { number_bits: Some(bits.parse().ok()?), ..Self::default() }),
            ("xmm", rest) => (Some(Width::Xmm), rest),
            ("ymm", rest) => (Some(Width::Ymm), rest),
            _ if text.starts_with("rm") => (Some(general(&text[2..])?), &text[1..]),
            _ if text.starts_with('r') => {
                let end = text.find('m').unwrap_or(text.len());
                (Some(general(&text[1..end])?), &text[end..])
            }
            _ => (None, text),
        };
        let memory_bits = match memory {
            "" => None,
            "m" => Some(0),
            _ => Some(memory.strip_prefix('m')?.parse().ok()?),
        };
        Some(Self { register, memory_bits, number_bits: None })
    }

    fn takes(self, operand: Operand, is_vex: bool) -> bool {
        match (operand, self.number_bits) {
            (Operand::Name(width, _), _) => self.register == Some(width),
            (Operand::Memory { bits, .. }, _) => self.memory_bits.is_some_and(|own| bits == 0 || bits == own),
            (Operand::Number(number), Some(8)) if is_vex => u8::try_from(number).is_ok(),
            (Operand::Number(number), bits) => bits.is_some_and(|bits| matches!(number >> (bits - 1), 0 | -1)),
        }
    }
}

/// The forms of each mnemonic, those with short numbers first.
static FORMS: LazyLock<HashMap<String, Vec<Form>>> = LazyLock::new(|| {
    let (mut forms, mut name) = (HashMap::<String, Vec<Form>>::with_capacity(1024), String::new());
    for code in Code::values() {
        name.clear();
        if !matches!(code.encoding(), iced_x86::EncodingKind::Legacy | iced_x86::EncodingKind::VEX) {
            continue;
        }
        _ = write!(name, "{code:?}");
        name.make_ascii_lowercase();
        let mut words = name.strip_prefix("vex_").unwrap_or(&name).split('_');
        if let (Some(mnemonic), Some(kinds)) = (words.next(), words.map(Kind::parse).collect()) {
            forms.entry_ref(mnemonic).or_default().push(Form { code, is_vex: name.starts_with("vex_"), kinds });
        }
    }
    forms.values_mut().for_each(|forms| forms.sort_by_key(|form| form.kinds.last().and_then(|kind| kind.number_bits)));
    forms
});

/// The instruction, if x86 has one with these operands and it writes none but the first.
pub(super) fn find(
    factory: &mut InstructionInfoFactory,
    mnemonic: &str,
    mut operands: SmallVec<[Operand; 4]>,
) -> Option<Instruction> {
    let mut pair = None;
    if let ("div" | "idiv" | "mul", &[Operand::Name(_, high), Operand::Name(_, low), _]) = (mnemonic, &operands[..]) {
        pair = Some([high, low]);
        operands.drain(..2);
    }
    let fits = |form: &&Form| {
        form.kinds.len() == operands.len()
            && form.kinds.iter().zip(&operands).all(|(kind, &operand)| kind.takes(operand, form.is_vex))
    };
    let form = FORMS.get(mnemonic)?.iter().find(fits)?;
    let sample = |operand: &Operand| match *operand {
        Operand::Name(width, _) => {
            Placed::Register(width.register(operands.iter().take_while(|o| *o != operand).count()))
        }
        Operand::Number(number) => Placed::Number(number),
        Operand::Memory { .. } => in_memory(Register::RSP, None, 0),
    };
    let sample = placed(form.code, &operands.iter().map(sample).collect::<SmallVec<[_; 4]>>()).ok()?;
    let options = InstructionInfoOptions::NO_MEMORY_USAGE | InstructionInfoOptions::NO_REGISTER_USAGE;
    let info = factory.info_options(&sample, options);
    let effect = match (operands.first(), info.op0_access()) {
        (Some(Operand::Name(..)), OpAccess::Write) => match (operands.get(1), info.op1_access()) {
            (Some(Operand::Name(..)), OpAccess::None) => Effect::Clears,
            _ => Effect::Writes,
        },
        (Some(Operand::Name(..)), OpAccess::ReadWrite | OpAccess::CondWrite | OpAccess::ReadCondWrite) => {
            Effect::Updates
        }
        _ => Effect::Reads,
    };
    let reads = |position: u32| !matches!(info.op_access(position), OpAccess::Write | OpAccess::ReadWrite);
    let has_memory = operands.iter().any(|operand| matches!(operand, Operand::Memory { .. }));
    let may_spill = form.kinds.iter().position(|kind| kind.memory_bits.is_some());
    let may_spill = may_spill.filter(|&position| !has_memory && (position > 0 || effect == Effect::Reads));
    (1..operands.len() as u32).all(reads).then_some(Instruction { code: form.code, operands, effect, may_spill, pair })
}
