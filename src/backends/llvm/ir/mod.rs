//! LLVM IR as text, in the syntax that every version from 15 on reads. No value in it is undefined or poison.
//!
//! `select` turns a kernel's ops into instructions by the rules, and the rest lays those out in loops.

mod lanes;
mod loops;
mod select;
mod spelling;
mod writer;

use crate::error::{Result, bail};
use crate::lower::Selection;
use crate::lower::render::{Kernel, Renderer};
use crate::rewrite::PatternMatcher;
use crate::uop::{Access, Arg, DType, NestStep, Op, OpDecl, Scalar, StepKind};
use writer::{Value, Writer};

/// How a kernel is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Convention {
    /// `void name(const uint64_t *args, int64_t begin, int64_t end)`, as every kernel for a processor.
    Tasks,
    /// An HSA kernel. Its arguments are the buffers' addresses, then the variables' values.
    AmdGpu,
}

impl Renderer for Convention {
    fn select(&self, selection: &mut Selection<'_>) -> Result<()> {
        select::select(*self, selection)
    }

    fn render(&self, kernel: &Kernel<'_>) -> Result<String> {
        kernel.selected_by(self, |kernel| self.print(kernel))
    }

    fn spells(&self, op: &OpDecl) -> bool {
        crate::backends::cpu::neon_ops().iter().any(|own| **own == *op)
    }

    fn rules(&self) -> PatternMatcher {
        select::with_arm().map(|rules| rules.with_context(Default::default)).unwrap_or_default()
    }
}

impl Convention {
    fn print(&self, kernel: &Kernel<'_>) -> Result<String> {
        let mut writer = Writer::new(*self, kernel);
        for step in kernel.nest.steps() {
            let value = writer.step(step)?;
            writer.values.push(value);
        }
        let mut parameters = Vec::new();
        for (position, &(_, access)) in kernel.params.iter().enumerate() {
            let read_only = if access == Access::Read { " readonly" } else { "" };
            parameters.push(format!("{} noalias{read_only} %p{position}", self.buffer_pointer()));
        }
        parameters.extend((0..kernel.vars.len()).map(|position| format!("i64 %v{position}")));
        let (name, items) = (kernel.name, kernel.items);
        let opening = match self {
            // `noalias` exists only on parameters, so the entry point unpacks its arguments into a call.
            Self::Tasks => {
                parameters.extend(["i64 %begin".into(), "i64 %end".into()]);
                let parameters = parameters.join(", ");
                format!("{}\ndefine internal void @tasks({parameters}) noinline nounwind", entry(kernel, &parameters))
            }
            Self::AmdGpu => format!(
                r#"define amdgpu_kernel void @{name}({}) nounwind "amdgpu-flat-work-group-size"="{items},{items}""#,
                parameters.join(", ")
            ),
        };
        Ok(writer.finish(&opening))
    }

    fn buffer_pointer(self) -> &'static str {
        if self == Self::AmdGpu { "ptr addrspace(1)" } else { "ptr" }
    }

    /// The pointer to an `alloca`, and what follows the `alloca` itself.
    fn stack(self) -> (&'static str, &'static str) {
        if self == Self::AmdGpu { ("ptr addrspace(5)", ", addrspace(5)") } else { ("ptr", "") }
    }
}

fn entry(kernel: &Kernel<'_>, parameters: &str) -> String {
    let mut text = format!("define void @{}(ptr %args, i64 %begin, i64 %end) nounwind {{\n", kernel.name);
    let buffers = (0..kernel.params.len()).map(|position| (format!("%p{position}"), "ptr"));
    let variables = (0..kernel.vars.len()).map(|position| (format!("%v{position}"), "i64"));
    for (slot, (name, kind)) in buffers.chain(variables).enumerate() {
        text += &format!("  {name}.at = getelementptr i64, ptr %args, i64 {slot}\n");
        text += &format!("  {name} = load {kind}, ptr {name}.at, align 8\n");
    }
    text + &format!(
        "  call void @tasks({})\n  ret void\n}}\n",
        parameters.replace(" noalias", "").replace(" readonly", "")
    )
}

impl Writer<'_> {
    /// Writes a step, and returns how it is mentioned.
    fn step(&mut self, step: &NestStep) -> Result<Value> {
        let (kernel, graph, node) = (self.kernel, self.kernel.graph, step.node());
        let (op, dtype) = (graph.op(node), graph.dtype(node));
        match step.kind() {
            StepKind::Compute => {}
            StepKind::Open => return Ok(self.open(step)),
            StepKind::Start => return Ok(self.start(step)),
            StepKind::Fold => return Ok(self.fold(step)),
            _ => return Ok(self.close()),
        }
        let operands: Vec<Value> = step.inputs().iter().map(|&input| self.operand(input)).collect();
        Ok(match (op, graph.arg(node)) {
            (Op::Const, &Arg::Bits(bits)) => Value::constant(dtype, bits),
            (Op::Param, _) => {
                let position = kernel.params.iter().position(|&(param, _)| param == node).unwrap_or(0);
                Value::pointer(format!("%p{position}"), self.convention.buffer_pointer(), dtype)
            }
            (Op::Var, _) => {
                Value::new(format!("%v{}", kernel.vars.iter().position(|&var| var == node).unwrap_or(0)), dtype)
            }
            (Op::Local, _) => self.local(node),
            (Op::Splat, _) => self.splat(&operands[0], dtype.lanes()),
            (Op::Iota, _) => Value::iota(dtype),
            (Op::Concat, _) => self.concat(&operands, dtype),
            (_, Arg::Lanes(lanes)) => self.pick(&operands[0], lanes),
            (Op::Custom, _) if self.totals.contains_key(&node) => self.operand(self.totals[&node]),
            (_, Arg::Custom(decl)) if decl.name == "fold" => operands[0].clone(),
            (_, Arg::Custom(decl)) if !decl.is_generic() || decl.spelling.is_empty() => {
                bail!(Unsupported, "op `{}` has no spelling in LLVM, and was not replaced by a meaning", decl.name)
            }
            // Outside an item loop every item would do the same store.
            (Op::Effect, Arg::Custom(decl)) if self.is_run_by_every_item() && !graph.accesses(node).is_empty() => {
                let item = self.item();
                let is_first = self.emit(DType::BOOL, format_args!("icmp eq {item}, 0"));
                let store = |this: &mut Self| this.instruction(node, &operands, &decl.spelling);
                self.branch(&is_first, store, |_| Ok(Value::nothing()))?
            }
            (_, Arg::Custom(decl)) => self.instruction(node, &operands, &decl.spelling)?,
            _ => bail!(Unsupported, "LLVM has no {op} on {} here", operands.last().map_or(dtype, |last| last.dtype)),
        })
    }
}

/// The type of a value. Halves are held as their bits.
fn type_of(dtype: DType) -> String {
    let lane = match dtype.scalar() {
        Scalar::Bool => "i1".into(),
        Scalar::F32 => "float".into(),
        Scalar::F64 => "double".into(),
        other => format!("i{}", other.bits()),
    };
    vector_of(dtype.lanes(), &lane)
}

fn vector_of(lanes: u16, lane: &str) -> String {
    if lanes > 1 { format!("<{lanes} x {lane}>") } else { lane.into() }
}
