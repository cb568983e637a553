//! The values on which a rule is tried: at the edges of their types, around the rule's constants, and near one another.

use crate::rewrite::guard::{Class, Datum, Facts, Query, Term};
use crate::rewrite::instance::{Instance, Leaf};
use crate::rewrite::sample::Random;
use crate::uop::{Arg, Bounds, DType, Graph, Id, Op, Scalar, scalar};

/// The value of a leaf, and what the compiler knows of it.
#[derive(Clone)]
pub(super) struct Input {
    pub lanes: Vec<u64>,
    pub range: Option<(i64, i64)>,
    pub is_const: bool,
}

/// Which floats are drawn. Where rounding may differ they have few digits, so that it cannot pass for a fault.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum FloatValues {
    Any,
    Short,
    ShortAndFinite,
}

/// A leaf, and what a guard or a closure can ask of it.
#[derive(Clone, Copy)]
pub(super) struct Unknown {
    pub dtype: DType,
    is_const: bool,
    value_is_asked: bool,
    bounds_are_asked: bool,
}

impl Unknown {
    /// These lanes, with all that the rule can use known of them.
    pub fn exactly(self, lanes: Vec<u64>) -> Input {
        let range = hull(self.dtype.scalar(), &lanes).filter(|_| self.bounds_are_asked);
        Input { lanes, range, is_const: self.is_const || self.value_is_asked }
    }
}

pub(super) struct Inputs {
    pub unknowns: Vec<Unknown>,
    /// The numbers in the rule.
    pub constants: Vec<Datum>,
    floats: FloatValues,
    random: Random,
    /// Whether all leaves of this draw come from a few values, so that several meet at a zero.
    is_crowded: bool,
}

fn datum(kind: Scalar, lane: u64) -> Datum {
    if kind.is_float() { Datum::Float(scalar::to_float(kind, lane)) } else { Datum::Int(scalar::to_int(kind, lane)) }
}

/// The constants of a graph, and those in the meanings of its declared ops.
fn constants_of(graph: &Graph) -> Vec<Datum> {
    let nodes = |graph: &Graph| (0..graph.len()).map(Id::from_index);
    let meanings = nodes(graph).filter_map(|id| match graph.arg(id) {
        Arg::Custom(decl) => Some(&decl.meaning.as_ref()?.graph),
        _ => None,
    });
    let constants = |graph: &Graph| -> Vec<Datum> {
        nodes(graph).filter_map(|id| Some(datum(graph.dtype(id).scalar(), graph.const_bits(id)?))).collect()
    };
    meanings.chain([graph]).flat_map(constants).collect()
}

impl Inputs {
    pub fn new(instance: &Instance, floats: FloatValues) -> Self {
        let terms: Vec<&Term> = instance.rule.terms().collect();
        // Of a constant, all is known that these can ask.
        let asks_anything = |term: &&Term| match term {
            Term::Query(query, _) => {
                matches!(query, Query::KnownZero | Query::KnownOne | Query::FloatMin | Query::FloatMax)
            }
            _ => matches!(term, Term::Predicate(..) | Term::Multiple(..) | Term::Eval(_)),
        };
        let asks_all = !instance.rule.is_text() || terms.iter().any(asks_anything);
        let unknown = |leaf: &Leaf| Unknown {
            dtype: instance.graph.dtype(leaf.var),
            is_const: leaf.is_const,
            value_is_asked: asks_all
                || terms.iter().any(|term| match term {
                    Term::Value(slot) => instance.node(*slot) == leaf.var,
                    Term::Is(slot, classes) => {
                        instance.node(*slot) == leaf.var && classes.contains(&Class::Op(Op::Const))
                    }
                    _ => false,
                }),
            bounds_are_asked: asks_all
                || terms.iter().any(|term| matches!(term, Term::Query(Query::Min | Query::Max, _))),
        };
        let mut constants = constants_of(&instance.graph);
        constants.extend(terms.iter().filter(|term| term.is_static()).filter_map(|term| term.evaluate(instance)));
        constants.retain(|constant| constant.float().is_some_and(f64::is_finite));
        Self {
            unknowns: instance.leaves.iter().map(unknown).collect(),
            constants,
            floats,
            random: Random(1),
            is_crowded: false,
        }
    }

    /// A value for each leaf.
    pub fn draw(&mut self) -> Vec<Input> {
        let (mut inputs, mut earlier) = (Vec::new(), Vec::new());
        self.is_crowded = self.floats == FloatValues::Any && self.random.below(8) == 0;
        for position in 0..self.unknowns.len() {
            let input = self.input(self.unknowns[position], &earlier);
            earlier.push(datum(self.unknowns[position].dtype.scalar(), input.lanes[0]));
            inputs.push(input);
        }
        inputs
    }

