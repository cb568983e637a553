//! What can be seen to be wrong with rules without running them.

use super::generalisations::Generalisations;
use super::guard::{Class, Term};
use super::lanes::Lanes;
use super::pattern::{Pattern, Shape, covers};
use super::template::Hole;
use super::typings;
use super::{PatternMatcher, Rule};
use crate::error::{Error, ErrorKind, Result};
use crate::uop::text::literal::Literal;
use crate::uop::{DType, Op, Scalar};

impl<C> PatternMatcher<C> {
    /// Rejects a rule whose result is ill-typed for all dtypes that it matches. Returns warnings: of a result that is
    /// ill-typed for some, of a pattern that nothing matches, and of a rule that an earlier one shadows.
    ///
    /// This takes far longer than parsing, so call it for rules from users, and in a test for your own.
    pub fn lint(&self) -> Result<Vec<String>> {
        let rules: Vec<&Rule> = self.rules().collect();
        let (mut warnings, mut known) = (Vec::new(), Generalisations::default());
        for (position, rule) in rules.iter().enumerate() {
            warnings.extend(check_types(rule)?);
            let suspects = rule.plain_variants().next().map(|variant| known.of(&variant.pattern)).unwrap_or_default();
            if let Some(earlier) = suspects.into_iter().map(|at| rules[at]).find(|earlier| shadows(earlier, rule)) {
                warnings.push(format!("rule {rule} never fires: the earlier rule {earlier} takes all that it matches"));
            }
            if rule.is_text() && !rule.templates.iter().flat_map(|template| &template.holes).any(Hole::may_decline) {
                rule.variants.iter().for_each(|variant| known.insert(&variant.pattern, position));
            }
        }
        Ok(warnings)
    }
}

fn check_types(rule: &Rule) -> Result<Option<String>> {
    let (mut any_fits, mut misfit) = (false, None);
    let lanes = Lanes::of(rule);
    let coverage = typings::for_each(rule, &lanes.counts, |mut instance| {
        match instance.result() {
            Ok(_) => any_fits = true,
            Err(fault) if misfit.is_none() => {
                let message = format!("rule {} is ill-typed for {}: {}", rule.name, instance.typing(), fault.1);
                misfit = Some(rule.source().error(fault.0.blame(Error::new(ErrorKind::Rewrite, message))));
            }
            Err(_) => {}
        }
        !any_fits || misfit.is_none() && rule.is_text()
    });
    let is_complete = coverage.has_all_scalars() && !lanes.are_computed_with;
    match misfit {
        Some(error) if !any_fits && is_complete => Err(error),
        Some(error) => Ok(Some(error.to_string())),
        None if !any_fits && is_complete => {
            Ok(Some(format!("rule {rule} never fires: no dtypes fit its pattern and guard")))
        }
        None => Ok(None),
    }
}

fn shadows(earlier: &Rule, later: &Rule) -> bool {
    later.plain_variants().all(|special| {
        earlier.variants.iter().any(|general| {
            let mut bound = vec![None; earlier.names.len()];
            subsumes(&general.pattern, &special.pattern, &mut bound)
                && earlier.guard.iter().all(|condition| follows(&condition.term, &bound, later))
        })
    })
}

fn name(pattern: &Pattern) -> Option<usize> {
    pattern.layers().find_map(|shape| if let Shape::Bind(slot, _) = shape { Some(*slot) } else { None })
}

