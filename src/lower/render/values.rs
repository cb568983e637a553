//! The C-like renderer's expressions. Nothing that it writes is undefined in C, whatever the values are.

use smallvec::SmallVec;

use super::Intrinsic;
use super::c_like::Writer;
use crate::error::{Result, bail};
use crate::uop::{Arg, Bounds, DType, Id, Op, Scalar, scalar};

/// A value as the text mentions it.
#[derive(Clone)]
pub(super) struct Argument {
    pub text: String,
    pub dtype: DType,
    bounds: Bounds,
    is_number: bool,
}

impl Argument {
    fn new(text: String, dtype: DType) -> Self {
        Self { text, dtype, bounds: Bounds::of(dtype.scalar()), is_number: false }
    }
}

impl Writer<'_> {
    pub fn arguments(&self, steps: &[u32]) -> SmallVec<[Argument; 3]> {
        let argument = |&step: &u32| {
            let node = self.node_of(step);
            let is_number = self.graph.const_float(node).is_some_and(|value| !value.is_nan());
            Argument {
                text: self.names[step as usize].clone(),
                dtype: self.graph.dtype(node),
                bounds: self.graph.bounds(node),
                is_number,
            }
        };
        steps.iter().map(argument).collect()
    }

    pub fn constant(&mut self, dtype: DType, bits: u64) -> String {
        let lane = dtype.scalar();
        if dtype.is_vector() {
            let held = self.held_as(dtype);
            let one = self.constant(held.with_lanes(1), if dtype.is_bool() { bits.wrapping_neg() } else { bits });
            return self.dialect.splat(&mut self.prelude, held, &one);
        }
        if let Some(own) = self.dialect.literal(lane, bits) {
            return own;
        }
        let text = match lane {
            Scalar::F32 | Scalar::F64 if !scalar::to_float(lane, bits).is_finite() => {
                let raw = DType::from(lane.to_int(false));
                let digits = format!("(({}){bits}u)", self.dialect.scalar_type(raw.scalar()));
                return self.dialect.bitcast(&mut self.prelude, raw, dtype, &digits);
            }
            Scalar::F32 => format!("{:?}f", f32::from_bits(bits as u32)),
            Scalar::F64 => format!("{:?}", f64::from_bits(bits)),
            Scalar::U32 | Scalar::U64 => format!("{bits}u"),
            _ if bits as i64 == i64::MIN => format!("{} - 1", i64::MIN + 1),
            _ => (bits as i64).to_string(),
        };
        if text.starts_with('-') { format!("({text})") } else { text }
    }

    /// One lane of a value; a scalar stands for every lane.
    pub fn lane_of(&self, value: &Argument, lane: u16) -> Argument {
        let text = match value.dtype {
            dtype if !dtype.is_vector() => value.text.clone(),
            dtype if dtype.is_bool() => format!("({} != 0)", self.dialect.lane(&value.text, lane)),
            _ => self.dialect.lane(&value.text, lane),
        };
        Argument { text, dtype: value.dtype.with_lanes(1), ..*value }
    }

    /// A value of these lanes.
    pub fn assemble(&mut self, dtype: DType, mut lanes: Vec<String>) -> String {
        let held = self.held_as(dtype);
        if !dtype.is_vector() {
            return lanes.swap_remove(0);
        }
        if dtype.is_bool() {
            lanes.iter_mut().for_each(|lane| *lane = format!("-({lane})"));
        }
        lanes.resize(held.lanes().into(), "0".into());
        self.dialect.vector(&mut self.prelude, held, &lanes)
    }

    fn reinterpret(&mut self, from: DType, to: DType, text: &str) -> String {
        let (from, to) = (self.held_as(from), self.held_as(to));
        if from == to { text.into() } else { self.dialect.bitcast(&mut self.prelude, from, to, text) }
    }

    fn converted(&mut self, from: DType, to: DType, text: &str) -> String {
        let (from, to) = (self.held_as(from), self.held_as(to));
        if from == to { text.into() } else { self.dialect.convert(&mut self.prelude, to, text) }
    }

    /// A vector of `bool` as a mask as wide as `data`.
    pub fn mask_for(&mut self, data: DType, mask: &str) -> String {
        self.converted(data.with_scalar(Scalar::Bool), self.mask_dtype(data), mask)
    }

    pub fn mask_dtype(&self, data: DType) -> DType {
        let held = self.held_as(data);
        held.with_scalar(held.scalar().to_int(true))
    }

    /// Compares vectors of `data` into a vector of `bool`.
    pub fn compare(&mut self, data: DType, a: &str, operator: &str, b: &str) -> String {
        let (own, type_name) = (self.mask_dtype(data), self.type_name(self.mask_dtype(data)));
        let held = self.held_as(data);
        let mask = self.dialect.compare(&mut self.prelude, held, a, operator, b);
        self.converted(own, data.with_scalar(Scalar::Bool), &format!("(({type_name}){mask})"))
    }

    fn select(&mut self, dtype: DType, condition: &str, a: &str, b: &str) -> String {
        if !dtype.is_vector() {
            return format!("({condition} ? {a} : {b})");
        }
        let (bits, mask) = (self.mask_dtype(dtype), self.mask_for(dtype, condition));
        let (a, b) = (self.reinterpret(dtype, bits, a), self.reinterpret(dtype, bits, b));
        self.reinterpret(bits, dtype, &format!("(({mask} & {a}) | (~{mask} & {b}))"))
    }

    pub fn intrinsic(&mut self, intrinsic: Intrinsic, dtype: DType, arguments: &[&str]) -> Option<String> {
        let held = self.held_as(dtype);
        self.dialect.intrinsic(&mut self.prelude, intrinsic, held, arguments)
    }

    /// The expression for a node that computes a value.
    pub fn value(&mut self, node: Id, operands: &[u32]) -> Result<String> {
        let (graph, arguments) = (self.graph, self.arguments(operands));
        let (op, dtype) = (graph.op(node), graph.dtype(node));
        Ok(match (op, graph.arg(node)) {
            (Op::Load, _) => self.load(dtype, &arguments),
            (Op::Splat, _) => {
                let (held, sign) = (self.held_as(dtype), if dtype.is_bool() { "-" } else { "" });
                self.dialect.splat(&mut self.prelude, held, &format!("{sign}{}", arguments[0].text))
            }
            (Op::Iota, _) => self.assemble(dtype, (0..dtype.lanes()).map(|lane| lane_number(dtype, lane)).collect()),
            (Op::Bitcast, _) if arguments[0].dtype.is_bool() => {
                let bytes = arguments[0].dtype.with_scalar(Scalar::U8);
                let flags = self.cast(bytes, &arguments[0])?;
                let flags = self.temporary(bytes, &flags);
                self.reinterpret(bytes, dtype, &flags)
            }
            (Op::Bitcast, _) => {
                let typed = self.typed(&arguments[0]);
                self.reinterpret(arguments[0].dtype, dtype, &typed)
            }
            (Op::Concat, _) => self.pick(dtype, &arguments, &(0..dtype.lanes()).collect::<Vec<_>>()),
            (_, Arg::Lanes(lanes)) => self.pick(dtype, &arguments, lanes),
            (_, Arg::Fold(fold)) => self.across(*fold, arguments[0].clone())?,
            (_, Arg::Custom(decl)) => {
                let fill = |text: String, (position, argument): (usize, &Argument)| {
                    text.replace(&format!("{{{position}}}"), &argument.text)
                };
                arguments.iter().enumerate().fold(decl.spelling.clone(), fill)
            }
            _ => self.lanewise(op, dtype, &arguments, false)?,
        })
    }

    /// A scalar whose C type is its dtype's, which a bare literal's is not.
    fn typed(&self, value: &Argument) -> String {
        if value.dtype.is_vector() {
            value.text.clone()
        } else {
            format!("(({}){})", self.dialect.scalar_type(value.dtype.scalar()), value.text)
        }
    }

    /// These lanes of the parts, counted through all of them.
    fn pick(&mut self, dtype: DType, parts: &[Argument], lanes: &[u16]) -> String {
        let (first, last) = (&parts[0], &parts[parts.len() - 1]);
        if dtype.is_vector() && first.dtype.is_vector() && parts.len() <= 2 && first.dtype == last.dtype {
            let (size, from) = (first.dtype.lanes(), self.held_as(first.dtype));
            let mut lanes: Vec<u16> = lanes.iter().map(|&lane| lane / size * from.lanes() + lane % size).collect();
            lanes.resize(self.held_as(dtype).lanes().into(), 0);
            return self.dialect.shuffle(&mut self.prelude, from, [&first.text, &last.text], &lanes);
        }
        let all: Vec<(&Argument, u16)> =
            parts.iter().flat_map(|part| (0..part.dtype.lanes()).map(move |lane| (part, lane))).collect();
        let lanes = lanes
            .iter()
            .map(|&lane| all[usize::from(lane)])
            .map(|(part, lane)| self.lane_of(part, lane).text)
            .collect();
        self.assemble(dtype, lanes)
    }

    /// Folds halves onto each other while they are even, and then lane by lane.
    fn across(&mut self, fold: Op, vector: Argument) -> Result<String> {
        let mut vector = Argument::new(vector.text, vector.dtype);
        while vector.dtype.lanes().is_power_of_two() && vector.dtype.lanes() > 4 {
            let half = vector.dtype.with_lanes(vector.dtype.lanes() / 2);
            let halves = [0, half.lanes()].map(|first| {
                let text =
                    self.pick(half, std::slice::from_ref(&vector), &(first..first + half.lanes()).collect::<Vec<_>>());
                Argument::new(self.temporary(half, &text), half)
            });
            let folded = self.lanewise(fold, half, &halves, true)?;
            vector = Argument::new(self.temporary(half, &folded), half);
        }
        let mut total = self.lane_of(&vector, 0);
        for lane in 1..vector.dtype.lanes() {
            let folded = self.lanewise(fold, total.dtype, &[total.clone(), self.lane_of(&vector, lane)], true)?;
            total.text = self.temporary(total.dtype, &folded);
        }
        Ok(total.text)
    }

    /// `accumulates` says that the arguments' bounds describe only the final result.
    pub fn lanewise(&mut self, op: Op, dtype: DType, arguments: &[Argument], accumulates: bool) -> Result<String> {
        let texts: SmallVec<[&str; 3]> = arguments.iter().map(|argument| argument.text.as_str()).collect();
        let (operand, a, b) = (arguments[arguments.len() - 1].dtype, texts[0], texts[texts.len().min(2) - 1]);
        match op {
            Op::Cast => return self.cast(dtype, &arguments[0]),
            Op::Where => return Ok(self.select(dtype, a, b, texts[2])),
            _ if operand.is_bool() => return logic(op, dtype.is_vector(), a, b),
            Op::Lt | Op::Ne | Op::Eq if dtype.is_vector() => return Ok(self.compare(operand, a, operator(op), b)),
            Op::Lt | Op::Ne | Op::Eq => {
                return Ok(self.dialect.compare(&mut self.prelude, operand, a, operator(op), b));
            }
            _ => {}
        }
        if let Some(spelled) = self
            .intrinsic(Intrinsic::Op(op), dtype, &texts)
            .filter(|_| op != Op::Max || !arguments.iter().any(|argument| argument.is_number))
        {
            return Ok(spelled);
        }
        let whole = if op == Op::Max {
            Some(self.max(dtype, arguments))
        } else if dtype.is_float() {
            self.float(op, dtype, &texts)?
        } else {
            self.integer(op, dtype, arguments, accumulates)
        };
        if let Some(text) = whole {
            return Ok(text);
        }
        let mut lanes = Vec::new();
        for lane in 0..dtype.lanes() {
            let arguments: SmallVec<[Argument; 3]> =
                arguments.iter().map(|argument| self.lane_of(argument, lane)).collect();
            lanes.push(self.lanewise(op, dtype.with_lanes(1), &arguments, accumulates)?);
        }
        Ok(self.assemble(dtype, lanes))
    }

    fn max(&mut self, dtype: DType, arguments: &[Argument]) -> String {
        // `a > b ? a : b` keeps a NaN in `b`, so only one in `a` needs a test.
        let (first, second) =
            if arguments[1].is_number { (&arguments[1], &arguments[0]) } else { (&arguments[0], &arguments[1]) };
        let (a, b, needs_test) = (&first.text, &second.text, dtype.is_float() && !first.is_number);
        if let Some(spelled) =
            (dtype.is_float() && !needs_test).then(|| self.intrinsic(Intrinsic::Greater, dtype, &[a, b])).flatten()
        {
            return spelled;
        }
        let mut test = |operator, b: &str| {
            if dtype.is_vector() { self.compare(dtype, a, operator, b) } else { format!("({a} {operator} {b})") }
        };
        let condition = if needs_test { format!("({} | {})", test(">", b), test("!=", a)) } else { test(">", b) };
        self.select(dtype, &condition, a, b)
    }

    /// `None` where a vector must go lane by lane.
    fn float(&mut self, op: Op, dtype: DType, texts: &[&str]) -> Result<Option<String>> {
        if !matches!(dtype.scalar(), Scalar::F32 | Scalar::F64) {
            bail!(Unsupported, "the target neither spells {op} on {dtype} nor says that it lacks it");
        }
        Ok(match op {
            Op::Add | Op::Sub | Op::Mul | Op::Div => Some(format!("({} {} {})", texts[0], operator(op), texts[1])),
            Op::Neg => Some(format!("(-{})", texts[0])),
            Op::Recip => {
                Some(format!("({} / {})", self.constant(dtype, scalar::from_int(dtype.scalar(), 1)), texts[0]))
            }
            _ if dtype.is_vector() => None,
            _ => {
                Some(format!("{}({})", self.dialect.function(&mut self.prelude, op, dtype.scalar()), texts.join(", ")))
            }
        })
    }

    /// `None` where a vector must go lane by lane.
    fn integer(&mut self, op: Op, dtype: DType, arguments: &[Argument], accumulates: bool) -> Option<String> {
        let (lane, first, second) = (dtype.scalar(), &arguments[0], &arguments[arguments.len() - 1]);
        let (a, b, symbol, type_name) = (&first.text, &second.text, operator(op), self.type_name(dtype));
        let bounds: SmallVec<[Bounds; 2]> = arguments.iter().map(|argument| argument.bounds).collect();
        let wraps = accumulates || Bounds::might_wrap(op, lane, &bounds);
        let shifts_out =
            matches!(op, Op::Shl | Op::Shr) && !second.bounds.within(Bounds::new(0, i128::from(lane.bits()) - 1));
        // Only unsigned arithmetic wraps, and a narrow scalar would be promoted to a signed one.
        let unsigned =
            dtype.with_scalar(if dtype.is_vector() || lane.bits() == 64 { lane.to_int(false) } else { Scalar::U32 });
        let wrapping = |this: &mut Self| {
            let unsigned_name = this.type_name(unsigned);
            let [a, b] = [a, b].map(|side| {
                if dtype.is_vector() {
                    this.reinterpret(dtype, unsigned, side)
                } else {
                    format!("({unsigned_name}){side}")
                }
            });
            let text = if op == Op::Neg { format!("(-{a})") } else { format!("({a} {symbol} {b})") };
            if dtype.is_vector() { this.reinterpret(unsigned, dtype, &text) } else { format!("(({type_name}){text})") }
        };
        let a = if first.bounds.value().is_some() { &self.typed(first) } else { a };
        Some(match op {
            Op::Shl | Op::Shr if shifts_out => {
                if dtype.is_vector() {
                    return None;
                }
                let all_out = if op == Op::Shr && lane.is_signed() {
                    format!("({a} >> {})", lane.bits() - 1)
                } else {
                    "0".into()
                };
                let inside = if op == Op::Shl { wrapping(self) } else { format!("({a} >> {b})") };
                format!(
                    "(({}){b} < {} ? {inside} : {all_out})",
                    self.dialect.scalar_type(lane.to_int(false)),
                    lane.bits()
                )
            }
            Op::Shl => wrapping(self),
            Op::Add | Op::Sub | Op::Mul | Op::Neg if wraps => wrapping(self),
            Op::Neg => format!("(-{a})"),
            Op::CDiv | Op::CMod | Op::FloorDiv | Op::FloorMod => {
                let may_trap = second.bounds.contains(0) || second.bounds.contains(-1);
                if dtype.is_vector()
                    && (may_trap || !dtype.lanes().is_power_of_two() || matches!(op, Op::FloorDiv | Op::FloorMod))
                {
                    return None;
                }
                self.division(op, dtype, [a, b], may_trap)
            }
            _ => format!("({a} {symbol} {b})"),
        })
    }

    fn division(&mut self, op: Op, dtype: DType, [a, b]: [&str; 2], may_trap: bool) -> String {
        let divides = matches!(op, Op::CDiv | Op::FloorDiv);
        let mut text = format!("({a} {} {b})", if divides { "/" } else { "%" });
        if matches!(op, Op::FloorDiv | Op::FloorMod) && dtype.scalar().is_signed() {
            let rounds = format!("({a} % {b} != 0 && ({a} < 0) != ({b} < 0))");
            text = if divides { format!("({text} - {rounds})") } else { format!("({text} + ({rounds} ? {b} : 0))") };
        }
        if may_trap && dtype.scalar().is_signed() {
            let negated =
                format!("({})-({}){a}", self.type_name(dtype), self.dialect.scalar_type(dtype.scalar().to_int(false)));
            text = format!("({b} == -1 ? {} : {text})", if divides { &negated } else { "0" });
        }
        if may_trap { format!("({b} == 0 ? {} : {text})", if divides { "0" } else { a }) } else { text }
    }

    pub fn cast(&mut self, to: DType, value: &Argument) -> Result<String> {
        let (from, text) = (value.dtype, &value.text);
        if from == to {
            return Ok(text.clone());
        }
        if [from, to].iter().any(|side| matches!(side.scalar(), Scalar::F16 | Scalar::BF16)) {
            let Some(spelled) = self.intrinsic(Intrinsic::CastFrom(from.scalar()), to, &[text]) else {
                bail!(Unsupported, "the target neither spells a cast from {from} to {to} nor says that it lacks it")
            };
            return Ok(spelled);
        }
        let plain = |this: &mut Self, text: &str| {
            if to.is_vector() {
                this.converted(from, to, text)
            } else {
                this.dialect.cast(from.scalar(), to.scalar(), text)
            }
        };
        let test = |this: &mut Self, operator: &str, bits: u64| {
            let constant = this.constant(from, bits);
            if to.is_vector() {
                this.compare(from, text, operator, &constant)
            } else {
                format!("({text} {operator} {constant})")
            }
        };
        if to.is_bool() {
            return Ok(test(self, "!=", 0));
        }
        if !from.is_float() || to.is_float() {
            return Ok(if from.is_bool() && to.is_vector() {
                plain(self, &format!("(-{text})"))
            } else {
                plain(self, text)
            });
        }
        // Both limits are powers of two or zero, so they are exact as floats. NaN passes neither test.
        let limits = Bounds::of(to.scalar());
        let [low, high] = [limits.min(), limits.max() + 1].map(|limit| scalar::from_int(from.scalar(), limit));
        let (inside, zero) =
            (format!("({} & {})", test(self, ">", low), test(self, "<", high)), self.constant(from, 0));
        let safe = self.select(from, &inside, text, &zero);
        let mut result = plain(self, &safe);
        for (operator, edge, limit) in [("<=", low, limits.min()), (">=", high, limits.max())] {
            let (past, limit) = (test(self, operator, edge), self.constant(to, limit as u64));
            result = self.select(to, &past, &limit, &result);
        }
        Ok(result)
    }
}

fn lane_number(dtype: DType, lane: u16) -> String {
    (scalar::wrap(dtype.scalar(), lane.into()) as i64).to_string()
}

fn operator(op: Op) -> &'static str {
    match op {
        Op::Add => "+",
        Op::Sub => "-",
        Op::Mul => "*",
        Op::Div => "/",
        Op::And => "&",
        Op::Or => "|",
        Op::Xor => "^",
        Op::Shl => "<<",
        Op::Shr => ">>",
        Op::Lt => "<",
        Op::Ne => "!=",
        _ => "==",
    }
}

/// An op on `bool`, whose truth is 1 in a scalar and all ones in a mask.
fn logic(op: Op, is_vector: bool, a: &str, b: &str) -> Result<String> {
    let not = if is_vector { "~" } else { "!" };
    Ok(match op {
        Op::Add | Op::Max | Op::Or => format!("({a} | {b})"),
        Op::Mul | Op::And => format!("({a} & {b})"),
        Op::Ne | Op::Xor => format!("({a} ^ {b})"),
        Op::Eq => format!("({not}({a} ^ {b}))"),
        Op::Lt => format!("(({not}{a}) & {b})"),
        _ => bail!(Unsupported, "{op} is not defined on bool"),
    })
}
