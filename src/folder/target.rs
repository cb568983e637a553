//! A folder's rules, and the target that it describes.

use std::path::Path;
use std::sync::Arc;

use super::manifest::{self, Limits, Manifest, Text};
use super::recipes::Recipes;
use super::renderer::InstructionSet;
use crate::error::Result;
use crate::frontend::files::{descends, read_text};
use crate::lower::{OpSet, Selection, Stage, Target, library_rules};
use crate::rewrite::{Helpers, PatternMatcher, Rule};
use crate::uop::text::source::Source;
use crate::uop::{DType, Engine, Op, OpDecl, Scalar, Space};

/// The rules of each stage that has any, in the order in which they are read. Those of the queue have no stage.
pub(super) struct Rules(Vec<(Option<Stage>, PatternMatcher)>);

fn helpers(earlier: &PatternMatcher) -> Helpers {
    Helpers::new()
        .with_ops(earlier.declared_ops().iter().cloned())
        .with_predicate("is_local", |graph, (), nodes| nodes.iter().all(|&id| graph.op(graph.storage(id)) == Op::Local))
        .with_function("by_halves", |found, nodes| Selection::by_halves(found.graph, *nodes.first()?))
}

impl Rules {
    /// Reads them with those of `select` first, so that all others can use the ops which are declared there.
    pub fn read(folder: &Path, source: Source, manifest: &Manifest) -> Result<Self> {
        let mut listed = Vec::new();
        for (key, files) in &manifest.rules {
            let (stage, _) =
                Stage::of_rules(&format!("{key}="), |_| false).map_err(|error| manifest::blame(source, key, error))?;
            listed.extend(files.iter().map(|file| (stage, file)));
        }
        listed.sort_by_key(|&(stage, _)| (stage != Some(Stage::Select), stage.is_none(), stage));
        let mut sets: Vec<(Option<Stage>, PatternMatcher)> = Vec::new();
        for (stage, file) in listed {
            if !descends(file.get_ref()) {
                return Err(manifest::fault(source, file, "a backend's rules lie inside its folder"));
            }
            let path = folder.join(file.get_ref());
            let text = read_text(&path)
                .map_err(|error| if error.place().is_some() { error } else { manifest::blame(source, file, error) })?;
            let earlier = sets.last().map(|(_, rules)| rules.clone()).unwrap_or_default();
            // Not by the whole path, so that traces and snapshots are the same from anywhere. An error has that path.
            let parse = |name: &str| PatternMatcher::parse_with(name, &text, helpers(&earlier));
            sets.push((
                stage,
                parse(&format!("{}/{file}", manifest.name)).or_else(|_| parse(&path.to_string_lossy()))?,
            ));
        }
        Ok(Self(sets))
    }

    pub fn joined(&self, is_wanted: impl Fn(Option<Stage>) -> bool) -> PatternMatcher {
        self.0
            .iter()
            .filter(|(stage, _)| is_wanted(*stage))
            .fold(PatternMatcher::default(), |all, (_, more)| &all + more)
    }

    pub fn lint(&self, target: &Target) -> Result<Vec<String>> {
        let mut warnings = self.0.iter().map(|(_, rules)| rules.lint()).collect::<Result<Vec<_>>>()?.concat();
        let all = self.joined(|_| true);
        let is_given = |op: &Arc<OpDecl>| all.rules().flat_map(Rule::given_ops).any(|given| given == op);
        let idle =
            all.declared_ops().iter().filter(|op| op.has_effects() && !is_given(op) && !target.schedules_with(op));
        warnings.extend(idle.map(|op| {
            format!(
                "op `{}` is never used: no rule gives it, and schedules take only an `op` with a spelling that copies a run, \
                 or adds a product of tiles to their sums, each from an `index` of its own",
                op.name.escape_debug()
            )
        }));
        Ok(warnings)
    }
}

fn op_set(source: Source, limits: &Limits) -> Result<OpSet> {
    let scalar = |name: &Text| match DType::from_name(name.get_ref()) {
        Some(dtype) if !dtype.is_vector() && dtype != DType::VOID => Ok(dtype.scalar()),
        _ => Err(manifest::fault(source, name, format!("`{name}` is no scalar dtype"))),
    };
    let mut ops = OpSet::basic();
    for (name, dtypes) in &limits.ops {
        let scalars: Vec<Scalar> = dtypes.iter().map(scalar).collect::<Result<_>>()?;
        ops = match Op::from_name(name.get_ref()) {
            Some(Op::Cast) => scalars.iter().fold(ops, |ops, &own| ops.with_casts(own, Scalar::F32)),
            Some(Op::Load) => ops.with_storage(&scalars),
            Some(op) if op.lanewise_arity().is_some() || matches!(op, Op::Reduce | Op::Across) => {
                ops.with(&[op], &scalars)
            }
            _ => return Err(manifest::fault(source, name, format!("`{name}` is no op that can be listed here"))),
        };
    }
    limits.without.iter().try_fold(ops, |ops, name| Ok(ops.without(scalar(name)?)))
}

/// Formulas for what a mathematical library would give, and the target does not list.
fn formulas(ops: &OpSet) -> Result<PatternMatcher> {
    let lacks = |op: Op, dtype: DType| !ops.has(op, dtype, dtype);
    Ok(library_rules()?.filter(|rule| match rule.name().split_once('_') {
        Some((name, "f64")) => Op::from_name(name).is_some_and(|op| lacks(op, DType::F64)),
        _ => lacks(Op::Pow, DType::F32),
    }))
}

pub(super) fn target(source: Source, manifest: &Manifest, rules: &Rules, set: &Arc<InstructionSet>) -> Result<Target> {
    let (limits, recipes) = (&manifest.target, Recipes::new(source, &manifest.schedule)?);
    let (ops, all) = (op_set(source, limits)?, rules.joined(|_| true));
    let most_lanes = limits.most_lanes.as_ref().map(|lanes| *lanes.get_ref());
    let mut target = Target::new(&set.name, set.clone())
        .with_vectors(limits.vector_bytes, limits.vector_registers.unwrap_or(16))
        .with_most_lanes(most_lanes.unwrap_or(if limits.vector_bytes == 0 { 1 } else { u64::MAX }))
        .with_most_arguments(limits.most_arguments.unwrap_or(u64::MAX))
        .with_largest_buffer(limits.largest_buffer.unwrap_or(u64::MAX))
        .with_local_alignment(set.local_alignment)
        .with_declared_ops(all.declared_ops())
        .with_heuristic(move |scheduler| {
            recipes.schedule(scheduler);
            Ok(())
        });
    target = limits.local_bytes.into_iter().fold(target, Target::with_local_bytes);
    target = limits.cache_bytes.into_iter().fold(target, Target::with_cache_bytes);
    if limits.narrow_indices {
        target = target.with_narrow_indices();
    }
    if set.built_in.contains_key("thread") {
        target = target.with_threads();
    }
    match manifest.spellings.keys().filter(|key| key.get_ref().starts_with("async.")).collect::<Vec<_>>()[..] {
        [] => {}
        [lone] => return Err(manifest::fault(source, lone, "`async.start` and `async.wait` need each other")),
        _ => target = target.with_spaces(&[Space::Shared]).with_engines(&[Engine::Copy]),
    }
    let early =
        rules.0.iter().filter_map(|(stage, rules)| Some((stage.filter(|&stage| stage != Stage::Select)?, rules)));
    let target = early.fold(target, |target, (stage, rules)| target.with_rules(stage, rules.clone()));
    Ok(target.with_rules(Stage::Decompose, formulas(&ops)?).with_ops(ops))
}
