//! Every op, by dtype and by number of lanes. The kernels have several stores, so they are lowered as they stand.

use super::batch::{Batch, Case, Input};
use super::values::{self, ELEMENTS, Slack};
use crate::uop::{Bounds, DType, Graph, Op, Scalar};

pub(super) fn scalars() -> impl Iterator<Item = Scalar> {
    Scalar::ALL.iter().copied().filter(|&scalar| scalar != Scalar::Void)
}

/// Scalars, an odd vector, and the device's own vectors; four lanes if it has none.
pub(super) fn batches(vector_bytes: u64) -> Vec<Batch> {
    let widths = |scalar: Scalar| {
        // Schedules give fp8 the lanes of the `f32` that it is computed in.
        let bytes = if scalar.is_fp8() { 4 } else { scalar.bytes() };
        let own = (vector_bytes as usize / bytes).min(256) as u16;
        [1, 3, if own > 1 { own } else { 4 }].map(|lanes| DType::from(scalar).with_lanes(lanes))
    };
    scalars().flat_map(widths).flat_map(|dtype| [arithmetic(dtype), movement(dtype)]).collect()
}

/// The loop over all elements, with `x`, `y`, `z` and `gate` loaded at `i`.
fn batch(dtype: DType, cases: Vec<Case>) -> Batch {
    let (scalar, lanes, mask) = (dtype.scalar(), dtype.lanes(), dtype.with_scalar(Scalar::Bool));
    let operand = |name, which| Input::new(name, scalar, values::operand(scalar, which));
    // Runs of both kinds make some vectors all open and some all shut.
    let gates = (0..ELEMENTS).map(|at| [0, 1].get(at / 256).copied().unwrap_or(values::noise(3, at) & 1));
    // Every place comes once, and a few lie outside at each end.
    let places = (0..ELEMENTS).map(|at| (at * 1009 % (ELEMENTS + 64)) as i64 - 32);
    let inputs = vec![
        operand("a", 0),
        operand("b", 1),
        operand("c", 2),
        Input::new("gates", Scalar::Bool, gates.collect()),
        Input::new("places", Scalar::I32, places.map(|place| place as u64).collect()),
    ];
    let opening = format!(
        "for r in {} {{\ni = r * {lanes}\nx = load<{dtype}>(a, i)\ny = load<{dtype}>(b, i)\nz = load<{dtype}>(c, i)\n\
         gate = load<{mask}>(gates, i)\nplace = cast<index>(load<{}>(places, i))",
        ELEMENTS / usize::from(lanes),
        dtype.with_scalar(Scalar::I32),
    );
    Batch { name: dtype.to_string(), inputs, frame: [opening, "}\n".into()], cases, ..Batch::default() }
}

fn statement(name: &str, dtype: Scalar, body: String) -> Case {
    Case { name: name.into(), body, dtype, size: ELEMENTS, slack: Slack::NONE, operands: 0 }
}

fn value(name: &str, dtype: Scalar, operands: usize, value: &str) -> Case {
    Case { operands, ..statement(name, dtype, format!("OUT[i] = {value}")) }
}

/// The type of the op's result, if it is defined on this type.
fn result_of(op: Op, operand: Scalar) -> Option<Scalar> {
    let mut graph = Graph::new();
    let sources = vec![graph.constant(operand.into(), 0); op.lanewise_arity()?];
    let node = graph.apply(op, &sources);
    graph.take_error().ok().map(|()| graph.dtype(node).scalar())
}

fn slack_of(op: Op) -> Slack {
    match op {
        Op::Max => Slack::ZeroSign,
        Op::Exp2 | Op::Log2 | Op::Sin => Slack::Ulps(4),
        Op::Pow => Slack::Ulps(16),
        _ => Slack::NONE,
    }
}

