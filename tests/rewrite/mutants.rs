//! Built-in rules with one token changed are put to the prover. A search that shares no code with it, and builds its
//! expressions from the rules' text, must refute none that it calls proved.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use uopc::rewrite::{Helpers, PatternMatcher, Prover, Verdict};
use uopc::uop::eval::Evaluator;
use uopc::uop::{Bounds, DType, Graph, Id, Op, Scalar, scalar};

use crate::support::{Trial, program, test_with};

const FILES: &[&str] = &[
    include_str!("../../src/lower/rules/algebra.rules"),
    include_str!("../../src/lower/rules/floor.rules"),
    include_str!("../../src/lower/rules/fast_math.rules"),
    include_str!("../../src/rewrite/egraph/index.rules"),
    include_str!("../../src/backends/dsp/rules/clamps.rules"),
];

/// A token, and what it may become.
const SWAPS: &[(&str, &[&str])] = &[
    ("+", &["-", "*"]),
    ("-", &["+"]),
    ("*", &["+"]),
    ("/", &["*"]),
    ("//", &["%"]),
    ("%", &["//"]),
    ("&", &["|"]),
    ("|", &["^", "&"]),
    ("^", &["|"]),
    (">>", &["<<"]),
    ("<", &["<=", "!="]),
    ("<=", &["<", ">="]),
    (">", &[">="]),
    (">=", &["!="]),
    ("==", &["!="]),
    ("!=", &["=="]),
    ("!", &[""]),
    ("0", &["1", "-1"]),
    ("1", &["2", "0"]),
    ("2", &["3"]),
    ("32", &["34"]),
    ("0.0", &["-0.0"]),
    ("1.0", &["2.0"]),
    ("true", &["false"]),
    ("false", &["true"]),
    ("min", &["max"]),
    ("max", &["min"]),
    ("lowest", &["highest"]),
    ("cdiv", &["floordiv", "cmod"]),
    ("cmod", &["floormod"]),
    ("int", &["int|float"]),
    ("signed", &["int"]),
    ("index", &["int"]),
    ("fast_math", &["reorder", "contract"]),
    ("x", &["y"]),
    ("a", &["b"]),
];

pub fn all() -> Vec<Trial> {
    vec![
        test_with("mutants::a_sample", program(&["z3"]), |_| judge(40)),
        test_with("mutants::all", program(&["z3"]), |_| judge(usize::MAX)).with_ignored_flag(true),
    ]
}

/// Xorshift.
struct Random(u64);

impl Random {
    fn next(&mut self) -> u64 {
        self.0 ^= self.0 << 13;
        self.0 ^= self.0 >> 7;
        self.0 ^= self.0 << 17;
        self.0
    }

    fn pick<T: Copy>(&mut self, options: &[T]) -> T {
        options[(self.next() >> 11) as usize % options.len()]
    }

    /// Small, at a limit, beside a power of two, or any bits.
    fn lane(&mut self, kind: Scalar) -> u64 {
        let (sign, bits) = (self.pick(&[1, 1, -1]), self.next());
        let specials = [0.0, 0.5, 1.0, 2.0, 3.0, 0.1, 1e-40, 6e4, 3e38, f64::INFINITY, f64::NAN];
        match self.pick(&[0, 0, 1, 2, 3]) {
            _ if kind == Scalar::Bool => bits >> 9 & 1,
            0 | 1 if kind.is_float() => scalar::from_float(kind, self.pick(&specials) * sign as f64),
            0 => scalar::from_int(kind, i128::from(bits % 9) * sign),
            1 => scalar::from_int(kind, Bounds::of(kind).max() + i128::from(bits % 4) - 1),
            2 if kind.is_int() => {
                scalar::from_int(kind, (sign << (bits % u64::from(kind.bits()))) + self.pick(&[-1, 0, 1]))
            }
            _ => scalar::wrap(kind, bits),
        }
    }
}

fn tokens(text: &str) -> Vec<String> {
    let is_word = |letter: char| letter.is_alphanumeric() || "_.".contains(letter);
    let mut all: Vec<String> = Vec::new();
    for piece in text.split_whitespace() {
        let start = all.len();
        for letter in piece.chars() {
            let joins = |last: &&mut String| {
                last.chars().all(is_word) && is_word(letter)
                    || ["=>", "==", "!=", "<=", ">=", "<<", ">>", "//", "||", "&&"]
                        .contains(&&*format!("{last}{letter}"))
            };
            match all[start..].last_mut().filter(joins) {
                Some(last) => last.push(letter),
                None => all.push(letter.into()),
            }
        }
    }
    all
}

/// The runs of tokens between separators that stand outside all brackets.
fn split<'t>(tokens: &'t [String], separator: &str) -> Vec<&'t [String]> {
    let mut depth = 0;
    let is_separator = |token: &String| {
        depth += i32::from(token == "(") - i32::from(token == ")");
        depth == 0 && token == separator
    };
    tokens.split(is_separator).collect()
}

