//! Assembles SPIR-V 1.5 from the text that `spirv-as` reads, with one instruction on each line and floats as their bits.

use std::sync::LazyLock;

use hashbrown::HashMap;
use rspirv::binary::Assemble;
use rspirv::dr::{Instruction, ModuleHeader, Operand};
use rspirv::grammar::{self, GLSL_STD_450_INSTRUCTION_TABLE, INSTRUCTION_TABLE, OperandKind};
use rspirv::spirv::{self, Op};

use crate::error::{Result, bail};

pub(crate) fn assemble(text: &str) -> Result<Vec<u32>> {
    let (mut ids, mut longs, mut words) = (HashMap::new(), Vec::new(), Vec::new());
    let mut id = |name| {
        let next = ids.len() as u32 + 1;
        *ids.entry(name).or_insert(next)
    };
    for (line, number) in text.lines().zip(1..) {
        let tokens: Vec<&str> = line.split_whitespace().take_while(|token| !token.starts_with(';')).collect();
        let (result, name, rest) = match tokens[..] {
            [] => continue,
            [result, "=", name, ref rest @ ..] => (Some(id(result)), name, rest),
            [name, ref rest @ ..] => (None, name, rest),
        };
        longs.extend(result.filter(|_| name == "OpTypeInt" && rest.first() == Some(&"64")));
        match instruction(name, result, rest, &mut id, &longs) {
            Ok(instruction) => instruction.assemble_into(&mut words),
            Err(token) => bail!(Compile, "line {number} of its SPIR-V: {token:?} means nothing in {:?}", line.trim()),
        }
    }
    let mut header = ModuleHeader::new(ids.len() as u32 + 1);
    header.set_version(1, 5);
    Ok([header.assemble(), words].concat())
}

/// The error is the token that does not fit. `longs` are the types of 64-bit integers.
fn instruction<'a>(
    name: &'a str,
    result_id: Option<u32>,
    tokens: &[&'a str],
    id: &mut impl FnMut(&'a str) -> u32,
    longs: &[u32],
) -> Result<Instruction, &'a str> {
    static CLASSES: LazyLock<HashMap<&str, &grammar::Instruction>> =
        LazyLock::new(|| INSTRUCTION_TABLE.iter().map(|class| (class.opname, class)).collect());
    let class = *name.strip_prefix("Op").and_then(|name| CLASSES.get(name)).ok_or(name)?;
    let mut kinds = class.operands.iter().map(|operand| operand.kind).filter(|&kind| kind != OperandKind::IdResult);
    let (mut operands, mut kind) = (Vec::new(), OperandKind::IdRef);
    for &token in tokens {
        kind = kinds.next().unwrap_or(kind);
        let digits = token.trim_start_matches('!');
        let number = digits.strip_prefix("0x").map_or(digits.parse(), |hex| i128::from_str_radix(hex, 16)).ok();
        let is_long = class.opcode == Op::Constant && digits == token && longs.contains(&id(tokens[0]));
        operands.push(match (token.strip_prefix('"').and_then(|rest| rest.strip_suffix('"')), number) {
            _ if token.starts_with('%') => Operand::IdRef(id(token)),
            (Some(text), _) => Operand::LiteralString(text.into()),
            (_, Some(number)) if is_long => Operand::LiteralBit64(number as u64),
            _ => Operand::LiteralBit32(number.map(|own| own as u32).or_else(|| enumerant(kind, token)).ok_or(token)?),
        });
    }
    let is_typed = class.operands.first().is_some_and(|first| first.kind == OperandKind::IdResultType);
    let result_type = (is_typed && !tokens.is_empty()).then(|| operands.remove(0).id_ref_any()).flatten();
    Ok(Instruction { class, result_type, result_id, operands })
}

fn enumerant(kind: OperandKind, token: &str) -> Option<u32> {
    let is_named = |flag: &str, name: &str| name.replace('_', "").eq_ignore_ascii_case(flag);
    macro_rules! of {
        ($($value:ident)*; $($mask:ident)*) => {
            match kind {
                $(OperandKind::$value => token.parse::<spirv::$value>().ok().map(|value| value as u32),)*
                $(OperandKind::$mask => token.split('|').try_fold(0, |all, flag| {
                    Some(all | spirv::$mask::all().iter_names().find(|known| is_named(flag, known.0))?.1.bits())
                }),)*
                _ => GLSL_STD_450_INSTRUCTION_TABLE.iter().find(|op| op.opname == token).map(|op| op.opcode.into()),
            }
        };
    }
    let own = of!(Capability AddressingModel MemoryModel ExecutionModel ExecutionMode StorageClass Decoration GroupOperation;
        MemoryAccess FunctionControl LoopControl SelectionControl);
    own.or_else(|| token.parse::<spirv::BuiltIn>().ok().map(|value| value as u32)).or((token == "None").then_some(0))
}
