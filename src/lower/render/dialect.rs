//! What differs between the C-like languages. The provided methods spell GNU C, which gcc and clang both accept.

use super::{Kernel, MatrixInstruction};
use crate::uop::{DType, Op, Scalar};

/// The declarations that stand before a kernel, each once, in the order of their first use.
#[derive(Debug, Default)]
pub struct Prelude {
    names: Vec<String>,
    pub(super) text: String,
    is_discarded: bool,
}

impl Prelude {
    /// One that takes nothing, for asking only whether a dialect has a spelling.
    pub(super) fn discarded() -> Self {
        Self { is_discarded: true, ..Self::default() }
    }

    /// Adds the declaration of `name` unless it is there. What `text` declares meanwhile stands before it.
    pub fn declare(&mut self, name: &str, text: impl FnOnce(&mut Prelude) -> String) {
        if !self.is_discarded && self.names.iter().all(|known| known != name) {
            self.names.push(name.into());
            let text = text(self);
            self.text.push_str(&text);
            self.text.push('\n');
        }
    }
}

/// Something that a dialect may spell better than the renderer's lane-by-lane form.
///
/// A *mask* is a vector of signed integers that are -1 or 0. Unless said otherwise, it is as wide as the data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Intrinsic {
    /// A lanewise op other than a cast or a comparison, on its sources.
    Op(Op),
    /// A cast from this type: one that involves a half, or any of vectors.
    CastFrom(Scalar),
    /// `a > b ? a : b` on floats.
    Greater,
    /// Whether every lane of a mask is set; the dtype is the mask's.
    All,
    /// Takes a pointer and a mask. Lanes that are off are 0, and their memory is not touched.
    MaskedLoad,
    /// Takes a pointer, a mask and the value.
    MaskedStore,
    /// Takes a pointer that may be invalid.
    Prefetch,
    /// A vector that several sums use, which a compiler should keep in a register and not load for each.
    InRegister,
    /// Takes a `u32` and a mask, and gives the word of item `item ^ mask`. A target with [`crate::lower::Warps`] needs it.
    Shuffle,
    /// The [`Dialect::matrix_instruction`]. It takes an item's sums and its elements of the left and the right factor, as
    /// vectors, and gives the new sums. The dtype is the right factor's.
    Product,
}

