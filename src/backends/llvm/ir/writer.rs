//! Values, instructions and basic blocks.

use std::collections::BTreeSet;
use std::fmt::{self, Write};

use super::loops::Loop;
use super::{Convention, type_of};
use crate::error::Result;
use crate::lower::render::Kernel;
use crate::uop::{DType, IdMap, Scalar, StepKind, scalar};

/// A value as the text mentions it. It is displayed with its type.
#[derive(Clone)]
pub(super) struct Value {
    pub name: String,
    pub kind: String,
    /// For memory, that of an element; for an address, that of its index.
    pub dtype: DType,
}

impl Value {
    pub fn new(name: String, dtype: DType) -> Self {
        Self { name, kind: type_of(dtype), dtype }
    }

    pub fn pointer(name: String, kind: &str, dtype: DType) -> Self {
        Self { name, kind: kind.into(), dtype }
    }

    /// What a statement gives.
    pub fn nothing() -> Self {
        Self::new(String::new(), DType::VOID)
    }

    pub fn constant(dtype: DType, bits: u64) -> Self {
        match bits {
            0 if dtype.is_vector() => Self::new("zeroinitializer".into(), dtype),
            _ => Self::of_lanes(dtype, |_| bits),
        }
    }

    pub fn iota(dtype: DType) -> Self {
        Self::of_lanes(dtype, u64::from)
    }

    pub fn of_lanes(dtype: DType, bits: impl Fn(u16) -> u64) -> Self {
        let (lane, kind) = (dtype.scalar(), type_of(dtype.with_lanes(1)));
        if !dtype.is_vector() {
            return Self::new(literal(lane, bits(0)), dtype);
        }
        let lanes: Vec<String> = (0..dtype.lanes()).map(|at| format!("{kind} {}", literal(lane, bits(at)))).collect();
        Self::new(format!("<{}>", lanes.join(", ")), dtype)
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kind, self.name)
    }
}

/// Floats of either width are written as the `double` of the same value.
fn literal(lane: Scalar, bits: u64) -> String {
    match lane {
        Scalar::Bool => (bits != 0).to_string(),
        Scalar::F32 if f32::from_bits(bits as u32).is_nan() => {
            format!("0x{:016X}", (bits >> 31) << 63 | 0x7ff << 52 | (bits & 0x7f_ffff) << 29)
        }
        Scalar::F32 | Scalar::F64 => {
            let value = scalar::to_float(lane, bits);
            let decimal = format!("{value:?}");
            if decimal.contains('.') { decimal } else { format!("0x{:016X}", value.to_bits()) }
        }
        _ => (scalar::wrap(lane.to_int(true), bits) as i64).to_string(),
    }
}

pub(super) struct Writer<'a> {
    pub convention: Convention,
    pub kernel: &'a Kernel<'a>,
    /// The value of each step so far. That of an accumulator is its address.
    pub values: Vec<Value>,
    /// The loops that are open, outermost first.
    pub loops: Vec<Loop>,
    /// The label of the block that is being written.
    pub block: String,
    /// The step that started the accumulator of each total.
    pub totals: IdMap<u32>,
    declarations: BTreeSet<String>,
    allocas: String,
    body: String,
    numbers: usize,
}

impl<'a> Writer<'a> {
    pub fn new(convention: Convention, kernel: &'a Kernel<'a>) -> Self {
        Self {
            convention,
            kernel,
            values: Vec::with_capacity(kernel.nest.steps().len()),
            loops: Vec::new(),
            block: "entry".into(),
            totals: IdMap::default(),
            declarations: BTreeSet::new(),
            allocas: String::new(),
            body: String::new(),
            numbers: 0,
        }
    }

    /// The module, given the function's header.
    pub fn finish(self, opening: &str) -> String {
        let Self { declarations, allocas, body, .. } = self;
        let declarations: String = declarations.into_iter().map(|line| line + "\n").collect();
        format!("{declarations}\n{opening} {{\nentry:\n{allocas}{body}  ret void\n}}\n")
    }

    /// The value of an earlier step.
    pub fn operand(&mut self, position: u32) -> Value {
        let value = self.values[position as usize].clone();
        if self.kernel.nest.steps()[position as usize].kind() != StepKind::Start {
            return value;
        }
        let (kind, alignment) = (type_of(value.dtype), value.dtype.scalar().bytes());
        self.emit(value.dtype, format_args!("load {kind}, {value}, align {alignment}"))
    }

    pub fn number(&mut self) -> usize {
        self.numbers += 1;
        self.numbers
    }

    /// Adds a line to the top of the module, once.
    pub fn declare(&mut self, line: String) {
        self.declarations.insert(line);
    }

    pub fn line(&mut self, text: impl fmt::Display) {
        _ = writeln!(self.body, "  {text}");
    }

    /// Writes an instruction, and returns its result.
    pub fn emit(&mut self, dtype: DType, instruction: impl fmt::Display) -> Value {
        let name = format!("%t{}", self.number());
        self.line(format_args!("{name} = {instruction}"));
        Value::new(name, dtype)
    }

    /// Room on the stack. It is made in the entry block, so that a loop does not make it again.
    pub fn alloca(&mut self, stem: &str, kind: &str, dtype: DType, alignment: usize) -> Value {
        let (name, (pointer, space)) = (format!("%{stem}{}", self.number()), self.convention.stack());
        _ = writeln!(self.allocas, "  {name} = alloca {kind}, align {alignment}{space}");
        Value::pointer(name, pointer, dtype)
    }

    pub fn write(&mut self, pointer: &Value, value: &Value) -> Value {
        self.line(format_args!("store {value}, {pointer}, align {}", value.dtype.scalar().bytes()));
        Value::nothing()
    }

    pub fn label(&mut self, label: String) {
        _ = writeln!(self.body, "{label}:");
        self.block = label;
    }

    /// Runs only the arm that a scalar condition picks, and gives its value. The first is taken to be the likelier.
    pub fn branch(
        &mut self,
        condition: &Value,
        then: impl FnOnce(&mut Self) -> Result<Value>,
        otherwise: impl FnOnce(&mut Self) -> Result<Value>,
    ) -> Result<Value> {
        let number = self.number();
        self.declare(r#"!0 = !{!"branch_weights", i32 15, i32 1}"#.into());
        self.line(format_args!("br {condition}, label %then{number}, label %else{number}, !prof !0"));
        self.label(format!("then{number}"));
        let (first, first_block) = (then(self)?, self.block.clone());
        self.line(format_args!("br label %join{number}"));
        self.label(format!("else{number}"));
        let (second, second_block) = (otherwise(self)?, self.block.clone());
        self.line(format_args!("br label %join{number}"));
        self.label(format!("join{number}"));
        if first.dtype == DType::VOID {
            return Ok(first);
        }
        Ok(self.emit(
            first.dtype,
            format_args!("phi {} [{}, %{first_block}], [{}, %{second_block}]", first.kind, first.name, second.name),
        ))
    }
}
