//! Traces, `Why`, the checking mode, bisection and drawings.

use uopc::debug::{bisect, dot, page};
use uopc::lower::{Options, Stage};
use uopc::rewrite::{Checker, Observer, PatternMatcher, Stats, Trace, Why};
use uopc::uop::Program;
use uopc::{CompileOptions, Device, Registry};

use crate::support::{Trial, tests};
use crate::{WRONG_RULES, assert_has, expression, rules};

pub fn all() -> Vec<Trial> {
    tests![
        traces_and_stats_show_each_firing,
        why_says_where_a_rule_fails,
        the_checker_passes_right_firings_and_stops_at_wrong_ones,
        bisect_finds_each_planted_rule,
        bisect_blames_the_stage_where_a_firing_is_too_large_to_check,
        bisect_passes_a_right_pipeline,
        names_stay_text_in_drawings,
    ]
}

fn observe(rules: &PatternMatcher, text: &str, observer: &mut dyn Observer) -> uopc::Result<()> {
    let (mut graph, root) = expression(text);
    rules.bottom_up(&mut graph, root, &mut (), observer).map(drop)
}

fn traces_and_stats_show_each_firing() {
    let matcher = rules("rule zero: p + 0 => p\nrule one: p * 1 => p");
    let (mut trace, mut stats) = (Trace::new(), Stats::new());
    observe(&matcher, "(a + 0) * 1 + 2", &mut vec![&mut trace as &mut dyn Observer, &mut stats]).unwrap();
    assert_eq!(
        trace.to_string(),
        "1. zero (test.rules:1)\n     a + 0\n  => a\n2. one (test.rules:2)\n     a * 1\n  => a\n"
    );
    let table = stats.to_string();
    let row: Vec<&str> = table.lines().find(|line| line.contains("zero")).unwrap().split_whitespace().collect();
    assert_eq!(row[..2], ["2", "1"]);
}

fn why_says_where_a_rule_fails() {
    let matcher =
        rules("rule early: p % 99 => p\nrule it: (p * q + p) % const(k) => p if max(p) < k\nrule late: p % 7 => 0");
    for (text, reason) in [
        ("a + 1", "no node has the op at the top of its pattern"),
        ("-i % 5", "the pattern fails: `-i` does not match `p * q + p`"),
        ("(i * j + n) % 5", "`n` does not match `p`, which is `i` already"),
        ("(i * j + i) % j", "`j` does not match `const(k)`"),
        ("(i * j + i) % 7", "the guard `max(p) < k` fails: max(p) is 9, k is 7"),
        ("(i * j + i) % 99", "it matches, but rule early (test.rules:1) fires instead"),
        ("(i + j * i) % 50", "it fires, and gives `i`"),
    ] {
        let mut why = Why::new(&matcher, "it").unwrap();
        observe(&matcher, text, &mut why).unwrap();
        assert_has(why, &[reason]);
    }
}

fn the_checker_passes_right_firings_and_stops_at_wrong_ones() {
    const MEMORY: &str = "p = param<f32, slot 0 size 100000000>(); q = param<f32, slot 1 size 100000000>(); r = range(i); s = range(8)\n";
    for (rule, text, is_right) in [
        ("load(m, k, _ < 10) => load(m, k)", "p[r * 1000 if r < 10]", true),
        ("load(m, k, _ < 5) => load(m, k)", "p[r * 1000 if r < 5]", false),
        ("load(m, k * 512) => load(m, k * 256)", "p[r * 512]", false),
        ("(k @ range(count)) < count => true", "r < i", true),
        ("store(m, k, e, _) => store(m, k, e)", "store(q, r, p[r], r != 3)", false),
        ("reduce<add>(e * 3.0, k) => reduce<add>(e, k) * 3.0 using factor", "reduce<add>(p[r + s] * 3.0, s)", true),
        ("reduce<max>(e * -3.0, k) => reduce<max>(e, k) * -3.0 using factor", "reduce<max>(p[r + s] * -3.0, s)", false),
        ("after(m, _) => m", "t = local<f32, size 8>(); after(t, end(store(t, s, q[s]), s))[i]", false),
        ("after(m, _) => m", "t = local<f32, size 8>(); after(t, end(store(t, s, 0.0), s))[i]", false),
        ("after(m, _) => m", "t = local<f32, size 8>(); after(t, store(t, 0, 1.0, false))[i]", true),
        ("store(m, k, 1.0) => store(m, k, 2.0)", "t = local<f32, size 8>(); after(t, store(t, 0, 1.0))[i]", false),
        (
            "where(false, _, e) => e",
            "t = param<f32, slot 2 size 8>(); where(false, after(t, store(t, 0, 1.0))[i], 2.0)",
            true,
        ),
        ("load(m, k, _) => load(m, k)", "k = range(100000); p[k if k != 7777]", false),
        ("e != e => false using reorder", "p[r] != p[r]", false),
        ("reduce(log2(e), k) => reduce<add>(sqrt(e), k)", "k = range(64); reduce<add>(log2(p[k]), k)", false),
        ("e / 3.0 => e * recip(3.0)", "p[r] / 3.0", false),
        ("e / 3.0 => e * recip(3.0) within 1 ulp", "p[r] / 3.0", true),
    ] {
        let mut checker = Checker::new();
        let outcome = observe(&rules(&format!("rule it: {rule}")), &format!("{MEMORY}{text}"), &mut checker);
        assert_eq!((outcome.is_ok(), checker.checked()), (is_right, 1), "{rule}: {outcome:?}");
        outcome.unwrap_or_else(|error| assert_has(error, &["rule it (test.rules:1) changes a result"]));
    }
}