fn arithmetic(dtype: DType) -> Batch {
    let (scalar, mut cases) = (dtype.scalar(), Vec::new());
    for op in Op::all().filter(|&op| op != Op::Where) {
        let (Some(result), Some(arity)) = (result_of(op, scalar), op.lanewise_arity()) else { continue };
        let call = format!("{op}({})", ["x", "y", "z"][..arity].join(", "));
        cases.push(Case { slack: slack_of(op), ..value(op.name(), result, arity, &call) });
    }
    cases.push(value("where", scalar, 2, "where(gate, x, y)"));
    for to in scalars().filter(|&to| to != scalar) {
        cases.push(value(&format!("cast_{to}"), to, 1, &format!("cast<{to}>(x)")));
        if to.bits() == scalar.bits() && to != Scalar::Bool {
            cases.push(value(&format!("bitcast_{to}"), to, 1, &format!("bitcast<{}>(x)", dtype.with_scalar(to))));
        }
    }
    // Constants take other paths through rules and renderers than loaded values do.
    let mut with_constants = |name: &str, text: &str| cases.push(value(name, scalar, 2, text));
    if scalar.is_float() {
        with_constants(
            "constants",
            "where(x < y, where(gate, x, nan), where(y < 0.0, where(gate, x, -inf), x * -0.0))",
        );
        with_constants("lesser", "where(x < y, x, y)");
        with_constants("at_most_6", "where(6.0 < x, 6.0, x)");
        with_constants("plus_zero", "x + 0.0");
    } else if scalar.is_int() {
        let (min, max) = (Bounds::of(scalar).min(), Bounds::of(scalar).max());
        with_constants("constants", &format!("where(gate, x ^ {min}, x + {max})"));
        with_constants("clamp", "where(100 < max(x, 3), 100, max(x, 3))");
        for (op, constant) in [("cdiv", 7), ("cmod", 8), ("floordiv", 8), ("floormod", 7), ("shl", 3), ("shr", 5)] {
            with_constants(&format!("{op}_{constant}"), &format!("{op}(x, {constant})"));
        }
    }
    batch(dtype, cases)
}

fn movement(dtype: DType) -> Batch {
    let (scalar, lanes) = (dtype.scalar(), dtype.lanes());
    let mut cases = vec![
        value("gated_load", scalar, 0, &format!("load<{dtype}>(a, i + 1, gate)")),
        value("skipped_load", scalar, 0, &format!("load<{dtype}>(b, i, gates[i])")),
        value("load_before_start", scalar, 0, &format!("load<{dtype}>(c, i - 5)")),
        value("load_past_end", scalar, 0, &format!("load<{dtype}>(c, i + 5)")),
        value("gather", scalar, 0, "b[place]"),
        statement("gated_store", scalar, "OUT[i if gate] = y".into()),
        statement("skipped_store", scalar, "OUT[i if gates[i]] = y".into()),
        statement("store_past_end", scalar, "OUT[i + 5] = y".into()),
        statement("scatter", scalar, "OUT[place] = y".into()),
    ];
    let mut folds = vec![Op::Max];
    folds.extend(if scalar.is_float() { &[][..] } else { &[Op::Add, Op::Mul] });
    for fold in folds {
        let body =
            format!("k_{fold} = range(3)\nOUT[i] = reduce<{fold}>(load<{dtype}>(b, i + k_{fold} * 7), k_{fold})");
        cases.push(Case { slack: slack_of(fold), ..statement(&format!("reduce_{fold}"), scalar, body) });
        if dtype.is_vector() {
            let across = value(&format!("across_{fold}"), scalar, 0, &format!("across<{fold}>(y)"));
            cases.push(Case { slack: slack_of(fold), ..across });
        }
    }
    if dtype.is_vector() {
        let picked = |source: &str, lane: &dyn Fn(u16) -> u16| {
            let lanes: Vec<String> = (0..lanes).map(|position| lane(position).to_string()).collect();
            format!("pick<lanes {}>({source})", lanes.join(" "))
        };
        cases.extend([
            value("splat", scalar, 0, &format!("splat<{dtype}>(b[i])")),
            value("reverse", scalar, 0, &picked("y", &|lane| lanes - 1 - lane)),
            value("even_lanes", scalar, 0, &picked("concat(y, z)", &|lane| lane * 2)),
            value("interleave", scalar, 0, &picked("concat(y, z)", &|lane| lane / 2 + lane % 2 * lanes)),
            value("concat", scalar, 0, &format!("concat(pick<lanes 1..{lanes}>(y), pick<lanes 0>(z))")),
        ]);
        cases.extend(scalar.is_int().then(|| value("iota", scalar, 0, &format!("y + iota<{dtype}>()"))));
    }
    if scalar.bytes() > 1 {
        let body = format!("OUT[i * {}] = bitcast<u8x{}>(y)", scalar.bytes(), dtype.bytes());
        cases.push(Case { size: ELEMENTS * scalar.bytes(), ..statement("to_bytes", Scalar::U8, body) });
    }
    batch(dtype, cases)
}
