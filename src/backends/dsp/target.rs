//! What kernels are lowered for: Hexagon V65, with HVX at 128 bytes.

use std::sync::LazyLock;

use super::dialect::Hexagon;
use super::schedule;
use crate::error::Result;
use crate::lower::analysis::Linear;
use crate::lower::{OpSet, Stage, Target};
use crate::rewrite::{Helpers, Match, PatternMatcher};
use crate::uop::{Arg, Id, Op, Scalar};

/// The size of an HVX register.
pub(super) const VECTOR_BYTES: u64 = 128;

pub(super) fn target() -> Result<Target> {
    static TARGET: LazyLock<Result<Target>> = LazyLock::new(describe);
    TARGET.clone()
}

fn describe() -> Result<Target> {
    let intrinsics = PatternMatcher::<()>::parse("dsp/intrinsics.rules", include_str!("rules/intrinsics.rules"))?;
    let parse = |name, text| {
        PatternMatcher::parse_with(name, text, Helpers::new().with_ops(intrinsics.declared_ops().iter().cloned()))
    };
    let idioms = parse("dsp/idioms.rules", include_str!("rules/idioms.rules"))?.with_rule(
        "load_quad",
        "concat(load(p, i), load(p, j), load(p, k), load(p, l)) if p: u8|i8, i: scalar",
        load_quad,
    )?;
    let registers = parse("dsp/registers.rules", include_str!("rules/registers.rules"))?.with_rule(
        "part_of_concat",
        "pick(concat(a, b)) if a: vector",
        part_of_concat,
    )?;
    Ok(Target::new("dsp", Hexagon)
        .with_vectors(VECTOR_BYTES, 32)
        .with_local_bytes(1 << 20)
        .with_narrow_indices()
        .with_ops(ops())
        .with_heuristic(schedule::heuristic)
        .with_rules(Stage::Schedule, parse("dsp/clamps.rules", include_str!("rules/clamps.rules"))?)
        .with_rules(Stage::Vectorise, idioms)
        .with_rules(Stage::Decompose, registers))
}

/// The helpers in `c/` stand in for a library.
fn ops() -> OpSet {
    let ops = OpSet::basic()
        .with(&[Op::Exp2, Op::Pow], &[Scalar::F32, Scalar::F64])
        .with(&[Op::Log2, Op::Sin], &[Scalar::F64]);
    ops.with(&[Op::Fma], &[Scalar::F32]).with_emulated(&[Op::Fma], &[Scalar::F64])
}

/// Four neighbouring bytes as one load.
fn load_quad(found: &mut Match) -> Option<Id> {
    let (root, sources) = (found.root(), [found.get("p"), found.get("i")]);
    let places = ["i", "j", "k", "l"].map(|name| Linear::of(found.graph, found.get(name)));
    let follow = places.windows(2).all(|pair| pair[1].plus(&pair[0], -1) == Some(Linear::constant(1)));
    let dtype = found.graph.dtype(root);
    (follow && dtype.lanes() == 4).then(|| found.graph.node(Op::Load, dtype, &sources, Arg::None))
}

/// Lanes that all lie in one part, taken from that part.
fn part_of_concat(found: &mut Match) -> Option<Id> {
    let (root, low, high, graph) = (found.root(), found.get("a"), found.get("b"), &mut *found.graph);
    let Arg::Lanes(lanes) = graph.arg(root).clone() else { return None };
    let (part, first) = if lanes[0] < graph.dtype(low).lanes() { (low, 0) } else { (high, graph.dtype(low).lanes()) };
    let own = first..first + graph.dtype(part).lanes();
    match lanes.iter().all(|lane| own.contains(lane)) {
        true if lanes.iter().copied().eq(own) => Some(part),
        true => Some(graph.pick(part, lanes.iter().map(|lane| lane - first))),
        false => None,
    }
}
