//! One typing of a rule as an SMT-LIB script, whose solutions are its counterexamples.

use std::fmt::Write;
use std::time::Duration;

use hashbrown::HashMap;

use super::arrays::{self, Arrays};
use super::inputs::Input;
use super::solver::{Answer, Solver};
use crate::rewrite::instance::Instance;
use crate::uop::{Arg, DType, Graph, Id, IdMap, Op, Scalar, scalar};

/// How integers are encoded. Both know of wrap-around.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Theory {
    BitVectors,
    Integers,
}

/// How floats are encoded.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Floats {
    /// As IEEE floats, but of products, quotients and rounding casts only their symmetries are known. That is far
    /// easier for z3, and what it proves is true; a solution may be none.
    Sketched,
    Exact,
    Reals,
}

/// The value of one lane.
#[derive(Clone)]
pub(super) struct Lane {
    pub term: String,
    /// The bits of a float, where they are known; a NaN has no others.
    pub bits: Option<String>,
    /// An integer that is right only modulo its width.
    pub may_wrap: bool,
}

impl From<String> for Lane {
    fn from(term: String) -> Self {
        Self { term, bits: None, may_wrap: false }
    }
}

/// Wherever one of its methods gives `None`, the theory cannot express the rule.
pub(super) struct Problem {
    pub script: String,
    pub theory: Theory,
    pub floats: Floats,
    pub lanes: IdMap<Vec<Lane>>,
    /// The least and greatest value that the compiler knows for a node.
    pub bounds: IdMap<[String; 2]>,
    /// Whether a leaf is a constant.
    pub constants: IdMap<String>,
    /// For each float `max`, whether it compares two zeros, of which it may give either.
    pub ties: Vec<String>,
    /// Facts of which one holds, to be asked about one by one. Each makes a division linear.
    pub cases: Vec<String>,
    pub arrays: Arrays,
    /// When a term has a real value, for each that may have none.
    defined: HashMap<String, String>,
    /// What has been named, by its definition.
    known: HashMap<String, String>,
}

impl Problem {
    /// Asks for inputs on which `result` differs from each of `readings`, which are forms of the instance's pattern.
    pub fn new(
        instance: &Instance,
        readings: &[Id],
        result: Id,
        (theory, floats): (Theory, Floats),
        are_accesses_guarded: bool,
    ) -> Option<Self> {
        let (script, lanes, bounds, constants, ties, cases, arrays, defined, known) = Default::default();
        let over_reals = floats == Floats::Reals;
        let mut problem =
            Self { script, theory, floats, lanes, bounds, constants, ties, cases, arrays, defined, known };
        let Instance { graph, meanings, .. } = instance;
        let has_memory = !instance.params.is_empty();
        (!has_memory || readings.iter().chain([&result]).all(|&root| arrays::has_plain_order(graph, root)))
            .then_some(())?;
        for var in
            instance.leaves.iter().map(|leaf| leaf.var).chain(instance.computed.iter().map(|computed| computed.1))
        {
            let lanes = (0..graph.dtype(var).lanes()).map(|_| problem.unknown(graph.dtype(var).scalar())).collect();
            problem.lanes.insert(var, lanes);
        }
        let mut lanes = std::mem::take(&mut problem.lanes);
        // The guard asks about the pattern's own nodes.
        problem.expression(graph, meanings, instance.root, &mut lanes)?;
        if are_accesses_guarded {
            problem.assume_guards();
        }
        let readings = readings.iter().map(|&reading| problem.observed(instance, reading, &mut lanes));
        let readings: Vec<Vec<(Scalar, Lane)>> = readings.collect::<Option<_>>()?;
        let ties = problem.ties.join(" ");
        let after = problem.observed(instance, result, &mut lanes)?;
        for &(_, node) in &instance.evaluated {
            problem.expression(graph, meanings, node, &mut lanes)?;
        }
        problem.lanes = lanes;
        problem.assume_guard(instance)?;
        let mut agreements = String::new();
        for (lane, &(kind, ref after)) in after.iter().enumerate() {
            agreements += " (or false";
            for before in readings.iter().map(|reading| &reading[lane].1) {
                let (a, b) = (problem.settled(before, kind), problem.settled(after, kind));
                let either_zero = if kind.is_float() && !over_reals {
                    format!("(and (or false {ties}) (fp.eq {a} {b}))")
                } else {
                    "false".into()
                };
                let equal = format!("(or (= {} {}) (= {a} {b}) {either_zero})", before.term, after.term);
                let (had_value, has_value) = (problem.has_value(before), problem.has_value(after));
                write!(agreements, " (=> {had_value} (and {has_value} {equal}))").ok()?;
            }
            agreements += ")";
        }
        problem.assume(&format!("(not (and true{agreements}))"));
        Some(problem)
    }

