//! Values, instructions and basic blocks.

use std::collections::BTreeSet;
use std::fmt::{self, Write};

use super::loops::Loop;
use super::{Convention, type_of};
use crate::lower::render::Kernel;
use crate::uop::{Bounds, DType, Scalar, StepKind, scalar};

/// A value as the text mentions it. It is displayed with its type.
#[derive(Clone)]
pub(super) struct Value {
    pub name: String,
    pub kind: String,
    /// `void` for a pointer.
    pub dtype: DType,
    pub bounds: Bounds,
    /// It is a constant other than NaN.
    pub is_number: bool,
}

impl Value {
    pub fn new(name: String, dtype: DType) -> Self {
        Self { name, kind: type_of(dtype), dtype, bounds: Bounds::of(dtype.scalar()), is_number: false }
    }

    pub fn pointer(name: String, kind: &str) -> Self {
        Self { kind: kind.into(), ..Self::new(name, DType::VOID) }
    }

    /// What a statement gives.
    pub fn nothing() -> Self {
        Self::new(String::new(), DType::VOID)
    }

    pub fn constant(dtype: DType, bits: u64) -> Self {
        let is_number = !scalar::to_float(dtype.scalar(), bits).is_nan();
        match bits {
            0 if dtype.is_vector() => Self { is_number, ..Self::new("zeroinitializer".into(), dtype) },
            _ => Self { is_number, ..Self::of_lanes(dtype, |_| bits) },
        }
    }

    pub fn int(dtype: DType, value: i128) -> Self {
        Self::constant(dtype, scalar::from_int(dtype.scalar(), value))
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
    pub last_prefetch: Option<[String; 2]>,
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
            last_prefetch: None,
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

    /// The value of an earlier step, with the bounds of its node.
    pub fn operand(&mut self, position: u32) -> Value {
        let (step, graph) = (&self.kernel.nest.steps()[position as usize], self.kernel.graph);
        let mut value = self.values[position as usize].clone();
        if step.kind() == StepKind::Start {
            value = self.read(&value, graph.dtype(step.node()));
        }
        Value { bounds: graph.bounds(step.node()), ..value }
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

    /// Writes an instruction, and returns the name of its result.
    pub fn name(&mut self, instruction: impl fmt::Display) -> String {
        let name = format!("%t{}", self.number());
        self.line(format_args!("{name} = {instruction}"));
        name
    }

    pub fn emit(&mut self, dtype: DType, instruction: impl fmt::Display) -> Value {
        Value::new(self.name(instruction), dtype)
    }

    pub fn binary(&mut self, instruction: &str, a: &Value, b: &Value) -> Value {
        self.emit(a.dtype, format_args!("{instruction} {a}, {}", b.name))
    }

    pub fn compare(&mut self, instruction: &str, a: &Value, b: &Value) -> Value {
        self.emit(a.dtype.with_scalar(Scalar::Bool), format_args!("{instruction} {a}, {}", b.name))
    }

    pub fn select(&mut self, condition: &Value, a: &Value, b: &Value) -> Value {
        self.emit(a.dtype, format_args!("select {condition}, {a}, {b}"))
    }

    pub fn convert(&mut self, instruction: &str, value: &Value, to: DType) -> Value {
        self.emit(to, format_args!("{instruction} {value} to {}", type_of(to)))
    }

    /// Declares and calls `llvm.NAME`.
    pub fn intrinsic(&mut self, name: &str, result: DType, arguments: &[&Value]) -> Value {
        let list = |text: fn(&&Value) -> String| arguments.iter().map(text).collect::<Vec<_>>().join(", ");
        let kind = if result == DType::VOID { "void".into() } else { type_of(result) };
        self.declare(format!("declare {kind} @llvm.{name}({})", list(|argument| argument.kind.clone())));
        let call = format!("call {kind} @llvm.{name}({})", list(|argument| argument.to_string()));
        if result != DType::VOID {
            return self.emit(result, call);
        }
        self.line(call);
        Value::nothing()
    }

    /// Room on the stack. It is made in the entry block, so that a loop does not make it again.
    pub fn alloca(&mut self, stem: &str, kind: &str, alignment: usize) -> Value {
        let (name, (pointer, space)) = (format!("%{stem}{}", self.number()), self.convention.stack());
        _ = writeln!(self.allocas, "  {name} = alloca {kind}, align {alignment}{space}");
        Value::pointer(name, pointer)
    }

    /// Loads from a pointer that is aligned for one lane.
    pub fn read(&mut self, pointer: &Value, dtype: DType) -> Value {
        self.emit(dtype, format_args!("load {}, {pointer}, align {}", type_of(dtype), dtype.scalar().bytes()))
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
        then: impl FnOnce(&mut Self) -> Value,
        otherwise: impl FnOnce(&mut Self) -> Value,
    ) -> Value {
        let number = self.number();
        self.declare(r#"!0 = !{!"branch_weights", i32 15, i32 1}"#.into());
        self.line(format_args!("br {condition}, label %then{number}, label %else{number}, !prof !0"));
        self.label(format!("then{number}"));
        let (first, first_block) = (then(self), self.block.clone());
        self.line(format_args!("br label %join{number}"));
        self.label(format!("else{number}"));
        let (second, second_block) = (otherwise(self), self.block.clone());
        self.line(format_args!("br label %join{number}"));
        self.label(format!("join{number}"));
        if first.dtype == DType::VOID {
            return first;
        }
        self.emit(
            first.dtype,
            format_args!("phi {} [{}, %{first_block}], [{}, %{second_block}]", first.kind, first.name, second.name),
        )
    }
}
