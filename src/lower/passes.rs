//! The rule sets of each stage, for one target and one set of options.

use super::symbolic::simplifiers;
use super::{Options, Stage, Target};
use crate::error::{Result, ensure};
use crate::rewrite::{Observer, PatternMatcher};
use crate::uop::{Graph, Id};

pub(super) struct Passes {
    pub target: Target,
    /// What each stage runs: the added rules, then the built-in ones.
    rules: Vec<(Stage, PatternMatcher)>,
}

impl Passes {
    pub fn new(target: Target, options: &Options) -> Result<Self> {
        let built_in = simplifiers()?;
        let mut rules = Vec::new();
        for &stage in Stage::ALL {
            let added =
                options.rules().chain(target.rules()).filter(|&(wanted, _)| wanted == stage).map(|(_, rules)| rules);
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
        Ok(Self { target: target.allowing_tf32(options.tf32), rules })
    }

    /// Rewrites with the stage's rules until none applies.
    pub fn rewrite(&self, stage: Stage, graph: &mut Graph, root: Id, observer: &mut dyn Observer) -> Result<Id> {
        match self.rules.iter().find(|(own, _)| *own == stage) {
            Some((_, rules)) => rules.bottom_up(graph, root, &mut (), observer),
            None => Ok(root),
        }
    }
}