    /// The lanes of a value, or what can be seen of a memory or a statement.
    fn observed(&mut self, instance: &Instance, root: Id, lanes: &mut IdMap<Vec<Lane>>) -> Option<Vec<(Scalar, Lane)>> {
        let (graph, own) = (&instance.graph, self.expression(&instance.graph, &instance.meanings, root, lanes)?);
        if graph.op(root).is_memory() || graph.dtype(root) == DType::VOID {
            return self.seen(instance, root);
        }
        Some(own.into_iter().map(|lane| (graph.dtype(root).scalar(), lane)).collect())
    }

    /// The answer to the first case that may have a solution.
    pub fn solve(&self, solver: &mut Solver, timeout: Duration) -> Answer {
        let none = format!("(not (or false {}))", self.cases.join(" "));
        let scripts = self.cases.iter().chain([&none]).map(|case| format!("{}(assert {case})\n", self.script));
        let mut answers = scripts.map(|script| solver.check(&script, self.tactic(), timeout));
        answers.find(|&answer| answer != Answer::Unsat).unwrap_or(Answer::Unsat)
    }

    /// z3's default for nonlinear integers tries bit-blasting first, and overruns its time-out there.
    fn tactic(&self) -> &'static str {
        match self.theory {
            Theory::Integers => "(then (using-params simplify :som true) propagate-values solve-eqs smt)",
            Theory::BitVectors if self.script.contains("to_fp") || self.script.contains("FloatingPoint") => {
                "(then simplify propagate-values solve-eqs fpa2bv simplify ackermannize_bv bit-blast smt)"
            }
            Theory::BitVectors => "(then simplify propagate-values solve-eqs smt)",
        }
    }

    pub fn over_reals(&self) -> bool {
        self.floats == Floats::Reals
    }

    /// When the lane has a value. Over the reals, a division by zero and the like have none.
    fn has_value(&self, lane: &Lane) -> &str {
        self.defined.get(&lane.term).map_or("true", String::as_str)
    }

    pub fn assume(&mut self, fact: &str) {
        let _ = writeln!(self.script, "(assert {fact})");
    }

    /// A new constant of this sort.
    pub fn declare(&mut self, sort: &str) -> String {
        let name = format!("t{}", self.script.len());
        let _ = writeln!(self.script, "(declare-const {name} {sort})");
        name
    }

    /// What `make` gives the first time that this key is asked for.
    pub fn once(&mut self, key: String, make: impl FnOnce(&mut Self) -> String) -> String {
        if let Some(name) = self.known.get(&key) {
            return name.clone();
        }
        let name = make(self);
        self.known.insert(key, name.clone());
        name
    }

    /// A short name for a term.
    pub fn define(&mut self, sort: &str, term: String) -> String {
        self.once(term.clone(), |problem| {
            let name = format!("t{}", problem.script.len());
            let _ = writeln!(problem.script, "(define-fun {name} () {sort} {term})");
            name
        })
    }

    pub fn sort(&self, kind: Scalar) -> String {
        match self.theory {
            _ if kind == Scalar::Bool => "Bool".into(),
            _ if kind.is_float() && self.over_reals() => "Real".into(),
            _ if kind.is_float() => format!("(_ FloatingPoint {})", super::floats::format(kind)),
            Theory::BitVectors => format!("(_ BitVec {})", kind.bits()),
            Theory::Integers => "Int".into(),
        }
    }

    /// Any value of the type.
    pub fn unknown(&mut self, kind: Scalar) -> Lane {
        if kind.is_float() && !self.over_reals() {
            let bits = self.declare(&format!("(_ BitVec {})", kind.bits()));
            return super::floats::from_bits(kind, bits);
        }
        let name = self.declare(&self.sort(kind));
        if kind.is_int() && self.theory == Theory::Integers {
            self.assume(&super::integers::in_range(kind, &name));
        }
        name.into()
    }

    pub fn constant(&self, kind: Scalar, lane: u64) -> Option<Lane> {
        let value = scalar::to_int(kind, lane);
        Some(match self.theory {
            _ if kind == Scalar::Bool => (lane != 0).to_string().into(),
            _ if kind.is_float() && self.over_reals() => super::floats::real(scalar::to_float(kind, lane))?.into(),
            _ if kind.is_float() => super::floats::from_bits(kind, super::bit_vectors::constant(value, kind.bits())),
            Theory::BitVectors => super::bit_vectors::constant(value, kind.bits()).into(),
            Theory::Integers => super::integers::constant(value).into(),
        })
    }

    /// The lanes of `root`, given those of its variables.
    fn expression(
        &mut self,
        graph: &Graph,
        meanings: &IdMap<Id>,
        root: Id,
        lanes: &mut IdMap<Vec<Lane>>,
    ) -> Option<Vec<Lane>> {
        for id in graph.postorder(root) {
            if !lanes.contains_key(&id) {
                let value = match meanings.get(&id) {
                    Some(&meaning) => {
                        arrays::has_plain_order(graph, meaning).then_some(())?;
                        let value = self.expression(graph, meanings, meaning, lanes)?;
                        self.arrays.stand_for(id, meaning);
                        value
                    }
                    None => {
                        let sources: Vec<&[Lane]> = graph.sources(id).iter().map(|source| &lanes[source][..]).collect();
                        self.node(graph, id, &sources)?
                    }
                };
                lanes.insert(id, value);
            }
        }
        lanes.get(&root).cloned()
    }

    fn node(&mut self, graph: &Graph, id: Id, sources: &[&[Lane]]) -> Option<Vec<Lane>> {
        let (kind, count) = (graph.dtype(id).scalar(), usize::from(graph.dtype(id).lanes()));
        let operand = graph.sources(id).last().map_or(DType::VOID, |&source| graph.dtype(source)).scalar();
        match (graph.op(id), graph.arg(id)) {
            (Op::Const, Arg::Bits(bits)) => Some(vec![self.constant(kind, *bits)?; count]),
            (Op::Iota, _) => (0..count).map(|lane| self.constant(kind, scalar::wrap(kind, lane as u64))).collect(),
            (Op::Splat, _) => Some(vec![sources[0][0].clone(); count]),
            (Op::Param | Op::After | Op::Load | Op::Store | Op::Group, _) => self.memory_node(graph, id, sources),
            (Op::Concat, _) => Some(sources.concat()),
            (Op::Bitcast, _) => self.bitcast(operand, kind, sources[0]),
            (Op::Pick, Arg::Lanes(picked)) => {
                Some(picked.iter().map(|&lane| sources[0][usize::from(lane)].clone()).collect())
            }
            (Op::Across, Arg::Fold(fold)) => {
                let fold_in = |total: Lane, lane: &Lane| self.lane(*fold, kind, kind, &[&total, lane]);
                Some(vec![sources[0][1..].iter().try_fold(sources[0][0].clone(), fold_in)?])
            }
            (Op::Custom, Arg::Custom(decl)) => {
                let meaning = decl.meaning.as_ref()?;
                let mut lanes =
                    meaning.operands.iter().zip(sources).map(|(&var, lanes)| (var, lanes.to_vec())).collect();
                self.expression(&meaning.graph, &IdMap::default(), meaning.result, &mut lanes)
            }
            (op, _) => {
                op.lanewise_arity()?;
                let across = |lane: usize| sources.iter().map(|source| &source[lane]).collect::<Vec<_>>();
                (0..count).map(|lane| self.lane(op, kind, operand, &across(lane))).collect()
            }
        }
    }

    pub fn lane(&mut self, op: Op, kind: Scalar, operand: Scalar, sources: &[&Lane]) -> Option<Lane> {
        let term = |position: usize| sources.get(position).map_or("", |lane| &lane.term);
        let (a, b, c) = (term(0), term(1), term(2));
        let lane = match op {
            Op::Cast if kind == operand => return Some(sources[0].clone()),
            Op::Where => Lane {
                term: format!("(ite {a} {b} {c})"),
                bits: sources[1].bits.as_ref().zip(sources[2].bits.as_ref()).map(|(b, c)| format!("(ite {a} {b} {c})")),
                may_wrap: sources[1].may_wrap || sources[2].may_wrap,
            },
            Op::Cast if operand == Scalar::Bool => {
                let [one, zero] = [1, 0].map(|value| self.constant(kind, scalar::from_int(kind, value)));
                format!("(ite {a} {} {})", one?.term, zero?.term).into()
            }
            Op::Cast if kind == Scalar::Bool => {
                return self.lane(Op::Ne, kind, operand, &[sources[0], &self.constant(operand, 0)?]);
            }
            Op::Add | Op::Or | Op::Max if operand == Scalar::Bool => format!("(or {a} {b})").into(),
            Op::Mul | Op::And if operand == Scalar::Bool => format!("(and {a} {b})").into(),
            Op::Xor | Op::Ne if operand == Scalar::Bool => format!("(xor {a} {b})").into(),
            Op::Eq if operand == Scalar::Bool => format!("(= {a} {b})").into(),
            Op::Lt if operand == Scalar::Bool => format!("(and (not {a}) {b})").into(),
            _ if (kind.is_float() || operand.is_float()) && self.over_reals() => {
                self.real_op(op, kind, operand, sources)?.into()
            }
            _ if kind.is_float() || operand.is_float() => self.float_op(op, kind, operand, sources)?,
            _ if self.theory == Theory::Integers => self.integer_op(op, operand, sources)?,
            _ => super::bit_vectors::op(op, kind, operand, a, b)?.into(),
        };
        let lane = Lane { term: self.define(&self.sort(kind), lane.term), ..lane };
        if self.over_reals() {
            let each: Vec<&str> = sources.iter().map(|source| self.has_value(source)).collect();
            let defined = match each[..] {
                [condition, first, second] if op == Op::Where => {
                    format!("(and {condition} (ite {a} {first} {second}))")
                }
                _ => format!("(and {} {})", each.join(" "), super::floats::domain(op, a, b)),
            };
            let defined = self.define("Bool", defined);
            self.defined.insert(lane.term.clone(), defined);
        }
        Some(lane)
    }

    /// The inputs of the solution that the solver has found.
    pub fn model(&self, instance: &Instance, solver: &mut Solver) -> Option<Vec<Input>> {
        let input = |leaf: &crate::rewrite::instance::Leaf| {
            let kind = instance.graph.dtype(leaf.var).scalar();
            let mut read = |term: &str, kind| parse_value(kind, &solver.value(term)?);
            let lanes = self.lanes[&leaf.var].iter().map(|lane| read(lane.bits.as_ref().unwrap_or(&lane.term), kind));
            let lanes = lanes.collect::<Option<_>>()?;
            let is_const = self.constants.get(&leaf.var).map_or(Some(0), |flag| read(flag, Scalar::Bool))? != 0;
            let mut end = |term: &String| i64::try_from(scalar::to_int(kind, read(term, kind)?)).ok();
            let range = self.bounds.get(&leaf.var).and_then(|[min, max]| end(min).zip(end(max)));
            Some(Input { lanes, range, is_const: is_const || leaf.is_const })
        };
        instance.leaves.iter().map(input).collect()
    }
}

/// A value as z3 prints it: `true`, `#x1f`, `#b1`, `(- 5)`, `(/ 1.0 3.0)`.
pub(super) fn parse_value(kind: Scalar, text: &str) -> Option<u64> {
    if let Some((radix, digits)) =
        [(16, "#x"), (2, "#b")].into_iter().find_map(|(radix, tag)| Some((radix, text.strip_prefix(tag)?)))
    {
        return u64::from_str_radix(digits, radix).ok().map(|bits| scalar::wrap(kind, bits));
    }
    let sign = if text.contains('-') { -1 } else { 1 };
    let numbers: Vec<&str> = text.split(['(', ')', ' ', '-', '/']).filter(|part| !part.is_empty()).collect();
    let real = |text: &str| text.parse::<f64>().ok();
    match numbers[..] {
        [truth @ ("true" | "false")] => Some((truth == "true").into()),
        [whole] if kind.is_int() => Some(scalar::from_int(kind, sign * whole.parse::<i128>().ok()?)),
        [whole] => Some(scalar::from_float(kind, sign as f64 * real(whole)?)),
        [above, below] => Some(scalar::from_float(kind, sign as f64 * real(above)? / real(below)?)),
        _ => None,
    }
}