/// The spellings of one C-like language, for [`super::CLike`].
///
/// Vector dtypes that reach it have a power of two of lanes, and never `bool` lanes. Arguments are names or are
/// bracketed, and results should be so too.
#[allow(unused_variables)]
pub trait Dialect: Send + Sync {
    /// Opens the entry point, up to and including its `{`. The body calls param `i` `p{i}` and variable `i` `v{i}`.
    fn signature(&self, prelude: &mut Prelude, kernel: &Kernel<'_>) -> String;

    /// Opens the block, up to and including its `{`, in which `name` is this thread's point of the thread axis.
    fn thread_block(&self, name: &str, count: &str) -> String {
        format!("for ({} {name} = 0; {name} < {count}; {name}++) {{", self.scalar_type(Scalar::Index))
    }

    /// The item's position in its work group.
    fn item_index(&self) -> &str {
        "0"
    }

    /// A statement that waits for the work group and makes its stores visible.
    fn barrier(&self) -> &str {
        ""
    }

    /// What [`Intrinsic::Product`] does. A target with a [`crate::lower::MatrixUnit`] needs it.
    fn matrix_instruction(&self) -> Option<MatrixInstruction> {
        None
    }

    /// Declares a local array. `is_shared` says that the items of a work group all see the same one.
    fn local(&self, name: &str, element: Scalar, size: u64, is_shared: bool) -> String {
        format!("{} {name}[{size}] __attribute__((aligned(64)));", self.scalar_type(element))
    }

    /// Stands before a short loop to have it unrolled.
    fn unroll_hint(&self, count: u64) -> String {
        format!("#pragma GCC unroll {count}")
    }

    /// The type of a lane in memory and in a value. Halves are held as their bits.
    fn scalar_type(&self, scalar: Scalar) -> &str {
        match scalar {
            Scalar::I8 => "signed char",
            Scalar::I16 => "short",
            Scalar::I32 => "int",
            Scalar::I64 | Scalar::Index => "long long",
            Scalar::U16 | Scalar::F16 | Scalar::BF16 => "unsigned short",
            Scalar::U32 => "unsigned",
            Scalar::U64 => "unsigned long long",
            Scalar::F32 => "float",
            Scalar::F64 => "double",
            _ => "unsigned char",
        }
    }

    /// A scalar constant, if the language does not write it as C does.
    fn literal(&self, scalar: Scalar, bits: u64) -> Option<String> {
        None
    }

    /// A scalar converted as a C cast would. Neither type is a half, and a float fits the integer that it becomes.
    fn cast(&self, from: Scalar, to: Scalar, value: &str) -> String {
        format!("(({}){value})", self.scalar_type(to))
    }

    /// The type of a vector.
    fn vector_type(&self, prelude: &mut Prelude, dtype: DType) -> String {
        let name = dtype.to_string();
        let lane = self.scalar_type(dtype.scalar());
        prelude.declare(&name, |_| format!("typedef {lane} {name} __attribute__((vector_size({})));", dtype.bytes()));
        name
    }

    /// A vector of these lanes.
    fn vector(&self, prelude: &mut Prelude, dtype: DType, lanes: &[String]) -> String {
        format!("(({}){{{}}})", self.vector_type(prelude, dtype), lanes.join(", "))
    }

    /// A scalar in every lane.
    fn splat(&self, prelude: &mut Prelude, dtype: DType, scalar: &str) -> String {
        let (vector, name) = (self.vector_type(prelude, dtype), format!("splat_{dtype}"));
        prelude.declare(&name, |prelude| {
            let lanes = self.vector(prelude, dtype, &vec!["x".to_owned(); dtype.lanes().into()]);
            format!("static inline {vector} {name}({} x) {{ return {lanes}; }}", self.scalar_type(dtype.scalar()))
        });
        format!("{name}({scalar})")
    }

    /// One lane of a vector.
    fn lane(&self, vector: &str, lane: u16) -> String {
        format!("{vector}[{lane}]")
    }

    /// These lanes of two vectors of dtype `from`, counted through both.
    fn shuffle(&self, prelude: &mut Prelude, from: DType, halves: [&str; 2], lanes: &[u16]) -> String {
        let lanes: Vec<String> = lanes.iter().map(u16::to_string).collect();
        format!("__builtin_shufflevector({}, {}, {})", halves[0], halves[1], lanes.join(", "))
    }

    /// Each lane of a vector converted as a C cast would.
    fn convert(&self, prelude: &mut Prelude, to: DType, vector: &str) -> String {
        format!("__builtin_convertvector({vector}, {})", self.vector_type(prelude, to))
    }

    /// The same bits as another dtype. Either can be a scalar.
    fn bitcast(&self, prelude: &mut Prelude, from: DType, to: DType, value: &str) -> String {
        let mut name = |dtype: DType| {
            if dtype.is_vector() { self.vector_type(prelude, dtype) } else { self.scalar_type(dtype.scalar()).into() }
        };
        match (name(from), name(to)) {
            (_, target) if from.is_vector() && to.is_vector() => format!("(({target}){value})"),
            (source, target) => format!("((union {{ {source} from; {target} to; }}){{{value}}}).to"),
        }
    }

    /// Consecutive elements from a pointer that is aligned only for one.
    fn load(&self, prelude: &mut Prelude, dtype: DType, pointer: &str) -> String {
        format!("(*(const {} *){pointer})", unaligned(self, prelude, dtype))
    }

    /// The statement, without its `;`, that stores what [`Dialect::load`] reads.
    fn store(&self, prelude: &mut Prelude, dtype: DType, pointer: &str, value: &str) -> String {
        format!("*({} *){pointer} = {value}", unaligned(self, prelude, dtype))
    }

    /// The function for `sqrt`, `trunc`, `fma`, `exp2`, `log2`, `sin` or `pow` on one `f32` or `f64`.
    fn function(&self, prelude: &mut Prelude, op: Op, scalar: Scalar) -> String {
        format!("__builtin_{op}{}", if scalar == Scalar::F32 { "f" } else { "" })
    }

    /// Compares two values of this dtype with one of C's operators. Vectors give a mask of their own width.
    fn compare(&self, _prelude: &mut Prelude, _dtype: DType, a: &str, operator: &str, b: &str) -> String {
        format!("({a} {operator} {b})")
    }

    /// A better spelling than the renderer's own, if there is one. Whether there is must not depend on the arguments.
    fn intrinsic(
        &self,
        prelude: &mut Prelude,
        intrinsic: Intrinsic,
        dtype: DType,
        arguments: &[&str],
    ) -> Option<String> {
        None
    }

    /// Fills `{name ARGUMENT, ...}` in the spelling of a backend's own instruction, whose last operand has this dtype.
    fn hole(&self, prelude: &mut Prelude, name: &str, dtype: DType, arguments: &[&str]) -> Option<String> {
        None
    }
}

fn unaligned(dialect: &(impl Dialect + ?Sized), prelude: &mut Prelude, dtype: DType) -> String {
    let (vector, name) = (dialect.vector_type(prelude, dtype), format!("unaligned_{dtype}"));
    prelude
        .declare(&name, |_| format!("typedef {vector} {name} __attribute__((aligned({})));", dtype.scalar().bytes()));
    name
}
