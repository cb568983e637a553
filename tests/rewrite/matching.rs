//! Patterns, guards, results and drivers.

use uopc::rewrite::{Helpers, Match, PatternMatcher};
use uopc::uop::{Graph, Op};

use crate::support::{Trial, tests};
use crate::{expression, rewritten, rules};

pub fn all() -> Vec<Trial> {
    tests![
        each_construct_matches_what_it_says,
        the_first_rule_that_applies_wins,
        closures_get_bindings_and_context,
        text_rules_call_rust_and_declared_ops,
        drivers_differ_in_order,
        a_listed_range_stays_a_range,
        a_small_rewrite_in_a_large_graph,
        a_long_chain_needs_no_stack,
    ]
}

fn each_construct_matches_what_it_says() {
    for (rule, input, output) in [
        ("p * 2 => p << 1", "2 * a", "a << 1"),
        ("mul(p, 2) => p << 1", "2 * a", "2 * a"),
        ("max(p, 0) => p", "max(0, a)", "a"),
        ("p - p => 0", "(a - a) + (a - b)", "0 + (a - b)"),
        ("p + 0 || p * 1 => p", "(a + 0) * 1", "a"),
        ("(p + 0 || p - 0) * 3 => p", "3 * (a - 0)", "a"),
        ("p + 0 => p", "x + 0", "x + 0.0"),
        ("p + 0.0 => p", "(x + -0.0) + 0.0", "x + -0.0"),
        ("p & -1 => p", "u & 255", "u"),
        ("f32(p) * 2.0 => p + p", "v * 2", "v + v"),
        ("f32x8(p) * 2.0 => p + p", "v * 2", "v * 2.0"),
        ("p * 2.0 => p + p if p: scalar", "v * 2", "v * 2.0"),
        ("-(inner @ (_ % _)) => inner", "-(a % b)", "a % b"),
        ("p * const(k) => p << const(log2(k)) if is_pow2(k)", "a * 8 + a * 6 + a * b", "(a << 3) + a * 6 + a * b"),
        ("p + k => p - const(k * 100)", "(u + 2) ^ (u + 3)", "(u - 200) ^ (u + 3)"),
        ("p + k => p - const(4 - k)", "(u + 3) ^ (u + 5)", "(u - 1) ^ (u + 5)"),
        ("cast<f16>(const(k)) => const(k)", "cast<f16>(f32(1e9)) + cast<f16>(f32(2))", "cast<f16>(1000000000.0) + 2.0"),
        ("p % q => p if min(p) >= 0 && max(p) < min(q)", "i % j + j % i", "i + j % i"),
        ("p % q => p if !(p: var|const)", "(i + 1) % j + i % j", "i + 1 + i % j"),
        ("cast(p) => cast(-p) if dtype(p) == f32, !(p: neg)", "cast<i8>(x)", "cast<i8>(-x)"),
        ("cast<p>(p) => p", "cast<i32>(a) + cast<i32>(u)", "a + cast<i32>(u)"),
        ("concat(p, p, rest...) => concat(p, -p, rest...)", "concat(x, x, y, y)", "concat(x, -x, y, y)"),
        ("across<max>(p) => p[0..1]", "across<max>(v) + across<add>(v)", "v[0..1] + across<add>(v)"),
        ("range<unroll>(_) => 0", "range<unroll>(4) + range(4)", "0 + r1"),
        (
            "reduce<add>(p, r) => p if !depends(p, r)",
            "r = range(1) \n reduce<add>(n, r) + reduce<add>(r, r)",
            "n + reduce<add>(r0, r0)",
        ),
    ] {
        assert_eq!(rewritten(&rules(&format!("rule test: {rule}")), input).unwrap(), output, "{rule}");
    }
}

fn the_first_rule_that_applies_wins() {
    let (special, general) = (rules("rule special: -(p + 1) => p"), rules("rule general: -p => p"));
    assert_eq!(rewritten(&(&special + &general), "-(a + 1)").unwrap(), "a");
    assert_eq!(rewritten(&(&general + &special), "-(a + 1)").unwrap(), "a + 1");
    let without = (general + special).filter(|rule| rule.name() != "general");
    assert_eq!(rewritten(&without, "-(a + 1)").unwrap(), "a");
}

