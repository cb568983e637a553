//! SPIR-V: `select` turns a kernel's ops into instructions by the rules, `print` lays those out in loops as assembly, and
//! `assemble` makes a module of that.

mod access;
mod assemble;
mod module;
mod print;
mod select;

use std::sync::LazyLock;

pub(super) use assemble::{assemble, items_of};

use super::limits::{Feature, Limits};
use crate::error::Result;
use crate::lower::render::{Kernel, Renderer};
use crate::lower::{OpSet, Selection, Stage, Target, Warps, library_rules, zero_test_rules};
use crate::rewrite::PatternMatcher;
use crate::uop::{LaunchNeeds, Op, OpDecl, Scalar, Space};

/// Room for each local to start at a multiple of 16 bytes.
const LOCAL_SLACK: u64 = 256;

struct SpirV(Limits);

impl Renderer for SpirV {
    fn select(&self, selection: &mut Selection<'_>) -> Result<()> {
        select::select(selection, &self.0)
    }

    fn render(&self, kernel: &Kernel<'_>) -> Result<String> {
        self.render_with_needs(kernel, &mut LaunchNeeds::default())
    }

    fn render_with_needs(&self, kernel: &Kernel<'_>, needs: &mut LaunchNeeds) -> Result<String> {
        kernel.selected_by(self, |kernel| print::module(kernel, &self.0, needs))
    }

    fn spells(&self, op: &OpDecl) -> bool {
        op.spelling.split_whitespace().any(|word| word.starts_with("Op"))
    }

    fn rules(&self) -> PatternMatcher {
        select::rules().map(|rules| rules.with_context(Default::default)).unwrap_or_default()
    }
}

pub(super) fn target(limits: &Limits) -> Result<Target> {
    static UNFUSED: LazyLock<Result<PatternMatcher>> =
        LazyLock::new(|| PatternMatcher::parse("spirv/unfused.rules", include_str!("unfused.rules")));
    let Limits { items, shared_bytes, multiprocessors, .. } = *limits;
    let (floats, shared_bytes) = ([Scalar::F32, Scalar::F64], shared_bytes - LOCAL_SLACK);
    let mut ops = OpSet::basic().with(&[Op::Atomic], &[Scalar::F32, Scalar::I32, Scalar::U32]);
    for feature in &limits.features {
        ops = match feature {
            Feature::Fma => ops.with(&[Op::Fma], &floats),
            Feature::Exp2 => ops.with(&[Op::Exp2], &[Scalar::F32]),
            Feature::Atomics => ops.with(&[Op::Atomic], &[Scalar::F64, Scalar::I64, Scalar::U64, Scalar::Index]),
            Feature::Halves => {
                ops.with_casts(Scalar::F16, Scalar::F32).with(&[Op::Add, Op::Sub, Op::Mul], &[Scalar::F16])
            }
            _ => ops,
        };
    }
    let rules = zero_test_rules() + library_rules()?;
    let target = Target::new(&format!("vulkan:{},{multiprocessors}", limits.requirements()), SpirV(limits.clone()))
        .with_work_groups(items)
        .with_spaces(&[Space::Shared])
        .with_local_bytes(shared_bytes)
        .with_vectors(16, 64)
        .with_largest_buffer(limits.largest_buffer)
        .with_narrow_indices()
        .with_ops(if limits.has(Feature::Doubles) { ops } else { ops.without(Scalar::F64) })
        .with_rules(Stage::Decompose, if limits.has(Feature::Fma) { rules } else { rules + UNFUSED.clone()? });
    if !limits.has(Feature::Warps) {
        return Ok(target);
    }
    let warps = Warps::new(multiprocessors, shared_bytes);
    Ok(target.with_warps(warps).with_spaces(&[Space::Shared, Space::Registers]).with_local_bytes(2 * shared_bytes))
}