    fn input(&mut self, unknown: Unknown, earlier: &[Datum]) -> Input {
        let (kind, count) = (unknown.dtype.scalar(), usize::from(unknown.dtype.lanes()));
        let is_const = unknown.is_const || unknown.value_is_asked && self.random.below(3) > 0;
        // Many lanes of independent values would never all meet a guard.
        let different = if is_const { 1 } else { count.min([1, 2, count, count][self.random.below(4)]) };
        let values: Vec<u64> = (0..different).map(|_| self.lane(kind, earlier)).collect();
        let random = &mut self.random;
        let lanes =
            if different == count { values } else { (0..count).map(|_| values[random.below(different)]).collect() };
        let range = hull(kind, &lanes).filter(|_| unknown.bounds_are_asked).map(|(min, max)| {
            let all = Bounds::of(kind);
            let lower = random.within(Bounds::new(all.min(), min.into())) as i64;
            let upper = random.within(Bounds::new(max.into(), all.max().min(i64::MAX.into()))) as i64;
            (if random.below(4) == 0 { lower } else { min }, if random.below(4) == 0 { upper } else { max })
        });
        Input { lanes, range, is_const }
    }

    fn lane(&mut self, kind: Scalar, earlier: &[Datum]) -> u64 {
        if self.is_crowded {
            let value = [0.0, -0.0, 1.0, -1.0, f64::NAN][self.random.below(5)];
            return if kind.is_float() {
                scalar::from_float(kind, value)
            } else {
                scalar::from_int(kind, value as i128)
            };
        }
        let centres = match self.random.below(8) {
            0 | 1 => &self.constants[..],
            2 => earlier,
            _ => &[],
        };
        let random = &mut self.random;
        let centre = (!centres.is_empty() && kind != Scalar::Bool).then(|| centres[random.below(centres.len())]);
        if !kind.is_float() || self.floats == FloatValues::Any {
            return centre.map(|centre| around(kind, centre, random)).unwrap_or_else(|| random.edge(kind));
        }
        let fitting = centre.and_then(Datum::float).map(|centre| scalar::from_float(kind, centre));
        fitting.filter(|&lane| scalar::to_float(kind, lane).is_finite()).unwrap_or_else(|| {
            let steps = if kind.bits() > 16 && self.floats == FloatValues::Short { 256 } else { 4 };
            let value = match random.below(8) {
                0 if self.floats == FloatValues::Short => {
                    [f64::INFINITY, f64::NEG_INFINITY, f64::NAN, 0.0][random.below(4)]
                }
                _ => random.below(8 * steps + 1) as f64 / steps as f64 - 4.0,
            };
            scalar::from_float(kind, value)
        })
    }
}

/// A lane at or beside a number, or beside its negative.
fn around(kind: Scalar, centre: Datum, random: &mut Random) -> u64 {
    let sign = if random.below(8) == 0 { -1 } else { 1 };
    let step = [0, 0, 0, 1, -1, 1, -1, 2, -2, 3, -3][random.below(11)];
    match (centre, centre.float().unwrap_or(0.0)) {
        (Datum::Int(value), _) if !kind.is_float() => {
            scalar::from_int(kind, value.wrapping_mul(sign).wrapping_add(step))
        }
        (_, value) if kind.is_float() && random.below(2) == 0 => {
            at_rank(kind, rank(kind, scalar::from_float(kind, value * sign as f64)) + step)
        }
        (_, value) => {
            scalar::from_float(kind, value * sign as f64 + step as f64 * if kind.is_float() { 0.25 } else { 1.0 })
        }
    }
}

/// The ranks of the least and the greatest number of a type.
pub(super) fn rank_limits(kind: Scalar) -> [i128; 2] {
    if kind.is_float() {
        [f64::NEG_INFINITY, f64::INFINITY].map(|end| rank(kind, scalar::from_float(kind, end)))
    } else {
        [Bounds::of(kind).min(), Bounds::of(kind).max()]
    }
}

/// A lane's place among the values of its type in order: neighbours differ by 1.
pub(super) fn rank(kind: Scalar, lane: u64) -> i128 {
    let sign = 1 << (kind.bits() - 1);
    if kind.is_float() && lane & sign != 0 { -1 - i128::from(lane ^ sign) } else { scalar::to_int(kind, lane) }
}

/// The lane of this rank, or else of the nearest limit.
pub(super) fn at_rank(kind: Scalar, rank: i128) -> u64 {
    let [least, greatest] = rank_limits(kind);
    match rank.clamp(least, greatest) {
        rank if rank < 0 && kind.is_float() => (-1 - rank) as u64 | 1 << (kind.bits() - 1),
        rank => rank as u64,
    }
}

/// The least and greatest of integer lanes, if a variable can have that range.
fn hull(kind: Scalar, lanes: &[u64]) -> Option<(i64, i64)> {
    let values = lanes.iter().map(|&lane| scalar::to_int(kind, lane)).filter(|_| !kind.is_float());
    values.clone().min()?.try_into().ok().zip(values.max()?.try_into().ok())
}
