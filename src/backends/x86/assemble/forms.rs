//! Finds the encoding for a mnemonic and its operands, from the names that iced-x86 gives its codes.

use std::fmt::Write;
use std::sync::LazyLock;

use hashbrown::HashMap;
use iced_x86::{Code, EncodingKind, InstructionInfoFactory, InstructionInfoOptions, OpAccess, Register};
use smallvec::SmallVec;

use super::instruction::{Effect, Instruction, Operand, Placed, Width, WriteMask, in_memory};
use crate::backends::x86::isa::Isa;

/// What may stand in one position. `memory_bits` is 0 for memory of any size.
#[derive(Clone, Copy, Default)]
struct Kind {
    register: Option<Width>,
    memory_bits: Option<u16>,
    /// The vector that indexes the memory of a gather.
    index: Option<Width>,
    may_broadcast: bool,
    number_bits: Option<u32>,
}

struct Form {
    code: Code,
    may_mask: bool,
    may_clear: bool,
    kinds: SmallVec<[Kind; 4]>,
}

impl Kind {
    /// Reads `r64`, `rm32`, `r32m8`, `ymm`, `zmmm512b32`, `vm32z`, `kr`, `m`, `imm8` and their like.
    fn parse(text: &str) -> Option<Self> {
        let general = |bits: &str| {
            let position = ["8", "16", "32", "64"].iter().position(|known| *known == bits)?;
            Some([Width::Byte, Width::Word, Width::Double, Width::Quad][position])
        };
        let (register, memory) = match text.split_at_checked(3).unwrap_or_default() {
            ("imm", bits) => return Some(Self { number_bits: Some(bits.parse().ok()?), ..Self::default() }),
            ("xmm", rest) => (Some(Width::Xmm), rest),
            ("ymm", rest) => (Some(Width::Ymm), rest),
            ("zmm", rest) => (Some(Width::Zmm), rest),
            ("vm3" | "vm6", rest) => {
                let index = [Width::Xmm, Width::Ymm, Width::Zmm]["xyz".find(rest.get(1..)?)?];
                return Some(Self { memory_bits: Some(0), index: Some(index), ..Self::default() });
            }
            _ if text.starts_with('k') => (Some(Width::Mask), text[1..].trim_start_matches('r')),
            _ if text.starts_with("rm") => (Some(general(&text[2..])?), &text[1..]),
            _ if text.starts_with('r') => {
                let end = text.find('m').unwrap_or(text.len());
                (Some(general(&text[1..end])?), &text[end..])
            }
            _ => (None, text),
        };
        let (memory, may_broadcast) = memory.split_once('b').map_or((memory, false), |(memory, _)| (memory, true));
        let memory_bits = match memory {
            "" => None,
            "m" => Some(0),
            _ => Some(memory.strip_prefix('m')?.parse().ok()?),
        };
        Some(Self { register, memory_bits, may_broadcast, ..Self::default() })
    }

    fn takes(self, operand: Operand, is_vex: bool) -> bool {
        match (operand, self.number_bits) {
            (Operand::Name(width, _), _) => self.register == Some(width),
            (Operand::Memory { bits, index, is_broadcast, .. }, _) => {
                self.memory_bits.is_some_and(|own| bits == 0 || bits == own)
                    && self.index == index.map(|index| index.width).filter(|&width| width != Width::Quad)
                    && (self.may_broadcast || !is_broadcast)
            }
            (Operand::Number(number), Some(8)) if is_vex => u8::try_from(number).is_ok(),
            (Operand::Number(number), bits) => bits.is_some_and(|bits| matches!(number >> (bits - 1), 0 | -1)),
        }
    }
}

/// The forms of each mnemonic, those with short numbers first.
type Forms = HashMap<String, Vec<Form>>;

static FORMS: LazyLock<Forms> = LazyLock::new(|| forms(&[EncodingKind::Legacy, EncodingKind::VEX]));
static EVEX_FORMS: LazyLock<Forms> = LazyLock::new(|| forms(&[EncodingKind::EVEX]));

