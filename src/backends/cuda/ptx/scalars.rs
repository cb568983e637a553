//! The instructions for one lane of each op.

use super::emitter::Class::{Double, Half, Predicate, Word};
use super::emitter::Operand::Integer;
use super::emitter::{Class, Emitter, Lanes, Operand, emit, pure};
use crate::error::{Result, bail};
use crate::uop::{Bounds, Op, Scalar};

/// The type that instructions on a scalar have.
fn suffix(scalar: Scalar) -> &'static str {
    match (scalar, Class::of(scalar), scalar.is_signed()) {
        (Scalar::F32, ..) => "f32",
        (Scalar::F64, ..) => "f64",
        (_, Double, true) => "s64",
        (_, Double, false) => "u64",
        (_, _, true) => "s32",
        _ => "u32",
    }
}

/// A lane, and what is known of it.
#[derive(Clone, Copy)]
pub(super) struct Lane {
    pub value: Operand,
    pub bounds: Bounds,
}

impl Emitter {
    pub fn constant(&mut self, scalar: Scalar, bits: u64) -> Operand {
        let class = Class::of(scalar);
        match scalar {
            Scalar::Bool => pure!(self, class, "setp.ne.u32", "{bits}, 0"),
            _ if scalar.is_int() => Integer(bits as i64),
            _ => self.pure(class, &format!("mov.{}", class.name()), &format!("{bits:#x}")),
        }
    }

    /// Extends an integer below 32 bits from its own low bits.
    pub fn extended(&mut self, scalar: Scalar, value: Operand) -> Operand {
        match scalar.bits() {
            bits @ ..32 if scalar.is_signed() => pure!(self, Word, "bfe.s32", "{value}, 0, {bits}"),
            bits @ ..32 => pure!(self, Word, "and.b32", "{value}, {}", (1 << bits) - 1),
            _ => value,
        }
    }

    pub fn select(&mut self, class: Class, condition: Operand, yes: Operand, no: Operand) -> Operand {
        if class != Predicate {
            let name = class.name();
            return pure!(self, class, "selp.{name}", "{yes}, {no}, {condition}");
        }
        let differ = pure!(self, class, "xor.pred", "{yes}, {no}");
        let flips = pure!(self, class, "and.pred", "{differ}, {condition}");
        pure!(self, class, "xor.pred", "{no}, {flips}")
    }

    /// One lane of an op whose last source has type `scalar`.
    pub fn apply(&mut self, op: Op, scalar: Scalar, sources: &[Lane]) -> Result<Operand> {
        let [a, b, c] = [0, 1, 2].map(|at| sources.get(at).map_or(Integer(0), |lane| lane.value));
        let (class, kind) = (Class::of(scalar), suffix(scalar));
        let bits = class.name();
        Ok(match op {
            Op::Where => self.select(class, a, b, c),
            _ if class == Predicate => self.logic(op, a, b),
            _ if class == Half => bail!(Unsupported, "cuda has no {op} on {scalar}"),
            Op::Lt | Op::Eq => pure!(self, Predicate, "setp.{op}.{kind}", "{a}, {b}"),
            Op::Ne if scalar.is_float() => pure!(self, Predicate, "setp.neu.{kind}", "{a}, {b}"),
            Op::Ne => pure!(self, Predicate, "setp.ne.{kind}", "{a}, {b}"),
            _ if scalar.is_float() => self.float(op, scalar, [a, b, c])?,
            Op::And | Op::Or | Op::Xor => pure!(self, class, "{op}.{bits}", "{a}, {b}"),
            Op::Max => pure!(self, class, "max.{kind}", "{a}, {b}"),
            _ => {
                let wrapping = match op {
                    Op::Add | Op::Sub => pure!(self, class, "{op}.{kind}", "{a}, {b}"),
                    Op::Mul => pure!(self, class, "mul.lo.{kind}", "{a}, {b}"),
                    Op::Neg => pure!(self, class, "sub.{kind}", "0, {a}"),
                    Op::Shl | Op::Shr => self.shift(op, scalar, a, b),
                    Op::CDiv | Op::CMod => self.divide(op, scalar, sources[0], sources[1]),
                    _ => bail!(Unsupported, "cuda has no {op} on {scalar}"),
                };
                self.extended(scalar, wrapping)
            }
        })
    }

    fn logic(&mut self, op: Op, a: Operand, b: Operand) -> Operand {
        let negates = matches!(op, Op::Lt | Op::Eq);
        let a = if negates { pure!(self, Predicate, "not.pred", "{a}") } else { a };
        let name = match op {
            Op::Mul | Op::And | Op::Lt => "and",
            Op::Xor | Op::Ne | Op::Eq => "xor",
            _ => "or",
        };
        pure!(self, Predicate, "{name}.pred", "{a}, {b}")
    }

