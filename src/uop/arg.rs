//! What a node carries beside its op, dtype and sources.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use super::{DType, Graph, Id, Op};

/// A node's argument. It holds no handles, so it means the same in every graph.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Arg {
    /// No argument.
    #[default]
    None,
    /// Of `const`: the value, as [`super::scalar`] encodes it. Commands use it for plain numbers.
    Bits(u64),
    /// Of `var`.
    Var(Arc<VarDecl>),
    /// Of `range`.
    Axis {
        /// Tells ranges apart.
        id: u32,
        /// How its loop is run.
        kind: AxisKind,
    },
    /// Of `param` and `local`.
    Memory {
        /// The position among a call's buffers, or the number that tells locals apart.
        slot: u32,
        /// The number of elements.
        size: u64,
    },
    /// Of `reduce` and `across`: `add`, `mul` or `max`.
    Fold(Op),
    /// Of `pick`.
    Lanes(Arc<[u16]>),
    /// Of `custom`.
    Custom(Arc<OpDecl>),
    /// Of `kernel` and `program`. Commands use it for queues and functions.
    Name(Arc<str>),
    /// Of `code`.
    Code(Arc<Code>),
    /// Of `buffer`.
    Buffer(Arc<BufferDecl>),
    /// Of `view`, in elements.
    Span {
        /// The first element.
        offset: u64,
        /// The number of elements.
        size: u64,
    },
}

macro_rules! named_enum {
    ($(#[$doc:meta])* $type:ident { $($(#[$variant_doc:meta])* $variant:ident $name:literal,)* }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
        #[non_exhaustive]
        pub enum $type { $($(#[$variant_doc])* $variant,)* }

        impl $type {
            /// The name in text.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// The value of this name.
            pub fn from_name(name: &str) -> Option<Self> {
                match name { $($name => Some(Self::$variant),)* _ => None }
            }
        }
    };
}

named_enum! {
    /// How the loop of a range is run. Only `Serial` changes what a kernel means.
    AxisKind {
        /// A plain loop, whose points may run in any order.
        Loop "loop",
        /// A loop whose points run in order, each seeing the stores of those before.
        Serial "serial",
        /// Spread over threads, or over a GPU's work groups.
        Thread "thread",
        /// Spread over the work items of one group, which share its local buffers.
        Item "item",
        /// Becomes the lanes of vectors.
        Vector "vector",
        /// Becomes one copy of the body for each point.
        Unroll "unroll",
        /// Run by matrix units, with all items of the group at once; see [`crate::lower::Warps`].
        Matrix "matrix",
    }
}

named_enum! {
    /// Who fills a buffer, and how long its contents last.
    Role {
        /// Bound for each replay, and never written.
        Input "input",
        /// Bound for each replay, and written by it.
        Output "output",
        /// Bound once, and never written.
        Weight "weight",
        /// Lasts from one replay to the next; zeros at first.
        State "state",
        /// The compiler's to place, share or remove.
        Temp "temp",
        /// Computed from weights alone. The calls that write it run when those weights are bound, not in a replay.
        Derived "derived",
    }
}

named_enum! {
    /// What a kernel does with one of its params.
    Access {
        /// Only loads.
        Read "read",
        /// Only stores.
        Write "write",
        /// Loads and stores.
        ReadWrite "readwrite",
    }
}

/// A variable.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct VarDecl {
    /// Any text.
    pub name: String,
    /// The least and greatest value of an integer variable; `None` allows every value of its dtype.
    pub range: Option<(i64, i64)>,
}

impl VarDecl {
    /// A variable with this name and range.
    pub fn new(name: impl Into<String>, range: Option<(i64, i64)>) -> Self {
        Self { name: name.into(), range }
    }
}

/// A buffer of a program. Its dtype is its node's.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct BufferDecl {
    /// Any text, unique in the program.
    pub name: String,
    /// Who fills it.
    pub role: Role,
    /// Kernels see only the product.
    pub shape: Vec<u64>,
    /// Where it lives; `None` is the device that the program is compiled for.
    pub device: Option<String>,
}

impl BufferDecl {
    /// A buffer on the program's device.
    pub fn new(name: impl Into<String>, role: Role, shape: &[u64]) -> Self {
        Self { name: name.into(), role, shape: shape.to_vec(), device: None }
    }

    /// The number of elements.
    pub fn size(&self) -> u64 {
        self.shape.iter().fold(1, |size, &side| size.saturating_mul(side))
    }
}

/// A rendered kernel. Its arguments are the buffers of its call, then the variables among its node's sources.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Code {
    /// The entry point: letters, digits and underscores, unique in the program.
    pub name: String,
    /// A whole translation unit in the target's language.
    pub source: String,
    /// What it does with each buffer. It touches no buffer that is listed twice in a call.
    pub params: Vec<Access>,
    /// Arithmetic operations in one launch, at the variables' greatest values.
    pub operations: u64,
}

impl Code {
    /// Source with this entry point and these params.
    pub fn new(name: impl Into<String>, source: impl Into<String>, params: Vec<Access>) -> Self {
        Self { name: name.into(), source: source.into(), params, operations: 0 }
    }
}

/// An op that a backend declares: an intrinsic, say.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct OpDecl {
    /// The name in text.
    pub name: String,
    /// The dtypes of its sources.
    pub operands: Vec<DType>,
    /// Its dtype.
    pub result: DType,
    /// How a renderer writes it, with `{0}`, `{1}`, ... for the sources. This is raw source.
    pub spelling: String,
    /// What it computes, for the evaluator and the prover.
    pub meaning: Option<Meaning>,
}

impl OpDecl {
    /// An op with no stated meaning.
    pub fn new(name: impl Into<String>, operands: Vec<DType>, result: DType, spelling: impl Into<String>) -> Self {
        Self { name: name.into(), operands, result, spelling: spelling.into(), meaning: None }
    }

    fn key(&self) -> impl Eq + Hash {
        let meaning = self.meaning.as_ref().map(|meaning| meaning.graph.fingerprint(meaning.result));
        (&self.name, &self.operands, self.result, &self.spelling, meaning)
    }
}

impl PartialEq for OpDecl {
    fn eq(&self, other: &Self) -> bool {
        self.key() == other.key()
    }
}

impl Eq for OpDecl {}

impl Hash for OpDecl {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

/// A pure expression over variables that stand for an op's sources.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Meaning {
    /// Owns the nodes.
    pub graph: Graph,
    /// One `var` for each source.
    pub operands: Vec<Id>,
    /// The value.
    pub result: Id,
}

impl Meaning {
    /// The expression `result` over `operands`.
    pub fn new(graph: Graph, operands: Vec<Id>, result: Id) -> Self {
        Self { graph, operands, result }
    }
}
