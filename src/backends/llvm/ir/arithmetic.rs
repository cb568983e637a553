//! Lanewise ops. An operand that would make an instruction undefined is replaced before it gets there.

use super::writer::{Value, Writer};
use super::{Convention, suffix_of, vector_of};
use crate::error::{Result, bail, ensure};
use crate::uop::{Bounds, DType, Op, Scalar};

fn is_half(dtype: DType) -> bool {
    matches!(dtype.scalar(), Scalar::F16 | Scalar::BF16)
}

impl Writer<'_> {
    pub fn lanewise(&mut self, op: Op, dtype: DType, operands: &[Value]) -> Result<Value> {
        let (a, b) = (&operands[0], &operands[operands.len().min(2) - 1]);
        Ok(match op {
            Op::Cast => self.cast(a, dtype)?,
            Op::Where => self.select(a, b, &operands[2]),
            _ if is_half(a.dtype) => bail!(Unsupported, "the target does not say that it lacks {op} on {}", a.dtype),
            _ if a.dtype.is_float() => self.float(op, operands)?,
            Op::Lt => self.compare(if a.dtype.scalar().is_signed() { "icmp slt" } else { "icmp ult" }, a, b),
            Op::Ne | Op::Eq => self.compare(&format!("icmp {op}"), a, b),
            Op::And | Op::Or | Op::Xor => self.binary(op.name(), a, b),
            Op::Add | Op::Max if dtype.is_bool() => self.binary("or", a, b),
            Op::Mul if dtype.is_bool() => self.binary("and", a, b),
            Op::Max => {
                let sign = if dtype.scalar().is_signed() { 's' } else { 'u' };
                self.intrinsic(&format!("{sign}max.{}", suffix_of(dtype)), dtype, &[a, b])
            }
            Op::Add | Op::Sub | Op::Mul => {
                let is_exact =
                    dtype.scalar().is_signed() && !Bounds::might_wrap(op, dtype.scalar(), &[a.bounds, b.bounds]);
                self.binary(&format!("{op}{}", if is_exact { " nsw" } else { "" }), a, b)
            }
            Op::Neg => self.binary("sub", &Value::int(dtype, 0), a),
            Op::Shl | Op::Shr => self.shift(op, a, b),
            Op::CDiv | Op::CMod | Op::FloorDiv | Op::FloorMod => self.divide(op, a, b),
            _ => bail!(Unsupported, "{op} is not defined on {dtype}"),
        })
    }

    fn float(&mut self, op: Op, operands: &[Value]) -> Result<Value> {
        let (a, b, dtype) = (&operands[0], &operands[operands.len().min(2) - 1], operands[0].dtype);
        Ok(match op {
            Op::Add | Op::Sub | Op::Mul | Op::Div => self.binary(&format!("f{op}"), a, b),
            Op::Neg => self.emit(dtype, format_args!("fneg {a}")),
            Op::Recip => self.binary("fdiv", &Value::int(dtype, 1), a),
            Op::Lt => self.compare("fcmp olt", a, b),
            Op::Ne => self.compare("fcmp une", a, b),
            Op::Eq => self.compare("fcmp oeq", a, b),
            Op::Max if b.is_number => self.float_max(b, a),
            Op::Max => self.float_max(a, b),
            _ => {
                let needs_library = !matches!(op, Op::Fma | Op::Sqrt | Op::Trunc);
                let has_library = self.convention == Convention::Tasks;
                ensure!(has_library || !needs_library, Unsupported, "LLVM has no {op} on {dtype} for a GPU");
                self.intrinsic(&format!("{op}.{}", suffix_of(dtype)), dtype, &operands.iter().collect::<Vec<_>>())
            }
        })
    }

    /// `a > b ? a : b` is one instruction and keeps a NaN in `b`. One in `a` becomes all ones, which takes only an `or`.
    fn float_max(&mut self, a: &Value, b: &Value) -> Value {
        let is_greater = self.compare("fcmp ogt", a, b);
        let greater = self.select(&is_greater, a, b);
        if a.is_number {
            return greater;
        }
        let is_nan = self.compare("fcmp uno", a, a);
        self.select(&is_nan, &Value::constant(a.dtype, u64::MAX >> (64 - a.dtype.scalar().bits())), &greater)
    }

    fn shift(&mut self, op: Op, value: &Value, count: &Value) -> Value {
        let (dtype, most) = (value.dtype, i128::from(value.dtype.scalar().bits()) - 1);
        let instruction = match op {
            Op::Shl => "shl",
            _ if dtype.scalar().is_signed() => "ashr",
            _ => "lshr",
        };
        if count.bounds.within(Bounds::new(0, most)) {
            return self.binary(instruction, value, count);
        }
        let most = Value::int(dtype, most);
        let is_inside = self.compare("icmp ule", count, &most);
        let count = self.select(&is_inside, count, &most);
        let shifted = self.binary(instruction, value, &count);
        if instruction == "ashr" { shifted } else { self.select(&is_inside, &shifted, &Value::int(dtype, 0)) }
    }

    fn divide(&mut self, op: Op, a: &Value, b: &Value) -> Value {
        let (dtype, divides) = (a.dtype, matches!(op, Op::CDiv | Op::FloorDiv));
        let (zero, one) = (Value::int(dtype, 0), Value::int(dtype, 1));
        // Each divisor that could trap, and what the op gives for it.
        let (mut divisor, mut exceptions) = (b.clone(), Vec::new());
        for special in [0, -1].into_iter().filter(|&special| b.bounds.contains(special)) {
            let is_special = self.compare("icmp eq", b, &Value::int(dtype, special));
            divisor = self.select(&is_special, &one, &divisor);
            let outcome = match (special, divides) {
                (0, false) => a.clone(),
                (-1, true) => self.binary("sub", &zero, a),
                _ => zero.clone(),
            };
            exceptions.push((is_special, outcome));
        }
        let is_signed = a.bounds.min() < 0 || b.bounds.min() < 0;
        let instruction = format!("{}{}", if is_signed { 's' } else { 'u' }, if divides { "div" } else { "rem" });
        let mut result = self.binary(&instruction, a, &divisor);
        if is_signed && matches!(op, Op::FloorDiv | Op::FloorMod) {
            let (remainder, signs) = (self.binary("srem", a, &divisor), self.binary("xor", a, &divisor));
            let (is_inexact, is_negative) =
                (self.compare("icmp ne", &remainder, &zero), self.compare("icmp slt", &signs, &zero));
            let rounds = self.binary("and", &is_inexact, &is_negative);
            let rounded =
                if divides { self.binary("sub", &result, &one) } else { self.binary("add", &result, &divisor) };
            result = self.select(&rounds, &rounded, &result);
        }
        exceptions.iter().fold(result, |result, (is_special, outcome)| self.select(is_special, outcome, &result))
    }

    fn cast(&mut self, value: &Value, to: DType) -> Result<Value> {
        let (from, lane) = (value.dtype.scalar(), to.scalar());
        let halves = vector_of(to.lanes(), "half");
        let instruction = match (from, lane) {
            _ if from == lane => return Ok(value.clone()),
            (Scalar::F16, Scalar::F32) => {
                let half = self.name(format_args!("bitcast {value} to {halves}"));
                return Ok(self.convert("fpext", &Value { kind: halves, name: half, ..value.clone() }, to));
            }
            (Scalar::F32, Scalar::F16) => {
                let half = self.name(format_args!("fptrunc {value} to {halves}"));
                return Ok(self.convert("bitcast", &Value { kind: halves, name: half, ..value.clone() }, to));
            }
            _ if is_half(value.dtype) || is_half(to) => {
                bail!(Unsupported, "the target does not say that it lacks a cast from {} to {to}", value.dtype)
            }
            (_, Scalar::Bool) => return self.lanewise(Op::Ne, to, &[value.clone(), Value::int(value.dtype, 0)]),
            (Scalar::F32, Scalar::F64) => "fpext",
            (Scalar::F64, Scalar::F32) => "fptrunc",
            _ if from.is_float() => return Ok(self.saturate(value, to)),
            // Most processors convert signed integers faster.
            _ if lane.is_float() && from.is_int() && value.bounds.within(Bounds::of(from.to_int(true))) => "sitofp",
            _ if lane.is_float() => "uitofp",
            (Scalar::Bool, _) => "zext",
            _ if from.bits() == lane.bits() => return Ok(Value::new(value.name.clone(), to)),
            _ if from.bits() > lane.bits() => "trunc",
            _ if from.is_signed() => "sext",
            _ => "zext",
        };
        Ok(self.convert(instruction, value, to))
    }

    /// LLVM's own saturating casts go lane by lane on x86.
    fn saturate(&mut self, value: &Value, to: DType) -> Value {
        // Both edges are powers of two or zero, so they are exact as floats. NaN passes no test.
        let limits = Bounds::of(to.scalar());
        let [low, high] = [limits.min(), limits.max() + 1].map(|edge| Value::int(value.dtype, edge));
        let (above, below) = (self.compare("fcmp ogt", value, &low), self.compare("fcmp olt", value, &high));
        let is_inside = self.binary("and", &above, &below);
        let safe = self.select(&is_inside, value, &Value::int(value.dtype, 0));
        let mut result = self.convert(if to.scalar().is_signed() { "fptosi" } else { "fptoui" }, &safe, to);
        for (test, edge, limit) in [("fcmp ole", low, limits.min()), ("fcmp oge", high, limits.max())] {
            let is_past = self.compare(test, value, &edge);
            result = self.select(&is_past, &Value::int(to, limit), &result);
        }
        result
    }
}