    fn float(&mut self, op: Op, scalar: Scalar, [a, b, c]: [Operand; 3]) -> Result<Operand> {
        let (class, kind) = (Class::of(scalar), suffix(scalar));
        Ok(match (op, class) {
            // Without a rounding mode the assembler would fuse these as it likes.
            (Op::Add | Op::Sub | Op::Mul, _) => pure!(self, class, "{op}.rn.{kind}", "{a}, {b}"),
            (Op::Neg, _) => pure!(self, class, "neg.{kind}", "{a}"),
            (Op::Max, Word) => pure!(self, class, "max.NaN.f32", "{a}, {b}"),
            (Op::Max, _) => {
                let is_nan = pure!(self, Predicate, "setp.nan.f64", "{a}, {a}");
                let is_first = pure!(self, Predicate, "setp.gt.or.f64", "{a}, {b}, {is_nan}");
                self.select(class, is_first, a, b)
            }
            (Op::Div, _) => pure!(self, class, "div.rn.{kind}", "{a}, {b}"),
            (Op::Recip, _) => pure!(self, class, "rcp.rn.{kind}", "{a}"),
            (Op::Sqrt, _) => pure!(self, class, "sqrt.rn.{kind}", "{a}"),
            (Op::Trunc, _) => pure!(self, class, "cvt.rzi.{kind}.{kind}", "{a}"),
            (Op::Fma, _) => pure!(self, class, "fma.rn.{kind}", "{a}, {b}, {c}"),
            (Op::Exp2, Word) => pure!(self, class, "ex2.approx.f32", "{a}"),
            _ => bail!(Unsupported, "cuda has no {op} on {scalar}"),
        })
    }

    /// The hardware takes a count as unsigned, and shifts everything out once it reaches the width.
    fn shift(&mut self, op: Op, scalar: Scalar, value: Operand, count: Operand) -> Operand {
        let class = Class::of(scalar);
        let count = match (count, class) {
            (Integer(count), _) => Integer((count as u64).min(64) as i64),
            (_, Double) => {
                let clamped = pure!(self, Double, "min.u64", "{count}, 64");
                pure!(self, Word, "cvt.u32.u64", "{clamped}")
            }
            _ => count,
        };
        let kind = if op == Op::Shl { class.name() } else { suffix(scalar) };
        pure!(self, class, "{op}.{kind}", "{value}, {count}")
    }

    fn divide(&mut self, op: Op, scalar: Scalar, dividend: Lane, divisor: Lane) -> Operand {
        let (class, a, b) = (Class::of(scalar), dividend.value, divisor.value);
        let is_natural = dividend.bounds.min() >= 0 && divisor.bounds.min() >= 0;
        let kind = suffix(if is_natural { scalar.to_int(false) } else { scalar });
        let can_be = |value: i128| (divisor.bounds.min()..=divisor.bounds.max()).contains(&value);
        let mut quotient = match b {
            Integer(by @ 2..=0x7fff_ffff)
                if class == Word && dividend.bounds.within(Bounds::new(0, i32::MAX.into())) =>
            {
                let digits = (by - 1).ilog2() + 1;
                let high = pure!(self, Word, "mul.hi.u32", "{a}, {}", (1u64 << (31 + digits)) / by as u64 + 1);
                pure!(self, Word, "shr.u32", "{high}, {}", digits - 1)
            }
            Integer(0) => Integer(0),
            _ => pure!(self, class, "div.{kind}", "{a}, {b}"),
        };
        if can_be(-1) {
            let (is_minus_one, negated) =
                (pure!(self, Predicate, "setp.eq.{kind}", "{b}, -1"), pure!(self, class, "sub.{kind}", "0, {a}"));
            quotient = self.select(class, is_minus_one, negated, quotient);
        }
        if op == Op::CMod {
            let whole = pure!(self, class, "mul.lo.{kind}", "{quotient}, {b}");
            return pure!(self, class, "sub.{kind}", "{a}, {whole}");
        }
        if can_be(0) {
            let is_zero = pure!(self, Predicate, "setp.eq.{kind}", "{b}, 0");
            quotient = self.select(class, is_zero, Integer(0), quotient);
        }
        quotient
    }