fn forms(encodings: &[EncodingKind]) -> Forms {
    let (mut forms, mut name) = (Forms::with_capacity(1024), String::new());
    for code in Code::values().filter(|code| encodings.contains(&code.encoding())) {
        name.clear();
        _ = write!(name, "{code:?}");
        name.make_ascii_lowercase();
        let mut words = name.split('_').filter(|word| !["vex", "evex", "k1", "k1z", "er", "sae"].contains(word));
        if let (Some(mnemonic), Some(kinds)) = (words.next(), words.map(Kind::parse).collect()) {
            let (may_mask, may_clear) = (name.contains("_k1"), name.contains("_k1z"));
            forms.entry_ref(mnemonic).or_default().push(Form { code, may_mask, may_clear, kinds });
        }
    }
    forms.values_mut().for_each(|forms| forms.sort_by_key(|form| form.kinds.last().and_then(|kind| kind.number_bits)));
    forms
}

/// The name of the same operation among those of AVX-512.
fn in_evex(mnemonic: &str) -> &str {
    match mnemonic {
        "vpand" => "vpandd",
        "vpor" => "vpord",
        "vpxor" => "vpxord",
        "vroundps" => "vrndscaleps",
        "vroundpd" => "vrndscalepd",
        "vextractf128" => "vextractf32x4",
        "vinsertf128" => "vinsertf32x4",
        same => same,
    }
}

/// The instruction, if the set has one with these operands and it writes none but the first.
pub(super) fn find(
    factory: &mut InstructionInfoFactory,
    isa: Isa,
    mnemonic: &str,
    mut operands: SmallVec<[Operand; 4]>,
    mask: Option<WriteMask>,
) -> Option<Instruction> {
    let mut pair = None;
    if let ("div" | "idiv" | "mul", &[Operand::Name(_, high), Operand::Name(_, low), _]) = (mnemonic, &operands[..]) {
        pair = Some([high, low]);
        operands.drain(..2);
    }
    let fits = |form: &&Form| {
        let is_vex = form.code.encoding() != EncodingKind::Legacy;
        form.kinds.len() == operands.len()
            && mask.is_none_or(|mask| if mask.clears { form.may_clear } else { form.may_mask })
            && form.kinds.iter().zip(&operands).all(|(kind, &operand)| kind.takes(operand, is_vex))
    };
    let among = |forms: &'static Forms, mnemonic: &str| forms.get(mnemonic)?.iter().find(fits);
    let plain = among(&FORMS, mnemonic);
    let evex = (isa.has_evex() && mnemonic.starts_with('v')).then(|| among(&EVEX_FORMS, in_evex(mnemonic))).flatten();
    // The shorter forms of VNNI are a later extension than those of AVX-512.
    let short = evex.and(plain).filter(|_| !mnemonic.starts_with("vpdp")).map(|form| form.code);
    let form = evex.or(plain)?;
    let sample = |operand: &Operand| match *operand {
        Operand::Name(width, _) => {
            Placed::Register(width.register(operands.iter().take_while(|o| *o != operand).count()))
        }
        Operand::Number(number) => Placed::Number(number),
        Operand::Memory { index, .. } => in_memory(Register::RSP, index.map(|index| (index.width.register(5), 1)), 0),
    };
    let sample: SmallVec<[_; 4]> = operands.iter().map(sample).collect();
    let mut found =
        Instruction { code: form.code, short, mask, operands, effect: Effect::Reads, may_spill: None, pair };
    let sample = found.made(form.code, &sample, mask.map_or(Register::None, |_| Register::K7)).ok()?;
    let options = InstructionInfoOptions::NO_MEMORY_USAGE | InstructionInfoOptions::NO_REGISTER_USAGE;
    let (info, operands) = (factory.info_options(&sample, options), &found.operands);
    found.effect = match (operands.first(), info.op0_access()) {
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
    found.may_spill = may_spill.filter(|&position| !has_memory && (position > 0 || found.effect == Effect::Reads));
    let has_masks = operands.iter().any(|operand| matches!(operand, Operand::Name(Width::Mask, _)));
    ((1..operands.len() as u32).all(reads) && (isa.has_evex() || !has_masks)).then_some(found)
}
