//! The rule sets of each stage, for one target and one set of options.

use std::sync::Arc;

use super::decompose::decompositions;
use super::symbolic::simplifiers;
use super::{Options, Stage, Target, accumulate, spellings};
use crate::error::{Result, ensure};
use crate::rewrite::{Observer, PatternMatcher, RawCode, Rule};
use crate::uop::{Graph, Id, OpDecl};

pub(super) struct Passes {
    pub target: Target,
    /// What each stage runs: the added rules, then the built-in ones.
    rules: Vec<(Stage, PatternMatcher)>,
    /// The added rules of the stages up to `fuse` that give an op with effects. They wait until fusion is done.
    effects: PatternMatcher,
    users_declare_ops: bool,
}

/// The user's rules that may run, and the target without the spellings that may not.
fn admit_rules(target: Target, options: &Options) -> (Target, Vec<(Stage, PatternMatcher)>) {
    if options.allows_code || options.rules.is_empty() {
        return (target, options.rules.clone());
    }
    let own: Vec<Arc<OpDecl>> = target.declared_ops();
    let code = RawCode::beside(&own);
    for warning in options.rules().flat_map(|(_, rules)| rules.code_warnings_beside(&own)) {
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
        let spelled = users.iter().filter(|_| options.allows_code).map(|(_, rules)| rules.declared_ops());
        let target = spelled.fold(target, Target::with_declared_ops);
        users.iter().try_for_each(|(stage, rules)| spellings::check(&target, *stage, rules))?;
        let (mut rules, mut effects) = (Vec::new(), PatternMatcher::default());
        for &stage in Stage::ALL {
            let added = users.iter().map(|(stage, rules)| (*stage, rules)).chain(target.rules());
            let added = added.filter(|&(wanted, _)| wanted == stage).map(|(_, rules)| rules);
            let mut sets: Vec<&PatternMatcher> = added.collect();
            ensure!(sets.is_empty() || stage.takes_rules(), Unsupported, "stage {stage} takes no rules");
            let gives_effect = |rule: &Rule| rule.given_ops().any(|op| op.has_effects());
            let others: Vec<PatternMatcher>;
            if stage <= Stage::Fuse && sets.iter().any(|set| set.rules().any(gives_effect)) {
                effects = sets.iter().fold(effects, |all, set| all + set.filter(gives_effect));
                others = sets.iter().map(|set| set.filter(|rule| !gives_effect(rule))).collect();
                sets = others.iter().collect();
            }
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
        Ok(Self { target: target.under(options), rules, effects, users_declare_ops })
    }

    pub fn gives_effects(&self) -> bool {
        self.effects.rules().len() > 0
    }

    /// Applies the rules that have waited for the end of fusion.
    pub fn give_effects(&self, graph: &mut Graph, body: Id, observer: &mut dyn Observer) -> Result<Id> {
        if !self.gives_effects() {
            return Ok(body);
        }
        let given = self.effects.bottom_up(graph, body, &mut (), observer)?;
        let kept = graph.with_generic_ops(given, |op| self.target.spells(op))?;
        if kept == given { Ok(kept) } else { accumulate::order_updates(graph, kept, &self.target) }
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
                if has_instructions { graph.with_generic_ops(root, |op| self.target.spells(op)) } else { Ok(root) }
            }
            None => Ok(root),
        }
    }
}