fn closures_get_bindings_and_context() {
    let count_parts = |found: &mut Match<Vec<usize>>| {
        found.context.push(found.all("parts").len());
        Some(found.root())
    };
    let line = line!() + 2;
    let matcher = PatternMatcher::default();
    let matcher = matcher.with_rule("count", "concat(_, parts...)", count_parts).unwrap();
    let matcher = matcher.with_rule("pick", "-p || sqrt(q)", |found| found.find("q")).unwrap();
    let ((mut graph, root), mut counts) = (expression("concat(-x, sqrt(y), y)"), Vec::new());
    let result = matcher.bottom_up(&mut graph, root, &mut counts, &mut ()).unwrap();
    assert_eq!((graph.brief(result).to_string().as_str(), &counts[..]), ("concat(-x, y, y)", &[2][..]));
    assert_eq!(matcher.rule("count").map(|rule| (rule.file(), rule.line())), Ok((file!(), line)));
}

fn text_rules_call_rust_and_declared_ops() {
    let declared = rules("op half(p: i32) -> i32 \"half({0})\" { p >> 1 } \n rule into: p >> 1 => half(p)");
    let helpers = Helpers::new()
        .with_ops(declared.declared_ops().iter().cloned())
        .with_predicate("is_var", |graph, (), nodes| graph.op(nodes[0]) == Op::Var)
        .with_function("negated", |found, nodes| {
            (found.graph.name(nodes[0]) == Some("a")).then(|| found.graph.apply(Op::Neg, nodes))
        });
    let user =
        PatternMatcher::parse_with("user.rules", "rule out: half(p) => negated(p) if is_var(p)", helpers).unwrap();
    assert_eq!(rewritten(&(declared + user), "(a >> 1) + (b >> 1) + (-a >> 1)").unwrap(), "-a + half(b) + half(-a)");
}

fn drivers_differ_in_order() {
    let matcher =
        rules("rule outer: -(-p) => p \n rule inner: -(p @ var()) => sqrt(p) \n rule last: sqrt(p) => trunc(p)");
    let drivers = [PatternMatcher::bottom_up, PatternMatcher::top_down, PatternMatcher::single_pass];
    let results = drivers.map(|driver| {
        let (mut graph, root) = expression("-(-x)");
        driver(&matcher, &mut graph, root, &mut (), &mut ()).map(|result| graph.brief(result).to_string()).unwrap()
    });
    assert_eq!(results, ["-trunc(x)", "x", "-sqrt(x)"]);
}

fn a_listed_range_stays_a_range() {
    let matcher = rules("rule once: range(1) => 0 \n rule times_one: p * 1 => p");
    assert_eq!(rewritten(&matcher, "r = range(1 * 1) \n reduce<add>(r + n, r)").unwrap(), "reduce<add>(0 + n, r0)");
}

fn a_small_rewrite_in_a_large_graph() {
    let (mut graph, root) = expression("(a + 0) * (b + 0)");
    (0..10_000).for_each(|value| _ = graph.index(value));
    let result = rules("rule zero: p + 0 => p").bottom_up(&mut graph, root, &mut (), &mut ()).unwrap();
    assert_eq!(graph.brief(result).to_string(), "a * b");
}

fn a_long_chain_needs_no_stack() {
    let matcher = rules("rule zero: p + 0 => p");
    let (mut graph, root) = Graph::parse("chain", &format!("var a: i32 \n a{}", " + 0".repeat(200_000))).unwrap();
    for driver in [PatternMatcher::bottom_up, PatternMatcher::top_down, PatternMatcher::single_pass] {
        let result = driver(&matcher, &mut graph, root, &mut (), &mut ()).unwrap();
        assert_eq!(graph.name(result), Some("a"));
    }
}