fn text(tokens: &[String]) -> String {
    tokens.join(" ").replace(" (", "(").replace("cast < ", "cast<").replace(" >(", ">(")
}

fn parse(rule: &[String]) -> Option<PatternMatcher> {
    let helpers = Helpers::new().with_predicate("lacks", |_, (), _| true);
    PatternMatcher::parse_with("mutant.rules", &format!("rule {}", text(rule)), helpers).ok()
}

/// Each rule with one token swapped or one condition dropped, if that still parses.
fn mutants() -> Vec<Vec<String>> {
    let lines = FILES.iter().flat_map(|file| file.lines()).filter(|line| !line.starts_with('#') && *line != "rules 1");
    let all = tokens(&lines.collect::<Vec<_>>().join("\n"));
    let mut found = BTreeSet::new();
    for rule in split(&all, "rule").into_iter().skip(1) {
        for (at, token) in rule.iter().enumerate().skip(2) {
            for other in SWAPS.iter().filter(|swap| swap.0 == token).flat_map(|swap| swap.1) {
                found.insert([&rule[..at], &tokens(other), &rule[at + 1..]].concat());
            }
        }
        let [head, guard] = split(rule, "if")[..] else { continue };
        let conditions = split(guard, ",");
        for dropped in 0..conditions.len() {
            let kept = conditions.iter().enumerate().filter(|&(at, _)| at != dropped).enumerate();
            let guard = kept.flat_map(|(at, (_, kept))| [&tokens(if at == 0 { "if" } else { "," }), *kept].concat());
            found.insert(head.iter().cloned().chain(guard).collect());
        }
    }
    found.into_iter().filter(|rule| parse(rule).is_some()).collect()
}

/// `sum(a, b, ...)` as `(a) + (b) + (more)`, and any other pattern as it is.
fn without_chain(pattern: &[String]) -> Vec<String> {
    let chains = [("sum", "+"), ("all", "&"), ("any", "|")];
    let Some((_, operator)) = chains.into_iter().find(|chain| chain.0 == pattern[0]) else { return pattern.into() };
    let terms = split(&pattern[2..pattern.len() - 1], ",").into_iter();
    let terms =
        terms.map(|term| if term[0].ends_with("...") { "more".into() } else { format!("({})", term.join(" ")) });
    tokens(&terms.collect::<Vec<_>>().join(operator))
}

/// A `.uop` text that one alternative of the pattern may match, if it is well typed.
fn expression(pattern: &[String], lanes: &str, random: &mut Random) -> String {
    let kinds = &Scalar::ALL[1..];
    let (usual, mut last) = (random.pick(kinds), 1);
    let any_kind = |random: &mut Random| {
        let other = random.pick(kinds);
        random.pick(&[usual, usual, usual, usual, usual, Scalar::Bool, other])
    };
    let (mut names, mut lines, mut body) = (BTreeSet::new(), String::new(), Vec::<String>::new());
    for (at, token) in pattern.iter().enumerate() {
        let after = pattern.get(at + 1).map(String::as_str);
        let is_name = token.starts_with(|letter: char| letter.is_alphabetic() || letter == '_')
            && !["true", "false", "inf"].contains(&&**token)
            && after != Some("(")
            && !token.ends_with("cast");
        match &**token {
            _ if after == Some("@") => {}
            "@" | "const" => {}
            "cast" | "bitcast" if after == Some("(") => body.push(format!("{token}<{}>", random.pick(kinds))),
            _ if token.parse::<DType>().is_ok() => body.push(format!("{token}{lanes}")),
            _ if is_name => {
                let name = if token == "_" { format!("any{at}") } else { token.clone() };
                if names.insert(name.clone()) {
                    let kind = any_kind(random);
                    let is_const = at >= 2 && pattern[at - 2] == "const" || random.next().is_multiple_of(8);
                    let mut ends = [0, 1].map(|_| scalar::to_int(kind, random.lane(kind)));
                    lines += &if is_const {
                        let near = scalar::from_int(kind, last + random.pick(&[-1, 0, 1]));
                        let lane = if random.next().is_multiple_of(2) { near } else { random.lane(kind) };
                        last = scalar::to_int(kind, lane);
                        format!("{name} = const<{kind}{lanes}, bits {lane}>()\n")
                    } else if kind.is_int() && !random.next().is_multiple_of(4) {
                        ends.sort_unstable();
                        let [min, max] = ends.map(|end| end.min(i64::MAX.into()));
                        format!("var {name}: {kind}{lanes} in {min}..={max}\n")
                    } else {
                        format!("var {name}: {kind}{lanes}\n")
                    };
                }
                body.push(name);
            }
            _ => body.push(token.clone()),
        }
    }
    lines + &text(&body)
}

