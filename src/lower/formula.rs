//! Expressions from `formulas`, for ops that a target lacks.

use std::sync::{LazyLock, OnceLock};

use crate::error::Result;
use crate::rewrite::{Helpers, PatternMatcher};
use crate::uop::{Graph, Id, IdMap, Op, Sources};

/// An expression in the scalar variables `x` and, if it has two, `y`. It is read when it is first used.
pub(super) struct Formula {
    name: &'static str,
    parts: Vec<&'static str>,
    parsed: OnceLock<Result<(Vec<Id>, Graph)>>,
}

impl Formula {
    pub fn new(name: &'static str, parts: &[&'static str]) -> Self {
        Self { name, parts: parts.into(), parsed: OnceLock::new() }
    }

    /// The formula on each lane of the arguments.
    pub fn apply(&self, graph: &mut Graph, arguments: &[Id]) -> Id {
        let parse = || Graph::parse(self.name, &self.parts.concat()).map(|(own, root)| (own.postorder(root), own));
        let (order, own) = match self.parsed.get_or_init(parse) {
            Ok(parsed) => parsed,
            Err(error) => return graph.fail(error.clone()),
        };
        let (lanes, mut new, mut last) = (graph.dtype(arguments[0]).lanes(), IdMap::<Id>::default(), arguments[0]);
        for &id in order {
            let sources: Sources = own.sources(id).iter().map(|source| new[source]).collect();
            last = match own.op(id) {
                Op::Var => arguments[usize::from(own.name(id) == Some("y"))],
                op => graph.node(op, own.dtype(id).with_lanes(lanes), &sources, own.arg(id).clone()),
            };
            new.insert(id, last);
        }
        last
    }
}

/// Rules for the `decompose` stage of a target with no mathematical library: `pow`, and `exp2`, `log2` and `sin` on `f64`.
pub fn library_rules() -> Result<PatternMatcher> {
    static RULES: LazyLock<Result<PatternMatcher>> = LazyLock::new(|| {
        let (exp2, log2) = (include_str!("formulas/exp2_f64.uop"), include_str!("formulas/log2_f64.uop"));
        let exponent = "high = fma(logarithm, y, 0.0)\nlow = fma(logarithm, y, -high) + residue * y\n";
        let pow = include_str!("formulas/pow_f64.uop");
        let formulas: [(&str, &[&str]); 4] = [
            ("exp2_formula", &["var x: f64\nhigh = x\nlow = f64(0.0)\n", exp2, "power\n"]),
            ("log2_formula", &["var x: f64\n", log2, "where(x < 0.0, nan, logarithm)\n"]),
            ("pow_formula", &["var x: f64\nvar y: f64\n", log2, exponent, exp2, pow]),
            ("sin_formula", &[include_str!("formulas/sin_f64.uop")]),
        ];
        let mut helpers = Helpers::new();
        for (name, parts) in formulas {
            let formula = Formula::new(name, parts);
            helpers = helpers.with_function(name, move |found, nodes| Some(formula.apply(found.graph, nodes)));
        }
        PatternMatcher::parse_with("library.rules", include_str!("rules/library.rules"), helpers)
    });
    RULES.clone()
}
