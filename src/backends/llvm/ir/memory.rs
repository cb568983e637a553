//! Loads and stores.

use super::writer::{Value, Writer};
use super::{Convention, suffix_of, type_of, vector_of};
use crate::uop::{DType, Id, Op, Scalar};

fn as_stored(dtype: DType) -> DType {
    if dtype.is_bool() { dtype.with_scalar(Scalar::U8) } else { dtype }
}

/// `llvm.masked.VERB` for this data and these pointers.
fn masked(verb: &str, dtype: DType, pointer: &Value) -> String {
    let space = pointer.kind.split(['(', ')']).nth(1).unwrap_or("0");
    let lanes = if pointer.kind.starts_with('<') { format!("v{}", dtype.lanes()) } else { String::new() };
    format!("masked.{verb}.{}.{lanes}p{space}", suffix_of(dtype))
}

fn alignment(dtype: DType) -> Value {
    Value::int(DType::I32, dtype.scalar().bytes() as i128)
}

impl Writer<'_> {
    /// A pointer, or a vector of them. Only `is_inside` promises that they lie in the buffer.
    fn address(&mut self, memory: &Value, element: DType, index: &Value, is_inside: bool) -> Value {
        let (flag, element) = (if is_inside { " inbounds" } else { "" }, type_of(as_stored(element.with_lanes(1))));
        let name = self.name(format_args!("getelementptr{flag} {element}, {memory}, {index}"));
        Value::pointer(name, &vector_of(index.dtype.lanes(), &memory.kind))
    }

    pub fn load(&mut self, node: Id, operands: &[Value]) -> Value {
        let (graph, gate) = (self.kernel.graph, operands.get(2));
        let (dtype, zeros) = (graph.dtype(node), Value::constant(as_stored(graph.dtype(node)), 0));
        let mask = gate.filter(|gate| gate.dtype.is_vector());
        let lanes = |this: &mut Self| this.load_lanes(&operands[0], &operands[1], mask, &zeros);
        let mut loaded = match gate.filter(|_| mask.is_none()) {
            Some(gate) => self.branch(gate, lanes, |_| zeros.clone()),
            None => lanes(self),
        };
        // A GPU's locals start undefined, and an element that was never written must still have one value.
        if self.convention == Convention::AmdGpu && graph.op(graph.sources(node)[0]) != Op::Param {
            loaded = self.emit(loaded.dtype, format_args!("freeze {loaded}"));
        }
        if dtype.is_bool() { self.compare("icmp ne", &loaded, &zeros) } else { loaded }
    }

    fn load_lanes(&mut self, memory: &Value, index: &Value, mask: Option<&Value>, zeros: &Value) -> Value {
        let (dtype, pointer) = (zeros.dtype, self.address(memory, zeros.dtype, index, mask.is_none()));
        let whole = |this: &mut Self| match index.dtype.is_vector() {
            true => this.load_where(&pointer, &Value::constant(dtype.with_scalar(Scalar::Bool), 1), zeros),
            false => this.read(&pointer, dtype),
        };
        let Some(mask) = mask else { return whole(self) };
        let partial = |this: &mut Self| this.load_where(&pointer, mask, zeros);
        if self.masks_in_one_instruction(dtype) && !index.dtype.is_vector() {
            return partial(self);
        }
        let is_full = self.all(mask);
        self.branch(&is_full, whole, partial)
    }

    /// Elsewhere a masked load is a branch for each lane, which a full mask should not pay for.
    fn masks_in_one_instruction(&self, dtype: DType) -> bool {
        self.convention == Convention::Tasks && self.kernel.target.vector_bytes() >= 32 && dtype.scalar().bytes() >= 4
    }

    fn load_where(&mut self, pointer: &Value, mask: &Value, zeros: &Value) -> Value {
        let name = masked(if pointer.kind.starts_with('<') { "gather" } else { "load" }, zeros.dtype, pointer);
        self.intrinsic(&name, zeros.dtype, &[pointer, &alignment(zeros.dtype), mask, zeros])
    }

    pub fn store(&mut self, operands: &[Value]) -> Value {
        let (value, gate) = (self.as_stored(&operands[2]), operands.get(3));
        let mask = gate.filter(|gate| gate.dtype.is_vector());
        let lanes = |this: &mut Self| this.store_lanes(&operands[0], &operands[1], mask, &value);
        let gated = |this: &mut Self| match gate.filter(|_| mask.is_none()) {
            Some(gate) => this.branch(gate, lanes, |_| Value::nothing()),
            None => lanes(this),
        };
        if !self.is_run_by_every_item() {
            return gated(self);
        }
        let item = self.item();
        let is_first = self.compare("icmp eq", &item, &Value::int(DType::INDEX, 0));
        self.branch(&is_first, gated, |_| Value::nothing());
        Value::nothing()
    }

    fn store_lanes(&mut self, memory: &Value, index: &Value, mask: Option<&Value>, value: &Value) -> Value {
        let pointer = self.address(memory, value.dtype, index, mask.is_none());
        let whole = |this: &mut Self| match index.dtype.is_vector() {
            true => this.store_where(&pointer, &Value::constant(value.dtype.with_scalar(Scalar::Bool), 1), value),
            false => this.write(&pointer, value),
        };
        let Some(mask) = mask else { return whole(self) };
        // Masked stores are slow on some cores, and a tail's mask is nearly always full.
        let is_full = self.all(mask);
        self.branch(&is_full, whole, |this| this.store_where(&pointer, mask, value))
    }

    fn store_where(&mut self, pointer: &Value, mask: &Value, value: &Value) -> Value {
        let name = masked(if pointer.kind.starts_with('<') { "scatter" } else { "store" }, value.dtype, pointer);
        self.intrinsic(&name, DType::VOID, &[value, pointer, &alignment(value.dtype), mask])
    }

    pub fn prefetch(&mut self, node: Id, operands: &[Value]) -> Value {
        // Each copy of an unrolled load carries the same hint.
        let hint = [1, 2].map(|position| operands[position].name.clone());
        if self.last_prefetch.replace(hint.clone()) != Some(hint) && self.convention == Convention::Tasks {
            let element = self.kernel.graph.dtype(self.kernel.graph.sources(node)[1]);
            let pointer = self.address(&operands[1], element, &operands[2], false);
            let [to_read, in_level_two, of_data] = [0, 2, 1].map(|flag| Value::int(DType::I32, flag));
            self.intrinsic("prefetch.p0", DType::VOID, &[&pointer, &to_read, &in_level_two, &of_data]);
        }
        operands[0].clone()
    }
}
