//! The ops that a target has, as a table.

use smallvec::SmallVec;

use crate::uop::{DType, Op, Scalar};

/// One bit for each [`Scalar`].
type Scalars = u32;

fn bits(scalars: &[Scalar]) -> Scalars {
    scalars.iter().fold(0, |bits, &scalar| bits | 1 << scalar as u32)
}

const HALVES: [Scalar; 2] = [Scalar::F16, Scalar::BF16];
const NATIVE: [Scalar; 12] = {
    use Scalar::*;
    [Bool, I8, I16, I32, I64, U8, U16, U32, U64, Index, F32, F64]
};

/// What only holds, moves or orders values.
const MOVES: [Op; 18] = {
    use Op::*;
    [
        Const, Var, Range, Where, Bitcast, Splat, Iota, Concat, Pick, Custom, Param, Local, After, Load, Store,
        Prefetch, End, Group,
    ]
};
const ARITHMETIC: [Op; 21] = {
    use Op::*;
    [Add, Sub, Mul, Neg, Max, CDiv, CMod, And, Or, Xor, Shl, Shr, Lt, Ne, Eq, Div, Recip, Sqrt, Trunc, Across, Reduce]
};

/// Which ops a target's renderer can write, on which dtypes. Lowering rewrites any other op into these, or refuses the
/// kernel and names the op, so an op that a later uopc adds never reaches a renderer that has not listed it.
///
/// ```
/// use uopc::lower::OpSet;
/// use uopc::uop::{DType, Op, Scalar};
///
/// let ops = OpSet::basic().with(&[Op::Fma, Op::Exp2], &[Scalar::F32]).with_casts(Scalar::F16, Scalar::F32);
/// assert!(ops.has(Op::Exp2, DType::F32, DType::F32) && !ops.has(Op::Exp2, DType::F64, DType::F64));
/// assert!(ops.has(Op::Cast, DType::F16, DType::F32) && !ops.has(Op::Add, DType::F16, DType::F16));
/// ```
#[derive(Clone, Debug)]
pub struct OpSet {
    /// For each op, the dtypes of its operands.
    listed: [Scalars; Op::COUNT],
    emulated: [Scalars; Op::COUNT],
    /// For each dtype, those that it casts to.
    casts: [Scalars; Scalar::ALL.len()],
    /// The lanes of a cast to or from a half; any number if there are none.
    half_cast_lanes: SmallVec<[u16; 2]>,
}

impl OpSet {
    /// What every C compiler has: memory and choices on all dtypes but fp8, and casts, comparisons and arithmetic on those
    /// but the halves. That leaves out `fma`, `floordiv`, `floormod`, `exp2`, `log2`, `sin` and `pow`.
    pub fn basic() -> Self {
        let (nothing, mut casts) = ([0; Op::COUNT], [0; Scalar::ALL.len()]);
        NATIVE.iter().for_each(|&from| casts[from as usize] = bits(&NATIVE));
        let empty = Self { listed: nothing, emulated: nothing, casts, half_cast_lanes: SmallVec::new() };
        empty.with(&MOVES, &NATIVE).with(&MOVES, &HALVES).with(&MOVES, &[Scalar::Void]).with(&ARITHMETIC, &NATIVE)
    }

    /// Every op of a capture, and `fma`, on every dtype but fp8.
    pub fn standard() -> Self {
        let all = [&NATIVE[..], &HALVES].concat();
        let rest = [Op::Fma, Op::FloorDiv, Op::FloorMod, Op::Exp2, Op::Log2, Op::Sin, Op::Pow];
        let mut this = Self::basic().with(&ARITHMETIC, &all).with(&rest, &all);
        all.iter().for_each(|&from| this.casts[from as usize] = bits(&all));
        this
    }

    /// It also has each of these ops on each of these dtypes, with any number of lanes. Without `atomic.fold`, updates
    /// that meet run in order.
    #[must_use]
    pub fn with(mut self, ops: &[Op], scalars: &[Scalar]) -> Self {
        ops.iter().for_each(|op| self.listed[op.position()] |= bits(scalars));
        self
    }

    /// It can write these, but they are slow, so lowering makes none that a program does not ask for.
    #[must_use]
    pub fn with_emulated(mut self, ops: &[Op], scalars: &[Scalar]) -> Self {
        ops.iter().for_each(|op| self.emulated[op.position()] |= bits(scalars));
        self
    }

    /// It also holds, moves and chooses values of these dtypes. One that does not hold fp8 gets its bits as `u8`.
    #[must_use]
    pub fn with_storage(self, scalars: &[Scalar]) -> Self {
        self.with(&MOVES, scalars)
    }

    /// It also casts between these two, in both directions.
    #[must_use]
    pub fn with_casts(mut self, a: Scalar, b: Scalar) -> Self {
        self.casts[a as usize] |= bits(&[b]);
        self.casts[b as usize] |= bits(&[a]);
        self
    }

    /// Its casts to and from halves take only these numbers of lanes.
    #[must_use]
    pub fn with_half_cast_lanes(self, lanes: &[u16]) -> Self {
        Self { half_cast_lanes: lanes.into(), ..self }
    }

    /// It has nothing at all of this dtype.
    #[must_use]
    pub fn without(mut self, scalar: Scalar) -> Self {
        self.casts[scalar as usize] = 0;
        self.listed
            .iter_mut()
            .chain(&mut self.emulated)
            .chain(&mut self.casts)
            .for_each(|own| *own &= !bits(&[scalar]));
        self
    }

    /// Whether it has an op with this result. `operand` is the dtype of what the op casts or compares.
    pub fn has(&self, op: Op, result: DType, operand: DType) -> bool {
        if op != Op::Cast {
            return self.listed[op.position()] & Self::subject(op, result, operand) != 0;
        }
        let is_half = [result, operand].iter().any(|dtype| HALVES.contains(&dtype.scalar()));
        let has_lanes = !is_half || self.half_cast_lanes.is_empty() || self.half_cast_lanes.contains(&result.lanes());
        self.casts[operand.scalar() as usize] & bits(&[result.scalar()]) != 0 && has_lanes
    }

    /// Whether it has the op, or emulates it.
    pub fn can_write(&self, op: Op, result: DType, operand: DType) -> bool {
        self.has(op, result, operand) || self.emulated[op.position()] & Self::subject(op, result, operand) != 0
    }

    fn subject(op: Op, result: DType, operand: DType) -> Scalars {
        bits(&[if op.is_comparison() || op == Op::Atomic { operand } else { result }.scalar()])
    }
}
