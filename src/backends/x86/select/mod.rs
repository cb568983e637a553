//! From a kernel's ops to `asm` nodes, each on values that fit one register.

mod address;
mod parts;
mod shuffle;
mod split;

use std::sync::LazyLock;

pub(super) use split::split;

use super::REGISTER_BYTES;
use crate::error::Result;
use crate::rewrite::{Helpers, PatternMatcher};
use crate::uop::{Arg, DType, Graph, Id, Op, OpDecl, Scalar, Sources};

// The texts of `asm` nodes that are no instructions.

/// The first source's register. The others are only made before it.
pub(super) const SAME: &str = "{0}";
/// `(offset, term, factor, term, factor, ...)`: the index of an access, as a sum.
pub(super) const ADDRESS: &str = ".address";
/// `(number, ranges...)`: what a reduction has folded so far.
pub(super) const ACCUMULATOR: &str = ".accumulator";
/// `(value, number, identity)`: the body of that reduction, which gives its accumulator this value.
pub(super) const FOLD: &str = ".fold";
/// A constant, whose bytes follow in hexadecimal.
pub(super) const BYTES: &str = ".bytes ";

pub(super) fn rules() -> Result<PatternMatcher> {
    static RULES: LazyLock<Result<PatternMatcher>> = LazyLock::new(|| {
        let helpers = Helpers::new()
            .with_function("by_lane", |found, nodes| Some(by_lane(found.graph, nodes[0])))
            .with_function("low_bytes", |found, nodes| Some(low_bytes(found.graph, nodes[0])));
        Ok(PatternMatcher::parse("x86/floats.rules", include_str!("../rules/floats.rules"))?
            + PatternMatcher::parse("x86/integers.rules", include_str!("../rules/integers.rules"))?
            + PatternMatcher::parse_with("x86/vectors.rules", include_str!("../rules/vectors.rules"), helpers)?)
    });
    RULES.clone()
}

/// Whether a declared op is spelled as instructions on whole registers.
pub(super) fn is_assembly(op: &OpDecl) -> bool {
    let fits = |dtype: &DType| {
        dtype.bytes() <= REGISTER_BYTES && dtype.lanes().is_power_of_two() && !(dtype.is_bool() && dtype.is_vector())
    };
    op.spelling.contains("{r") && op.operands.iter().chain([&op.result]).all(fits)
}

/// Whether a value is held in a vector register. Any other is in a general one, extended to 64 bits.
pub(super) fn in_vector_register(dtype: DType) -> bool {
    dtype.is_vector() || matches!(dtype.scalar(), Scalar::F32 | Scalar::F64)
}

fn asm(graph: &mut Graph, dtype: DType, text: &str, sources: &[Id]) -> Id {
    graph.node(Op::Asm, dtype, sources, Arg::Name(text.into()))
}

fn bytes_constant(graph: &mut Graph, dtype: DType, bytes: impl IntoIterator<Item = u8>) -> Id {
    let text = bytes.into_iter().fold(String::from(BYTES), super::write::with_hex);
    asm(graph, dtype, &text, &[])
}

/// A lanewise op as one scalar op for each lane.
fn by_lane(graph: &mut Graph, node: Id) -> Id {
    let (op, dtype, sources) = (graph.op(node), graph.dtype(node), Sources::from_slice(graph.sources(node)));
    let lane = |lane: u16| {
        let operands: Sources = sources.iter().map(|&source| parts::gather(graph, &[source], &[lane])).collect();
        graph.node(op, dtype.with_lanes(1), &operands, Arg::None)
    };
    let lanes: Vec<Id> = (0..dtype.lanes()).map(lane).collect();
    parts::slice(graph, &lanes, 0..dtype.lanes())
}

/// A cast to narrower integers.
fn low_bytes(graph: &mut Graph, cast: Id) -> Id {
    let (dtype, source) = (graph.dtype(cast), graph.sources(cast)[0]);
    let (narrow, wide) = (dtype.scalar().bytes(), graph.dtype(source).scalar().bytes());
    let bytes: Vec<_> = (0..dtype.bytes()).map(|byte| (source, (byte / narrow * wide + byte % narrow) as u8)).collect();
    shuffle::from_bytes(graph, dtype, &bytes)
}
