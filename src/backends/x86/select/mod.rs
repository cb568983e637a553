//! From a kernel's ops to instructions, each on values that fit one register.

mod address;
mod chains;
mod moves;
mod parts;
mod shuffle;
mod split;
mod streams;
mod wide_shuffle;

use std::ops::RangeInclusive;
use std::sync::{LazyLock, OnceLock};

use super::isa::Isa;
use crate::error::Result;
use crate::lower::analysis::Linear;
use crate::lower::{DotProduct, Selection};
use crate::rewrite::{Helpers, PatternMatcher};
use crate::uop::{Arg, DType, Graph, Id, Op, OpDecl, Scalar, Sources};

// The spellings that are no assembly; see `rules/registers.rules`.

/// The first source's register.
pub(super) const SAME: &str = "{0}";
pub(super) const ADDRESS: &str = ".address";
pub(super) const ACCUMULATOR: &str = ".accumulator";
pub(super) const INTERLEAVE: &str = ".interleave";
pub(super) const STREAM: &str = ".stream";
pub(super) const FOLD: &str = ".fold";
/// The spelling that the writer may leave to the operand of another.
pub(super) const BROADCAST: &str = "vbroadcastss {r}, {0m}";
/// The spelling that the writer may make a load of a scalar.
pub(super) const WORD: &str = "vmovq {r}, {0x}; {e}";
/// A constant, whose bytes follow in hexadecimal.
pub(super) const BYTES: &str = ".bytes ";

static REGISTERS: LazyLock<Result<PatternMatcher>> =
    LazyLock::new(|| PatternMatcher::parse("x86/registers.rules", include_str!("../rules/registers.rules")));

pub(super) fn select(selection: &mut Selection<'_>, isa: Isa) -> Result<()> {
    selection.body = split::split(selection, isa)?;
    selection.rewrite(rules(isa)?, &mut ())
}

pub(super) fn rules(isa: Isa) -> Result<&'static PatternMatcher> {
    static RULES: [OnceLock<Result<PatternMatcher>>; Isa::ALL.len()] = [const { OnceLock::new() }; Isa::ALL.len()];
    RULES[isa as usize].get_or_init(|| parsed(isa)).as_ref().map_err(Clone::clone)
}

fn parsed(isa: Isa) -> Result<PatternMatcher> {
    let helpers = Helpers::new()
        .with_ops(REGISTERS.clone()?.declared_ops().iter().cloned())
        .with_predicate("fits", move |graph, (), nodes| fits(graph.dtype(nodes[0]), isa))
        .with_function("by_lane", |found, nodes| Some(by_lane(found.graph, nodes[0])))
        .with_function("as_many", |found, nodes| Some(found.graph.splat(nodes[0], found.graph.dtype(nodes[1]).lanes())))
        .with_function("low_bytes", |found, nodes| Some(low_bytes(found.graph, nodes[0])));
    let floats =
        PatternMatcher::parse_with("x86/floats.rules", include_str!("../rules/floats.rules"), helpers.clone())?;
    let (name, text) = match isa {
        Isa::Avx2 => ("x86/avx2.rules", include_str!("../rules/avx2.rules")),
        Isa::Avx512 | Isa::Vnni => ("x86/avx512.rules", include_str!("../rules/avx512.rules")),
    };
    let own = PatternMatcher::parse_with(name, text, helpers.clone().with_ops(floats.declared_ops().iter().cloned()))?;
    Ok(dots(isa)?.clone()
        + floats
        + PatternMatcher::parse("x86/integers.rules", include_str!("../rules/integers.rules"))?
        + own
        + PatternMatcher::parse_with("x86/vectors.rules", include_str!("../rules/vectors.rules"), helpers)?)
}

