//! The functions that PTX lacks, as formulas in ops that it has.

use std::sync::LazyLock;

use crate::error::Result;
use crate::rewrite::{Helpers, PatternMatcher};
use crate::uop::{Graph, Id, IdMap, Op, Sources};

const EXP2: &str = include_str!("formulas/exp2.uop");
const LOG2: &str = include_str!("formulas/log2.uop");
const POW: &str = include_str!("formulas/pow.uop");
const SIN: &str = include_str!("formulas/sin.uop");

/// A formula in `x` and `y` on each lane of the arguments.
fn applied(graph: &mut Graph, (formula, root): &(Graph, Id), arguments: &[Id]) -> Id {
    let (lanes, mut new) = (graph.dtype(arguments[0]).lanes(), IdMap::<Id>::default());
    for id in formula.postorder(*root) {
        let sources: Sources = formula.sources(id).iter().map(|source| new[source]).collect();
        let node = match formula.op(id) {
            Op::Var => arguments[usize::from(formula.name(id) == Some("y"))],
            op => graph.node(op, formula.dtype(id).with_lanes(lanes), &sources, formula.arg(id).clone()),
        };
        new.insert(id, node);
    }
    new[root]
}

pub(super) fn rules() -> Result<PatternMatcher> {
    static RULES: LazyLock<Result<PatternMatcher>> = LazyLock::new(|| {
        let exponent = "high = fma(logarithm, y, 0.0)\nlow = fma(logarithm, y, -high) + residue * y\n";
        let formulas: [(&str, &[&str]); 4] = [
            ("exp2_formula", &["var x: f64\nhigh = x\nlow = f64(0.0)\n", EXP2, "power\n"]),
            ("log2_formula", &["var x: f64\n", LOG2, "where(x < 0.0, nan, logarithm)\n"]),
            ("pow_formula", &["var x: f64\nvar y: f64\n", LOG2, exponent, EXP2, POW]),
            ("sin_formula", &[SIN]),
        ];
        let mut helpers = Helpers::new();
        for (name, parts) in formulas {
            let formula = Graph::parse(name, &parts.concat())?;
            helpers = helpers.with_function(name, move |found, nodes| Some(applied(found.graph, &formula, nodes)));
        }
        PatternMatcher::parse_with("cuda/math.rules", include_str!("math.rules"), helpers)
    });
    RULES.clone()
}
