//! E-graph search.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::{RngAlgorithm, TestRng, TestRunner};
use uopc::frontend::Capture;
use uopc::lower::{Options, Stage, lower_to, simplifier};
use uopc::rewrite::{Search, Stop};
use uopc::uop::{Op, Scalar, eval};

use crate::support::{Trial, corpus, test_with, tests};
use crate::{assert_has, expression, rules};

pub fn all() -> Vec<Trial> {
    let on_corpus = test_with("search::on_the_corpus", corpus(), |folder| on_the_corpus(&folder));
    let mut all = tests![
        it_goes_uphill_to_get_down,
        bounds_are_its_analysis,
        it_says_why_it_stopped,
        it_explains,
        results_are_equal_and_never_costlier
    ];
    all.push(on_corpus);
    all
}

fn improved(search: &Search, text: &str) -> (String, Stop) {
    let (mut graph, root) = expression(text);
    search.improve(&mut graph, root).map(|(best, stop)| (graph.brief(best).to_string(), stop)).unwrap()
}

fn it_goes_uphill_to_get_down() {
    let search =
        Search::new(&rules("rule up: p << 1 => p * 2 \n rule down: p * 2 => p << 1 \n rule odd: p * 2 % 2 => 0"));
    assert_eq!(improved(&search, "b + (a << 1) % 2"), ("b + 0".into(), Stop::Done));
    assert_eq!(improved(&search, "param<f32, slot 0 size 4>()[(n << 1) % 2] + x").0, "p0[0] + x");
}

fn bounds_are_its_analysis() {
    let search =
        Search::new(&rules("rule cancel: (p + q) - q => p \n rule small: p % q => p if min(p) >= 0, max(p) < min(q)"));
    assert_eq!(improved(&search, "((i + n) - n) % j").0, "i");
    assert_eq!(improved(&search, "(i + n) - n < 10").0, "true");
}

fn it_says_why_it_stopped() {
    let search = Search::new(&rules("rule grow: p + const(k) => (p + 1) + const(k - 1)"));
    assert_eq!(improved(&search.clone().with_budget(50, 1000), "n + 999"), ("n + 999".into(), Stop::Terms));
    assert_eq!(improved(&search.with_budget(1000, 2), "n + 999"), ("n + 999".into(), Stop::Rounds));
}

fn it_explains() {
    let search = Search::new(&Search::index_rules().unwrap());
    let (mut graph, from) = expression("(n % 7 + i) + n // 7 * 7");
    let [to, other] = ["i + n", "i + j"].map(|text| graph.read("goal", &format!("{}{text}", crate::VARS)).unwrap());
    assert_has(
        search.explain(&mut graph, from, to).unwrap().unwrap(),
        &["n % 7 + i + n // 7 * 7", "# associate", "= i + n"],
    );
    assert!(search.with_budget(200, 3).explain(&mut graph, from, other).unwrap().is_err());
}

fn results_are_equal_and_never_costlier() {
    let greedy = simplifier(&Options::default()).unwrap();
    let search = Search::new(&(&greedy + &Search::index_rules().unwrap())).with_budget(300, 4);
    let leaf = prop::sample::select(&["i", "j", "w", "n"][..]).prop_map(String::from);
    let texts = leaf.prop_recursive(5, 24, 2, |inner| {
        let by_constant = (
            inner.clone(),
            prop::sample::select(&["*", "//", "%", "+"][..]),
            prop::sample::select(&[-3, 2, 3, 6, 12][..]),
        );
        prop_oneof![
            2 => by_constant.prop_map(|(value, op, constant)| format!("({value} {op} {constant})")),
            1 => (inner.clone(), inner).prop_map(|(left, right)| format!("({left} + {right})")),
        ]
    });
    let points = prop::collection::vec(
        (0..=9i64, 10..=19i64, -5..=5i64, prop_oneof![any::<i64>(), Just(i64::MIN), -20..20i64]),
        24,
    );
    let check = |(text, points): (String, Vec<(i64, i64, i64, i64)>)| {
        let (mut graph, root) = expression(&text);
        let simple = greedy.bottom_up(&mut graph, root, &mut (), &mut ()).unwrap();
        for start in [root, simple] {
            let (best, _) = search.improve(&mut graph, start).unwrap();
            prop_assert!(Search::cost(&graph, best) <= Search::cost(&graph, start));
            for &(i, j, w, n) in &points {
                let var = |id| Some(vec![[i, j, w, n]["ijwn".find(graph.name(id)?)?] as u64]);
                prop_assert_eq!(eval::value(&graph, best, var), eval::value(&graph, root, var));
            }
        }
        Ok(())
    };
    let config = ProptestConfig { failure_persistence: None, ..ProptestConfig::default() };
    TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha))
        .run(&(texts, points), check)
        .unwrap();
}

/// Searches each different index and gate that the simplifier leaves with a division, and prints what that gains.
fn on_the_corpus(corpus: &std::path::Path) {
    let target = uopc::backends::cpu::variant("avx2").unwrap();
    let rules = simplifier(&Options::default()).unwrap() + Search::index_rules().unwrap();
    let budgets = [(100, 2), (300, 4), (2000, 8)];
    let mut rows =
        budgets.map(|(terms, rounds)| (Search::new(&rules).with_budget(terms, rounds), 0, 0, Duration::ZERO));
    let (mut folders, mut seen, mut total) = (vec![corpus.to_path_buf()], HashSet::new(), 0);
    while let Some(folder) = folders.pop() {
        let (inner, files): (Vec<_>, Vec<_>) =
            folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).partition(|path| path.is_dir());
        folders.extend(inner);
        for path in files.into_iter().filter(|path| path.extension().is_some_and(|extension| extension == "json")) {
            let greedy =
                lower_to(Capture::load(path).unwrap().program(), &target, &Options::default(), Stage::Fuse).unwrap();
            let (mut graph, root) = greedy.into_parts();
            let accesses = graph.postorder(root).into_iter().filter(|&id| matches!(graph.op(id), Op::Load | Op::Store));
            let places = accesses.flat_map(|access| [graph.sources(access)[1]].into_iter().chain(graph.gate(access)));
            let divides =
                |id| matches!(graph.op(id), Op::FloorDiv | Op::FloorMod) && graph.dtype(id).scalar() == Scalar::Index;
            let places: Vec<_> = places
                .filter(|&id| seen.insert(graph.fingerprint(id)) && graph.postorder(id).into_iter().any(divides))
                .collect();
            for place in places {
                let before = Search::cost(&graph, place);
                total += 1;
                for (search, cheaper, saved, time) in &mut rows {
                    let start = Instant::now();
                    let (best, _) = search.improve_divisions(&mut graph, place).unwrap();
                    *time += start.elapsed();
                    let after = Search::cost(&graph, best);
                    assert!(after <= before, "{}", graph.display(place));
                    (*cheaper, *saved) = (*cheaper + u32::from(after < before), *saved + before - after);
                }
            }
        }
    }
    for ((terms, rounds), (_, cheaper, saved, time)) in budgets.into_iter().zip(rows) {
        println!(
            "{terms} terms, {rounds} rounds: {cheaper} of {total} cheaper, by {saved} in all; {:?} each",
            time / total
        );
    }
}