fn program(value: &str) -> Program {
    let text = format!(
        "input floats: f32[6, 40]; input ints: i32[240]; input bytes: u8[240]; temp middle: f32[240]; output out: f32[240]
         kernel first(to: f32[240], from: f32[240]) {{ for i in 240 {{ to[i] = from[i] * 3 }} }}
         kernel second(to: f32[240], floats: f32[240], ints: i32[240], bytes: u8[240]) {{
           for i in 6, j in 40 {{
             x = floats[i * 40 + j]; a = ints[j * 6 + i]; u = bytes[j]
             to[i * 40 + j] = max(cast<f32>({value}) * 2, -x) + sqrt(cast<f32>(u))
           }}
         }}
         first(middle, floats); second(out, middle, ints, bytes)"
    );
    Program::parse("planted.uop", &text).unwrap()
}

fn planted(stage: Stage, rule: &str) -> CompileOptions {
    let mut options = CompileOptions::default();
    (options.lower, options.cache) = (Options::default().with_rules(stage, rules(rule)), false);
    options
}

fn bisect_finds_each_planted_rule() {
    let device = Device::open("cpu").unwrap();
    for (rule, value) in WRONG_RULES {
        for stage in [Stage::Simplify, Stage::Vectorise] {
            let (options, whole) = (planted(stage, rule), program(value));
            let found = bisect(&whole, &device, &options, 1 << 20).unwrap();
            let culprit = found.culprit().unwrap_or_else(|| panic!("{rule} at {stage}: {found}"));
            assert_eq!((culprit.stage(), culprit.rule()), (stage, Some("wrong")), "{found}");
            let small = Program::parse("small.uop", &culprit.program().to_string()).unwrap();
            assert!(small.graph().len() < 24 && small.steps().len() == 1, "{small}");
            let again = bisect(&small, &device, &options, 1 << 20).unwrap();
            assert_eq!(again.culprit().and_then(|culprit| culprit.rule()), Some("wrong"));
        }
    }
}

fn bisect_blames_the_stage_where_a_firing_is_too_large_to_check() {
    let text = "input x: i32[600000]; output y: i32[1]
        kernel sum(to: i32[1], from: i32[600000]) { k = range(600000); to[0] = reduce<max>(from[k], k) }
        sum(y, x)";
    let options = planted(Stage::Simplify, "rule wrong: reduce<max>(v, k) => reduce<add>(v, k)");
    let found =
        bisect(&Program::parse("sum.uop", text).unwrap(), &Device::open("cpu").unwrap(), &options, 10_000).unwrap();
    assert_has(&found, &["stage simplify, rule wrong", "b0[0]: "]);
    assert_has(found.culprit().unwrap().program(), &["range(2)", "i32[2]"]);
}

fn bisect_passes_a_right_pipeline() {
    let found =
        bisect(&program("cdiv(a, 8)"), &Device::open("cpu").unwrap(), &planted(Stage::Simplify, ""), 1 << 20).unwrap();
    assert_has(found, &["no difference", "every stage of the program"]);
}

fn names_stay_text_in_drawings() {
    let text = r#"program "</script><b>/*DATA*/"; output y "\" ]; n0 [": f32[4]
        kernel k "</script><!--<i>"(to: f32[4]) { for i in 4 { to[i * 1] = 1 } }
        k(y)"#;
    let program = Program::parse("names.uop", text).unwrap();
    let html = page(&program, &Registry::new().target("cpu").unwrap().unwrap(), &Options::default()).unwrap();
    assert_eq!(
        [html.matches("</script>").count(), html.matches("<!--").count(), html.matches("<b>").count()],
        [2, 0, 0]
    );
    assert_has(html, &[r#""rule":"mul_one""#, r#""stage":"source""#]);
    assert_has(dot(program.graph(), program.root()), &[r#"label="buffer \\\" ]; n0 [\nf32""#]);
}
