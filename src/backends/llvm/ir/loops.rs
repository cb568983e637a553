//! Loops, accumulators, locals and barriers.

use super::writer::{Value, Writer};
use super::{Convention, type_of};
use crate::error::Result;
use crate::uop::{AxisKind, DType, Id, Op, Step, scalar};

pub(super) struct Loop {
    number: usize,
    /// Its first step.
    position: usize,
    /// `None` for a work group's own point, which is no loop.
    stride: Option<u64>,
    end: Value,
    is_over_items: bool,
    /// The size and the address of each local that ends with a point of the loop.
    locals: Vec<[Value; 2]>,
}

impl Writer<'_> {
    pub fn open(&mut self, step: &Step) -> Value {
        let (count, zero) = (self.operand(step.inputs()[0]), Value::int(DType::INDEX, 0));
        let kind = self.kernel.graph.axis(step.node()).map(|(_, kind)| kind);
        let is_over_items = kind == Some(AxisKind::Item) && self.is_run_by_every_item();
        let (first, end, stride) = match (kind, self.convention) {
            (Some(AxisKind::Thread), Convention::Tasks) => {
                let [begin, end] = ["%begin", "%end"].map(|name| Value::new(name.into(), DType::INDEX));
                (begin, end, Some(1))
            }
            (Some(AxisKind::Thread), Convention::AmdGpu) => (self.coordinate("workgroup"), count, None),
            _ if is_over_items => (self.item(), count, Some(self.kernel.items)),
            _ => (zero, count, Some(1)),
        };
        let (number, position) = (self.number(), self.values.len());
        self.loops.push(Loop { number, position, stride, end: end.clone(), is_over_items, locals: Vec::new() });
        if stride.is_none() {
            return first;
        }
        let (runs, before) = (self.compare("icmp slt", &first, &end), self.block.clone());
        self.line(format_args!("br {runs}, label %loop{number}, label %done{number}"));
        self.label(format!("loop{number}"));
        self.line(format_args!("%r{number} = phi i64 [{}, %{before}], [%r{number}.next, %next{number}]", first.name));
        Value::new(format!("%r{number}"), DType::INDEX)
    }

    pub fn close(&mut self) -> Value {
        let Some(Loop { number, position, stride: Some(stride), end, locals, .. }) = self.loops.pop() else {
            return Value::nothing();
        };
        for [bytes, local] in &locals {
            self.intrinsic("lifetime.end.p0", DType::VOID, &[bytes, local]);
        }
        self.line(format_args!("br label %next{number}"));
        self.label(format!("next{number}"));
        self.line(format_args!("%r{number}.next = add nsw i64 %r{number}, {stride}"));
        let goes_on = self.name(format_args!("icmp slt i64 %r{number}.next, {}", end.name));
        self.line(format_args!("br i1 {goes_on}, label %loop{number}, label %done{number}, !llvm.loop !{number}"));
        let unrolls = self.kernel.nest.short_loop(self.kernel.graph, position).is_some();
        let hint = if unrolls { "full" } else { "disable" };
        self.declare(format!(r#"!{number} = distinct !{{!{number}, !{{!"llvm.loop.unroll.{hint}"}}}}"#));
        self.label(format!("done{number}"));
        Value::nothing()
    }

    /// The address of a new accumulator, which LLVM turns into a register.
    pub fn start(&mut self, step: &Step) -> Value {
        let (graph, dtype) = (self.kernel.graph, self.kernel.graph.dtype(step.node()));
        let identity = scalar::identity(graph.fold_op(step.node()).unwrap_or(Op::Add), dtype.scalar());
        let accumulator = self.alloca("acc", &type_of(dtype), dtype.scalar().bytes());
        self.write(&accumulator, &Value::constant(dtype, identity));
        accumulator
    }

    pub fn fold(&mut self, step: &Step) -> Result<Value> {
        let (kernel, graph) = (self.kernel, self.kernel.graph);
        let (fold, dtype) = (graph.fold_op(step.node()).unwrap_or(Op::Add), graph.dtype(step.node()));
        let accumulator = self.values[step.inputs()[0] as usize].clone();
        let total = self.read(&accumulator, dtype);
        let folded = if let Some(factors) = kernel.fused_factors(step) {
            let [a, b] = [0, 1].map(|side| self.operand(factors[side]));
            self.lanewise(Op::Fma, dtype, &[a, b, total])?
        } else {
            let term = self.operand(step.inputs()[1]);
            self.lanewise(fold, dtype, &[total, term])?
        };
        Ok(self.write(&accumulator, &folded))
    }

    pub fn local(&mut self, node: Id) -> Value {
        let bytes = self.kernel.graph.size(node).max(1) * self.kernel.graph.dtype(node).bytes() as u64;
        let array = format!("[{bytes} x i8]");
        if self.is_run_by_every_item() {
            let name = format!("@local{}", self.number());
            self.declare(format!("{name} = internal addrspace(3) global {array} undef, align 16"));
            return Value::pointer(name, "ptr addrspace(3)");
        }
        if self.convention == Convention::AmdGpu {
            return self.alloca("local", &array, 16);
        }
        let local = self.alloca("local", &array, 64);
        if !self.loops.is_empty() {
            let bytes = Value::int(DType::I64, bytes.into());
            self.intrinsic("lifetime.start.p0", DType::VOID, &[&bytes, &local]);
            self.loops.last_mut().into_iter().for_each(|around| around.locals.push([bytes.clone(), local.clone()]));
        }
        // An element that was never written must still have one value, or a guard on it could be dropped.
        self.line(format_args!(r#"call void asm "", "=*m"(ptr elementtype({array}) {})"#, local.name));
        local
    }

    /// Whether all items of a work group do the same here, outside every loop over them.
    pub fn is_run_by_every_item(&self) -> bool {
        self.kernel.items > 1 && self.loops.iter().all(|around| !around.is_over_items)
    }

    pub fn item(&mut self) -> Value {
        self.coordinate("workitem")
    }

    fn coordinate(&mut self, of: &str) -> Value {
        let id = self.intrinsic(&format!("amdgcn.{of}.id.x"), DType::U32, &[]);
        self.convert("zext", &id, DType::INDEX)
    }

    pub fn barrier(&mut self) {
        self.line(r#"fence syncscope("workgroup") release"#);
        self.intrinsic("amdgcn.s.barrier", DType::VOID, &[]);
        self.line(r#"fence syncscope("workgroup") acquire"#);
    }
}