/// An expression and inputs on which the rule changes a result.
fn search(rule: &[String], rules: &PatternMatcher, random: &mut Random) -> Option<String> {
    let patterns = split(split(&rule[2..], "=>")[0], "||");
    let may_round = rule.iter().any(|token| ["fast_math", "reorder", "within"].contains(&token.as_str()));
    for _ in 0..6000 {
        let source = expression(&without_chain(random.pick(&patterns)), random.pick(&["", "", "x3", "x16"]), random);
        let Ok((mut graph, before)) = Graph::parse("search.uop", &source) else { continue };
        let Ok(after) = rules.single_pass(&mut graph, before, &mut (), &mut ()) else { continue };
        let mut nodes = graph.postorder(before);
        // A rule that may round otherwise is judged on ordinary numbers only, and one rounding of fp8 would pass for a fault.
        let is_odd = |&id: &Id| graph.const_float(id).is_some_and(|c| c != 0.0 && !(0.5..4.0).contains(&c.abs()));
        if after == before || may_round && nodes.iter().any(|id| is_odd(id) || graph.dtype(*id).scalar().is_fp8()) {
            continue;
        }
        let may_give_either_zero = nodes.iter().any(|&id| graph.op(id) == Op::Max);
        nodes.retain(|&id| graph.op(id) == Op::Var);
        let mut evaluators = [before, after].map(|id| Evaluator::new(&graph, id).unwrap());
        for _ in 0..64 {
            let values: BTreeMap<Id, Vec<u64>> = nodes
                .iter()
                .map(|&var| (var, values(graph.dtype(var), graph.bounds(var), may_round, random)))
                .collect();
            let [want, got] = evaluators
                .each_mut()
                .map(|evaluator| evaluator.run(&mut [], &[], |var| values.get(&var).cloned()).unwrap().to_vec());
            let kind = graph.dtype(before).scalar();
            let agrees = |(&want, &got): (&u64, &u64)| match [want, got].map(|lane| scalar::to_float(kind, lane)) {
                _ if want == got || !kind.is_float() => want == got,
                [a, b] if may_round => !a.is_finite() || (a - b).abs() <= 0.1 * a.abs().max(4.0),
                [a, b] => a.is_nan() && b.is_nan() || may_give_either_zero && a == b,
            };
            if !want.iter().zip(&got).all(agrees) {
                return Some(format!("{source}\nwith {values:?}: {want:?} became {got:?}"));
            }
        }
    }
    None
}

fn values(dtype: DType, bounds: Bounds, may_round: bool, random: &mut Random) -> Vec<u64> {
    let kind = dtype.scalar();
    let lane = |_| match random.lane(kind) {
        _ if kind.is_float() && may_round => scalar::from_float(kind, random.pick(&[-3.0, -1.5, -0.5, 0.75, 1.0, 2.0])),
        lane if kind.is_float() || bounds.contains(scalar::to_int(kind, lane)) => lane,
        _ => {
            let inside = bounds.min() + i128::from(random.next()) % (bounds.max() - bounds.min() + 1);
            scalar::from_int(kind, random.pick(&[bounds.min(), bounds.max(), inside, inside]))
        }
    };
    (0..dtype.lanes()).map(lane).collect()
}

fn judge(most: usize) {
    let (mut mutants, mut random) = (mutants(), Random(0x5eed));
    assert!(mutants.len() >= 500, "there are only {} mutants", mutants.len());
    mutants.sort_by_cached_key(|_| random.next());
    let mut prover = Prover::new().with_timeout(Duration::from_millis(500));
    // For each verdict: the mutants that have it, and how many of them the search refutes.
    let (mut counts, mut faults) = (BTreeMap::<Verdict, [usize; 2]>::new(), Vec::new());
    for rule in mutants.iter().take(most) {
        let rules = parse(rule).unwrap();
        let verdict = prover.prove(&rules, &mut ()).next().unwrap().verdict();
        let found = search(rule, &rules, &mut Random(random.next()));
        let [all, refuted] = counts.entry(verdict).or_default();
        (*all, *refuted) = (*all + 1, *refuted + usize::from(found.is_some()));
        match (verdict, found) {
            (Verdict::Proved | Verdict::ProvedOverReals, Some(found)) => {
                faults.push(format!("{}\n{found}", text(rule)))
            }
            (Verdict::Tested, Some(found)) => println!("testing misses {}\n{found}\n", text(rule)),
            _ => {}
        }
    }
    counts.iter().for_each(|(verdict, [all, refuted])| println!("{all} {verdict}; the search refutes {refuted}"));
    assert!(faults.is_empty(), "these are called proved:\n{}", faults.join("\n\n"));
    let [refuted, found_too] = counts[&Verdict::Refuted];
    assert!(found_too * 10 >= refuted * 8, "the search is too weak to hold the prover to account");
    assert!(counts.contains_key(&Verdict::Proved));
}
