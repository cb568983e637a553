//! The rule sets of each stage, for one target and one set of options.

use std::sync::Arc;

use super::decompose::decompositions;
use super::symbolic::simplifiers;
use super::{Options, Stage, Target};
use crate::error::{Result, ensure};
use crate::rewrite::{Observer, PatternMatcher, RawCode};
use crate::uop::{Graph, Id, OpDecl};

pub(super) struct Passes {
    pub target: Target,
    /// What each stage runs: the added rules, then the built-in ones.
    rules: Vec<(Stage, PatternMatcher)>,
    users_declare_ops: bool,
}

/// The user's rules that may run, and the target without the spellings that may not.
fn admit_rules(target: Target, options: &Options) -> (Target, Vec<(Stage, PatternMatcher)>) {
    if options.allows_code || options.rules.is_empty() {
        return (target, options.rules.clone());
    }
    let own: Vec<Arc<OpDecl>> = target.rules().flat_map(|(_, rules)| rules.declared_ops()).cloned().collect();
    let code = RawCode::beside(&own);
    for warning in options.rules().flat_map(|(_, rules)| rules.code_warnings()) {
        tracing::warn!("{warning}, which needs `Options::with_code`");
    }
    let admitted =
        |(stage, rules): (Stage, &PatternMatcher)| (stage, rules.filter(|rule| code.without_meaning(rule).is_none()));
    let barred = options.rules().flat_map(|(_, rules)| code.spelled_ops(rules)).collect();
    (target.without_spellings(barred), options.rules().map(admitted).collect())
}

impl Passes {
    pub fn new(target: Target, options: &Options) -> Result<Self> {
        let built_in = simplifiers()?;
        let may_select = options.allows_code || options.rules().all(|(stage, _)| stage != Stage::Select);
        let cause = "rules at stage select could undo the guards, so they need `--trusted` or `Options::with_code`";
        ensure!(may_select, Unsupported, "{cause}");
        let (target, users) = admit_rules(target, options);
        let mut rules = Vec::new();
        for &stage in Stage::ALL {
            let added = users.iter().map(|(stage, rules)| (*stage, rules)).chain(target.rules());
            let added = added.filter(|&(wanted, _)| wanted == stage).map(|(_, rules)| rules);
            let mut sets: Vec<&PatternMatcher> = added.collect();
            ensure!(sets.is_empty() || stage.takes_rules(), Unsupported, "stage {stage} takes no rules");
            match stage {
                Stage::Simplify | Stage::Fuse => {
                    sets.extend(options.fast_math.then_some(&built_in.fast_math).into_iter().chain([&built_in.all]))
                }
                Stage::Schedule | Stage::Vectorise => sets.push(&built_in.values),
                _ => {}
            }
            rules.extend(sets.into_iter().cloned().reduce(|all, more| all + more).map(|joined| (stage, joined)));
        }
        let users_declare_ops = users.iter().any(|(_, rules)| !rules.declared_ops().is_empty());
        Ok(Self { target: target.under(options), rules, users_declare_ops })
    }

    /// Replaces users' ops that are not spelled with their meanings, which the target's own rules may have to lower.
    pub fn expand_meanings(&self, graph: &mut Graph, root: Id, observer: &mut dyn Observer) -> Result<Id> {
        if !self.users_declare_ops {
            return Ok(root);
        }
        let meanings = decompositions()?.ops.filter(|rule| rule.name() == "meaning");
        let root = meanings.bottom_up(graph, root, &mut self.target.clone(), observer)?;
        let mut own = self.target.rules().filter(|&(stage, _)| stage == Stage::Decompose);
        own.try_fold(root, |root, (_, rules)| rules.bottom_up(graph, root, &mut (), observer))
    }

    /// Rewrites with the stage's rules until none applies.
    pub fn rewrite(&self, stage: Stage, graph: &mut Graph, root: Id, observer: &mut dyn Observer) -> Result<Id> {
        match self.rules.iter().find(|(own, _)| *own == stage) {
            Some((_, rules)) if stage == Stage::Select => rules.top_down(graph, root, &mut (), observer),
            Some((_, rules)) => {
                let root = rules.bottom_up(graph, root, &mut (), observer)?;
                // Only selection spells an instruction, and no pass before it should trust what one says it accesses.
                let has_instructions = rules.declared_ops().iter().any(|op| op.is_generic());
                if has_instructions { graph.without_generic_ops(root) } else { Ok(root) }
            }
            None => Ok(root),
        }
    }
}