/// Whether `general` matches all that `special` does. `bound` gets the part of `special` under each name.
fn subsumes<'p>(general: &Pattern, special: &'p Pattern, bound: &mut [Option<&'p Pattern>]) -> bool {
    match (&general.shape, special.layers().last()) {
        (Shape::Any, _) => true,
        (Shape::Bind(slot, inner), _) => {
            let agrees =
                bound[*slot].replace(special).is_none_or(|first| name(first).is_some() && name(first) == name(special));
            agrees && subsumes(inner, special, bound)
        }
        (Shape::Typed(dtype, inner), _) => {
            special.layers().any(|shape| matches!(shape, Shape::Typed(stated, _) if covers(*dtype, *stated)))
                && subsumes(inner, special, bound)
        }
        (Shape::Literal(a), Some(Shape::Literal(b))) => a.to_string() == b.to_string(),
        (Shape::Node(node, _), Some(Shape::Literal(_))) => node.op == Op::Const && node.arg.is_none(),
        (Shape::Node(a, general), Some(Shape::Node(b, special)))
        | (Shape::Chain(a, general), Some(Shape::Chain(b, special))) => {
            let counts_fit = if a.rest.is_some() {
                general.len() <= special.len()
            } else {
                b.rest.is_none() && general.len() == special.len()
            };
            a.op == b.op
                && counts_fit
                && (a.arg.is_none() || a.arg == b.arg)
                && (a.kind.is_none() || a.kind == b.kind)
                && general.iter().zip(special).all(|(general, special)| subsumes(general, special, bound))
        }
        _ => false,
    }
}

/// Whether a condition of the earlier rule holds wherever the later rule applies.
fn follows(term: &Term, bound: &[Option<&Pattern>], later: &Rule) -> bool {
    let renamed = |slot: usize| bound[slot].and_then(name);
    if later.guard.iter().any(|condition| is_same(term, &condition.term, &renamed)) {
        return true;
    }
    let Term::Is(slot, wanted) = term else { return false };
    let has = |classes: &[Class], op, dtype| classes.iter().any(|class| class.has(op, dtype));
    let pattern_admits = |op: Op, dtype: DType| {
        bound[*slot].into_iter().flat_map(Pattern::layers).all(|shape| match shape {
            Shape::Typed(stated, _) => stated.scalar() == dtype.scalar(),
            Shape::Literal(Literal::Int(_)) => op == Op::Const && dtype.is_int(),
            Shape::Literal(literal) => op == Op::Const && literal.encode(dtype.scalar()).is_some(),
            Shape::Node(node, _) if node.op == Op::Const => op == Op::Const,
            _ => true,
        })
    };
    let guard_admits = |op: Op, dtype: DType| {
        later.guard.iter().all(|condition| match &condition.term {
            Term::Is(other, classes) if Some(*other) == renamed(*slot) => {
                // Only a few ops and lane counts are tried, so a class that names others admits all.
                let is_narrower =
                    |class: &Class| matches!(class, Class::Op(_)) || matches!(class, Class::Dtype(d) if d.is_vector());
                has(classes, op, dtype) || classes.iter().any(is_narrower)
            }
            _ => true,
        })
    };
    let dtypes = Scalar::ALL.iter().flat_map(|&scalar| [1, 3].map(|lanes| DType::from(scalar).with_lanes(lanes)));
    let mut cases = dtypes.flat_map(|dtype| [(Op::Const, dtype), (Op::Invalid, dtype)]);
    cases.all(|(op, dtype)| has(wanted, op, dtype) || !pattern_admits(op, dtype) || !guard_admits(op, dtype))
}

fn is_same(a: &Term, b: &Term, renamed: &impl Fn(usize) -> Option<usize>) -> bool {
    a.parts().into_iter().zip(b.parts()).all(|pair| match pair {
        (Term::Datum(a), Term::Datum(b)) => a == b,
        (Term::Value(a), Term::Value(b))
        | (Term::OneUse(a), Term::OneUse(b))
        | (Term::Multiple(a, _), Term::Multiple(b, _)) => renamed(*a) == Some(*b),
        (Term::Is(a, classes), Term::Is(b, others)) => renamed(*a) == Some(*b) && classes == others,
        (Term::Query(query, a), Term::Query(other, b)) => query == other && a.map(renamed) == b.map(Some),
        (Term::Unary(a, _), Term::Unary(b, _)) => a == b,
        (Term::Binary(a, _), Term::Binary(b, _)) => a == b,
        _ => false,
    })
}
