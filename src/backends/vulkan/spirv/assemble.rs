//! Assembles SPIR-V 1.5 from the text that `spirv-as` reads, with one instruction on each line.

use std::ffi::CStr;
use std::sync::LazyLock;

use hashbrown::HashMap;
use rspirv::binary::Assemble;
use rspirv::dr::{Instruction, ModuleHeader, Operand};
use rspirv::grammar::{self, GLSL_STD_450_INSTRUCTION_TABLE, INSTRUCTION_TABLE, OperandKind};
use rspirv::spirv::{self, Op};

use crate::error::{Result, bail};

#[derive(Default)]
struct Names<'a> {
    ids: HashMap<&'a str, u32>,
    /// For each type of numbers, whether it is a float, and whether it has 64 bits.
    numbers: HashMap<&'a str, (bool, bool)>,
}

pub(crate) fn assemble(text: &str) -> Result<Vec<u32>> {
    let (mut names, mut words) = (Names::default(), Vec::new());
    for (line, number) in text.lines().zip(1..) {
        let tokens: Vec<&str> = line.split_whitespace().take_while(|token| !token.starts_with(';')).collect();
        match names.instruction(&tokens) {
            Ok(instruction) => instruction.iter().for_each(|instruction| instruction.assemble_into(&mut words)),
            Err(token) => bail!(Compile, "line {number} of its SPIR-V: {token:?} means nothing in {:?}", line.trim()),
        }
    }
    let mut header = ModuleHeader::new(names.ids.len() as u32 + 1);
    header.set_version(1, 5);
    Ok([header.assemble(), words].concat())
}

impl<'a> Names<'a> {
    fn id(&mut self, name: &'a str) -> u32 {
        let next = self.ids.len() as u32 + 1;
        *self.ids.entry(name).or_insert(next)
    }

    /// The error is the token that does not fit.
    fn instruction(&mut self, tokens: &[&'a str]) -> Result<Option<Instruction>, &'a str> {
        static CLASSES: LazyLock<HashMap<&str, &grammar::Instruction>> =
            LazyLock::new(|| INSTRUCTION_TABLE.iter().map(|class| (class.opname, class)).collect());
        let (result, name, rest) = match *tokens {
            [] => return Ok(None),
            [result, "=", name, ref rest @ ..] => (Some(result), name, rest),
            [name, ref rest @ ..] => (None, name, rest),
        };
        let class = *name.strip_prefix("Op").and_then(|name| CLASSES.get(name)).ok_or(name)?;
        if let (Op::TypeInt | Op::TypeFloat, Some(result)) = (class.opcode, result) {
            self.numbers.insert(result, (class.opcode == Op::TypeFloat, rest.first() == Some(&"64")));
        }
        let mut kinds = class.operands.iter().map(|operand| operand.kind).filter(|&kind| kind != OperandKind::IdResult);
        let (mut result_type, mut operands, mut kind) = (None, Vec::new(), OperandKind::IdRef);
        for &token in rest {
            kind = kinds.next().unwrap_or(kind);
            let number =
                self.numbers.get(rest[0]).copied().filter(|_| kind == OperandKind::LiteralContextDependentNumber);
            let string = token.strip_prefix('"').and_then(|rest| rest.strip_suffix('"'));
            operands.push(match (string, number) {
                _ if kind == OperandKind::IdResultType => {
                    result_type = Some(self.id(token));
                    continue;
                }
                _ if token.starts_with('%') => Operand::IdRef(self.id(token)),
                _ if token.starts_with('!') => Operand::LiteralBit32(integer(&token[1..]).ok_or(token)? as u32),
                (Some(string), _) => Operand::LiteralString(string.into()),
                (_, Some((true, true))) => Operand::LiteralBit64(token.parse::<f64>().map_err(|_| token)?.to_bits()),
                (_, Some((true, false))) => Operand::LiteralBit32(token.parse::<f32>().map_err(|_| token)?.to_bits()),
                (_, Some((false, true))) => Operand::LiteralBit64(integer(token).ok_or(token)?),
                _ => Operand::LiteralBit32(
                    integer(token).map(|word| word as u32).or_else(|| enumerant(kind, token)).ok_or(token)?,
                ),
            });
        }
        Ok(Some(Instruction { class, result_type, result_id: result.map(|result| self.id(result)), operands }))
    }
}

fn integer(token: &str) -> Option<u64> {
    token
        .strip_prefix("0x")
        .map_or(token.parse(), |digits| i128::from_str_radix(digits, 16))
        .ok()
        .map(|value| value as u64)
}

fn enumerant(kind: OperandKind, token: &str) -> Option<u32> {
    let in_capitals = |flag: &str| {
        let words = flag.chars().flat_map(|letter| letter.is_uppercase().then_some('_').into_iter().chain([letter]));
        words.skip(1).collect::<String>().to_uppercase()
    };
    macro_rules! of {
        ($($value:ident)*; $($mask:ident)*) => {
            match kind {
                $(OperandKind::$value => token.parse::<spirv::$value>().ok().map(|value| value as u32),)*
                $(OperandKind::$mask => token.split('|').try_fold(0, |all, flag| {
                    Some(all | spirv::$mask::from_name(&in_capitals(flag))?.bits())
                }),)*
                _ => GLSL_STD_450_INSTRUCTION_TABLE.iter().find(|op| op.opname == token).map(|op| op.opcode.into()),
            }
        };
    }
    let own = of!(Capability AddressingModel MemoryModel ExecutionModel ExecutionMode StorageClass Decoration GroupOperation;
        MemoryAccess FunctionControl LoopControl SelectionControl);
    own.or_else(|| token.parse::<spirv::BuiltIn>().ok().map(|value| value as u32)).or((token == "None").then_some(0))
}

/// The items along the first axis of the entry point of this name.
pub(crate) fn items_of(module: &[u32], name: &CStr) -> Option<u32> {
    let (mut rest, mut entry) = (module.get(5..)?, None);
    loop {
        let (own, later) = rest.split_at_checked((*rest.first()? as usize >> 16).max(1))?;
        let is_named = |words: &[u32]| {
            words
                .iter()
                .flat_map(|word| word.to_le_bytes())
                .take_while(|&byte| byte != 0)
                .eq(name.to_bytes().iter().copied())
        };
        match (Op::from_u32(own[0] & 0xffff), &own[1..]) {
            (Some(Op::EntryPoint), [_, id, text @ ..]) if is_named(text) => entry = Some(*id),
            (Some(Op::ExecutionMode), &[id, mode, items, _, _]) if Some(id) == entry => {
                return (mode == spirv::ExecutionMode::LocalSize as u32).then_some(items);
            }
            _ => {}
        }
        rest = later;
    }
}