    pub fn cast(&mut self, from: Scalar, to: Scalar, value: Operand) -> Operand {
        let (class, source, kind) = (Class::of(to), suffix(from), suffix(to));
        match (from, to) {
            _ if from == to => value,
            (Scalar::F16, Scalar::F32) => pure!(self, Word, "cvt.f32.f16", "{value}"),
            (Scalar::BF16, Scalar::F32) => pure!(self, Word, "mov.b32", "{{0, {value}}}"),
            (Scalar::F32, Scalar::F16 | Scalar::BF16) => pure!(self, Half, "cvt.rn.{to}.f32", "{value}"),
            _ if Class::of(from) == Half || class == Half => {
                let single = self.cast(from, Scalar::F32, value);
                self.cast(Scalar::F32, to, single)
            }
            (Scalar::Bool, _) => {
                let [one, zero] = [1, 0].map(|number| self.constant(to, crate::uop::scalar::from_int(to, number)));
                self.select(class, value, one, zero)
            }
            (_, Scalar::Bool) => {
                let (zero, test) = (self.constant(from, 0), if from.is_float() { "neu" } else { "ne" });
                pure!(self, class, "setp.{test}.{source}", "{value}, {zero}")
            }
            (Scalar::F32, Scalar::F64) => pure!(self, class, "cvt.f64.f32", "{value}"),
            _ if to.is_float() => pure!(self, class, "cvt.rn.{kind}.{source}", "{value}"),
            _ if from.is_float() => {
                let mut whole = pure!(self, class, "cvt.rzi.{kind}.{source}", "{value}");
                if to.bits() < 32 {
                    whole = pure!(self, class, "min.{kind}", "{whole}, {}", Bounds::of(to).max());
                    whole = pure!(self, class, "max.{kind}", "{whole}, {}", Bounds::of(to).min());
                }
                let is_nan = pure!(self, Predicate, "setp.nan.{source}", "{value}, {value}");
                self.select(class, is_nan, Integer(0), whole)
            }
            _ => match (value, Class::of(from), class) {
                (Integer(value), ..) => Integer(crate::uop::scalar::wrap(to, value as u64) as i64),
                (_, Word, Double) => {
                    let wide = self.pure(
                        Double,
                        if from.is_signed() { "cvt.s64.s32" } else { "cvt.u64.u32" },
                        &value.to_string(),
                    );
                    self.assume(format!("cvt.u32.u64 {wide}"), value);
                    wide
                }
                (_, Double, Word) => {
                    let low = pure!(self, Word, "cvt.u32.u64", "{value}");
                    self.extended(to, low)
                }
                _ => self.extended(to, value),
            },
        }
    }

    /// Rounds two lanes of `f32` to halves with one instruction.
    pub fn narrow_pair(&mut self, to: Scalar, low: Operand, high: Operand) -> Lanes {
        let both = pure!(self, Word, "cvt.rn.{to}x2.f32", "{high}, {low}");
        self.unpack(to, &[both])
    }

    fn split(&mut self, whole: Operand, class: Class, width: &str) -> Lanes {
        self.once(format!("split {whole}"), |out| {
            let (low, high) = (out.fresh(class), out.fresh(class));
            emit!(out, "mov.{width} {{{low}, {high}}}, {whole}");
            out.assume(format!("mov.{width} {{{low}, {high}}}"), whole);
            smallvec::smallvec![low, high]
        })
    }

    /// The bytes of some lanes as 32-bit words, the last of them padded.
    pub fn pack(&mut self, scalar: Scalar, lanes: &[Operand]) -> Lanes {
        let mut words = Lanes::new();
        for group in lanes.chunks((4 / scalar.bytes()).max(1)) {
            match (Class::of(scalar), group) {
                (Double, &[Integer(bits)]) => {
                    words.extend([Integer(bits & 0xffff_ffff), Integer((bits as u64 >> 32) as i64)])
                }
                (Double, _) => words.extend(self.split(group[0], Word, "b64")),
                (Half, _) => words.push(pure!(self, Word, "mov.b32", "{{{}, {}}}", group[0], group[group.len() - 1])),
                _ => {
                    let (bits, mut word) = (scalar.bits() as usize, None);
                    for (at, &lane) in group.iter().enumerate() {
                        let lane = if scalar == Scalar::Bool { self.cast(scalar, Scalar::U8, lane) } else { lane };
                        word = Some(word.map_or(lane, |word| {
                            pure!(self, Word, "bfi.b32", "{lane}, {word}, {}, {bits}", at * bits)
                        }));
                    }
                    words.extend(word);
                }
            }
        }
        words
            .iter()
            .map(|&word| if let Integer(_) = word { pure!(self, Word, "mov.b32", "{word}") } else { word })
            .collect()
    }

    /// All lanes that the words hold.
    pub fn unpack(&mut self, scalar: Scalar, words: &[Operand]) -> Lanes {
        let (mut lanes, bits, kind) = (Lanes::new(), scalar.bits(), suffix(scalar));
        for group in words.chunks(scalar.bytes().div_ceil(4)) {
            match Class::of(scalar) {
                Double => lanes.push(pure!(self, Double, "mov.b64", "{{{}, {}}}", group[0], group[1])),
                Half => lanes.extend(self.split(group[0], Half, "b32")),
                _ if bits == 32 => lanes.push(group[0]),
                _ => lanes.extend((0..32).step_by(bits as usize).map(|at| {
                    let lane = pure!(self, Word, "bfe.{kind}", "{}, {at}, {bits}", group[0]);
                    if scalar == Scalar::Bool { self.cast(Scalar::U8, scalar, lane) } else { lane }
                })),
            }
        }
        lanes
    }
}
