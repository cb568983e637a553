//! Loops, accumulators and locals.

use super::writer::{Value, Writer};
use super::{Convention, type_of};
use crate::uop::{AxisKind, DType, Id, NestStep, Op, scalar};

pub(super) struct Loop {
    number: usize,
    /// Its first step.
    position: usize,
    /// `None` for a work group's own point, which is no loop.
    stride: Option<u64>,
    end: Value,
    is_over_items: bool,
    /// The size and the address of each local that ends with a point of the loop.
    locals: Vec<String>,
}

impl Writer<'_> {
    pub fn open(&mut self, step: &NestStep) -> Value {
        let (count, zero) = (self.operand(step.inputs()[0]), Value::constant(DType::INDEX, 0));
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
        let (runs, before) =
            (self.emit(DType::BOOL, format_args!("icmp slt {first}, {}", end.name)), self.block.clone());
        self.line(format_args!("br {runs}, label %loop{number}, label %done{number}"));
        self.label(format!("loop{number}"));
        self.line(format_args!("%r{number} = phi i64 [{}, %{before}], [%r{number}.next, %next{number}]", first.name));
        Value::new(format!("%r{number}"), DType::INDEX)
    }

    pub fn close(&mut self) -> Value {
        let Some(Loop { number, position, stride: Some(stride), end, locals, .. }) = self.loops.pop() else {
            return Value::nothing();
        };
        locals.iter().for_each(|local| self.lifetime("end", local));
        self.line(format_args!("br label %next{number}"));
        self.label(format!("next{number}"));
        self.line(format_args!("%r{number}.next = add nsw i64 %r{number}, {stride}"));
        let goes_on = self.emit(DType::BOOL, format_args!("icmp slt i64 %r{number}.next, {}", end.name));
        self.line(format_args!("br {goes_on}, label %loop{number}, label %done{number}, !llvm.loop !{number}"));
        let unrolls = self.kernel.nest.short_loop(self.kernel.graph, position).is_some();
        let hint = if unrolls { "full" } else { "disable" };
        self.declare(format!(r#"!{number} = distinct !{{!{number}, !{{!"llvm.loop.unroll.{hint}"}}}}"#));
        self.label(format!("done{number}"));
        Value::nothing()
    }

    /// The address of a new accumulator, which LLVM turns into a register.
    pub fn start(&mut self, step: &NestStep) -> Value {
        let (graph, dtype) = (self.kernel.graph, self.kernel.graph.dtype(step.node()));
        let identity = scalar::identity(graph.fold_op(step.node()).unwrap_or(Op::Add), dtype.scalar());
        let accumulator = self.alloca("acc", &type_of(dtype), dtype, dtype.scalar().bytes());
        self.totals.extend(self.kernel.total(step.node()).map(|total| (total, self.values.len() as u32)));
        self.write(&accumulator, &Value::constant(dtype, identity));
        accumulator
    }

    pub fn fold(&mut self, step: &NestStep) -> Value {
        let (accumulator, value) = (self.values[step.inputs()[0] as usize].clone(), self.operand(step.inputs()[1]));
        self.write(&accumulator, &value)
    }

    pub fn local(&mut self, node: Id) -> Value {
        let dtype = self.kernel.graph.dtype(node);
        let bytes = self.kernel.graph.size(node).max(1) * dtype.bytes() as u64;
        let array = format!("[{bytes} x i8]");
        if self.is_run_by_every_item() {
            let name = format!("@local{}", self.number());
            self.declare(format!("{name} = internal addrspace(3) global {array} undef, align 16"));
            return Value::pointer(name, "ptr addrspace(3)", dtype);
        }
        if self.convention == Convention::AmdGpu {
            return self.alloca("local", &array, dtype, 16);
        }
        let local = self.alloca("local", &array, dtype, 64);
        if !self.loops.is_empty() {
            let extent = format!("i64 {bytes}, {local}");
            self.lifetime("start", &extent);
            self.loops.last_mut().into_iter().for_each(|around| around.locals.push(extent.clone()));
        }
        // An element that was never written must still have one value, or a guard on it could be dropped.
        self.line(format_args!(r#"call void asm "", "=*m"(ptr elementtype({array}) {})"#, local.name));
        local
    }

    fn lifetime(&mut self, edge: &str, extent: &str) {
        self.declare(format!("declare void @llvm.lifetime.{edge}.p0(i64, ptr)"));
        self.line(format_args!("call void @llvm.lifetime.{edge}.p0({extent})"));
    }

    /// Whether all items of a work group do the same here, outside every loop over them.
    pub fn is_run_by_every_item(&self) -> bool {
        self.kernel.items > 1 && self.loops.iter().all(|around| !around.is_over_items)
    }

    pub fn item(&mut self) -> Value {
        self.coordinate("workitem")
    }

    fn coordinate(&mut self, of: &str) -> Value {
        self.declare(format!("declare i32 @llvm.amdgcn.{of}.id.x()"));
        let id = self.emit(DType::U32, format_args!("call i32 @llvm.amdgcn.{of}.id.x()"));
        self.emit(DType::INDEX, format_args!("zext {id} to i64"))
    }
}
