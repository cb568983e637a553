//! Fills in the spelling of an instruction. docs/llvm.md lists what can stand in it.

use super::writer::{Value, Writer};
use super::{type_of, vector_of};
use crate::error::{Result, bail};
use crate::uop::{DType, Id, Scalar};

impl Writer<'_> {
    /// Writes an instruction, and returns its value.
    pub fn instruction(&mut self, node: Id, operands: &[Value], spelling: &str) -> Result<Value> {
        let gated = spelling.split_once(" ? ").and_then(|(gate, arms)| Some((named(gate, operands)?, arms)));
        let Some((gate, arms)) = gated else { return self.lines(node, operands, spelling) };
        let (then, otherwise) = arms.split_once(" : ").unwrap_or((arms, ""));
        if gate.name == "true" {
            return self.lines(node, operands, then);
        }
        self.branch(gate, |this| this.lines(node, operands, then), |this| this.lines(node, operands, otherwise))
    }

    fn lines(&mut self, node: Id, operands: &[Value], spelling: &str) -> Result<Value> {
        let dtype = self.kernel.graph.dtype(node);
        if let Some(value) = named(spelling, operands) {
            return Ok(Value { dtype, ..value.clone() });
        }
        let mut result = Value::new(format!("%t{}", self.number()), dtype);
        if let Some(memory) = operands.first().filter(|_| spelling.starts_with("getelementptr")) {
            result.kind = vector_of(dtype.lanes(), &memory.kind);
        }
        let mut lines = spelling.split_terminator("; ").peekable();
        while let Some(line) = lines.next() {
            if let Some(call) = line.strip_prefix("call ") {
                self.declare(format!("declare {}", fill(call, operands, &result, false)?));
            }
            let text = fill(line, operands, &result, true)?;
            if lines.peek().is_some() || dtype == DType::VOID || line.starts_with("call void") {
                self.line(text);
            } else {
                self.line(format_args!("{} = {text}", result.name));
            }
        }
        Ok(result)
    }
}

/// The operand, if the text is only its hole.
fn named<'v>(text: &str, operands: &'v [Value]) -> Option<&'v Value> {
    if let [b'{', digit @ b'0'..=b'9', b'}'] = text.as_bytes() { operands.get(usize::from(digit - b'0')) } else { None }
}

/// A line with its holes filled. Without `has_values` it has only their types, as a declaration does.
fn fill(mut rest: &str, operands: &[Value], result: &Value, has_values: bool) -> Result<String> {
    let mut text = String::with_capacity(2 * rest.len());
    while let Some((before, (hole, after))) = rest.split_once('{').and_then(|(a, b)| Some((a, b.split_once('}')?))) {
        text += before;
        if push_hole(&mut text, hole, operands, result, has_values).is_none() {
            bail!(Compile, "`{{{hole}}}` stands for nothing in a spelling");
        }
        rest = after;
    }
    Ok(text + rest)
}

fn push_hole(text: &mut String, hole: &str, operands: &[Value], result: &Value, has_values: bool) -> Option<()> {
    let (name, flag) = hole.split_at_checked(1)?;
    let value = if name == "r" { result } else { operands.get(name.parse::<usize>().ok()?)? };
    let (dtype, lane) = (value.dtype, value.dtype.scalar());
    let mut typed = |value: &Value| {
        text.push_str(&value.kind);
        text.extend(has_values.then_some([" ", &value.name]).into_iter().flatten());
    };
    match flag {
        "" if name != "r" => typed(value),
        "a" => typed(&Value::constant(DType::I32, lane.bytes() as u64)),
        "f" => typed(&Value::constant(dtype.with_scalar(Scalar::Bool), 1)),
        "o" => typed(&Value::constant(dtype, u64::MAX >> (64 - lane.bits()))),
        "" | "v" => *text += &value.name,
        "t" => *text += &value.kind,
        "e" => *text += &type_of(if dtype.is_bool() { DType::U8 } else { dtype }),
        "h" => *text += &vector_of(dtype.lanes(), "half"),
        "z" => *text += &lane.bytes().to_string(),
        "m" => *text += &mangled(value),
        _ => {
            let (signed, unsigned) = flag.strip_prefix('?')?.split_once('|')?;
            *text += if lane.is_signed() { signed } else { unsigned };
        }
    }
    Some(())
}

/// A value's type as the name of an intrinsic has it.
fn mangled(Value { kind, dtype, .. }: &Value) -> String {
    let lanes = if dtype.is_vector() { format!("v{}", dtype.lanes()) } else { String::new() };
    match dtype.scalar() {
        _ if kind.contains("ptr") => format!("{lanes}p{}", kind.split(['(', ')']).nth(1).unwrap_or("0")),
        Scalar::Bool => format!("{lanes}i1"),
        lane @ (Scalar::F32 | Scalar::F64) => format!("{lanes}f{}", lane.bits()),
        lane => format!("{lanes}i{}", lane.bits()),
    }
}