/// The ops of `rules/dots.rules` that the set has, the widest first.
pub(super) fn dot_products(isa: Isa) -> Result<Vec<DotProduct>> {
    /// A pair of products that does not saturate.
    const SMALL: u32 = i16::MAX as u32 / 2;
    /// Each with the sets that use it, and its largest product.
    const DOTS: [(&str, RangeInclusive<Isa>, u32); 5] = [
        ("vnni.bytes", Isa::Vnni..=Isa::Vnni, u32::MAX),
        ("small.bytes16", Isa::Avx512..=Isa::Avx512, SMALL),
        ("small.bytes8", Isa::Avx2..=Isa::Avx2, SMALL),
        ("dot.shorts16", Isa::Avx512..=Isa::Vnni, u32::MAX),
        ("dot.shorts8", Isa::Avx2..=Isa::Vnni, u32::MAX),
    ];
    let ops = dots(isa)?.declared_ops();
    let dot_product = |(name, sets, largest): (&str, RangeInclusive<Isa>, u32)| {
        let op = ops.iter().find(|op| op.name == name && sets.contains(&isa))?;
        Some(DotProduct::new(op.clone()).map(|dot| dot.with_largest_product(largest)))
    };
    DOTS.into_iter().filter_map(dot_product).collect()
}

fn dots(isa: Isa) -> Result<&'static PatternMatcher> {
    static DOTS: [OnceLock<Result<PatternMatcher>>; Isa::ALL.len()] = [const { OnceLock::new() }; Isa::ALL.len()];
    let parsed = || {
        let all = PatternMatcher::parse("x86/dots.rules", include_str!("../rules/dots.rules"))?;
        Ok(all.filter(|rule| isa == Isa::Vnni || !rule.name().starts_with("vnni")))
    };
    DOTS[isa as usize].get_or_init(parsed).as_ref().map_err(Clone::clone)
}

/// The rules that make one load of several.
pub(super) fn words() -> Result<PatternMatcher> {
    static WORDS: LazyLock<Result<PatternMatcher>> = LazyLock::new(|| {
        let helpers = Helpers::new().with_predicate("are_in_a_row", |graph, (), indices| {
            let first = Linear::of(graph, indices[0]);
            (0..).zip(indices).all(|(at, &index)| first.clone().offset(at) == Some(Linear::of(graph, index)))
        });
        PatternMatcher::parse_with("x86/words.rules", include_str!("../rules/words.rules"), helpers)
    });
    WORDS.clone()
}

/// Whether one register holds a value of it, lane after lane.
fn fits(dtype: DType, isa: Isa) -> bool {
    dtype.bytes() <= isa.register_bytes() && dtype.lanes().is_power_of_two() && !(dtype.is_bool() && dtype.is_vector())
}

/// Whether a declared op is spelled as instructions on whole registers.
pub(super) fn is_assembly(op: &OpDecl, isa: Isa) -> bool {
    op.spelling.contains("{r") && op.operands.iter().chain([&op.result]).all(|&dtype| fits(dtype, isa))
}

/// The same for one use of it, which may be where it gets its dtypes.
fn is_spelled(graph: &Graph, id: Id, op: &OpDecl, isa: Isa) -> bool {
    let is_held = |&id: &Id| fits(graph.dtype(id), isa) && graph.dtype(id) != DType::VOID && !graph.op(id).is_memory();
    op.spelling.contains("{r") && graph.sources(id).iter().chain([&id]).all(is_held)
}

/// Whether a value is held in a vector register. Any other is in a general one, extended to 64 bits.
pub(super) fn in_vector_register(dtype: DType) -> bool {
    dtype.is_vector() || matches!(dtype.scalar(), Scalar::F32 | Scalar::F64)
}

/// An instruction of `rules/registers.rules`.
fn instruction(graph: &mut Graph, name: &str, dtype: DType, sources: &[Id]) -> Id {
    match &*REGISTERS {
        Ok(rules) => {
            let op = rules.declared_ops().iter().find(|op| op.name == name);
            graph.node(Op::Custom, dtype, sources, op.cloned().map_or(Arg::None, Arg::Custom))
        }
        Err(error) => graph.fail(error.clone()),
    }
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
