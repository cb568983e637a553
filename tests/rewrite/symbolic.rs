//! What the simplifier makes of divisions, limits and choices. The evaluator checks each firing.

use uopc::lower::{Options, simplifier};
use uopc::rewrite::Checker;
use uopc::uop::Graph;

use crate::support::{Trial, tests};

pub fn all() -> Vec<Trial> {
    tests![both_sides_become_one_node, what_could_wrap_or_round_stays, random_divisions_keep_their_values]
}

const NAMES: &str = "var s in 0..=1; var t in 0..=1; var i in 0..=40; var j in -7..=9; var k in 0..=6; var d in 2..=9
    var e in -4..=4; var high in 30..=35; var low in 13..=14; var n; var a: i32; var b: i32; var x: f32; var y: f32
    p = param<f32, slot 0 size 999>(); r = range(5); q = range(5)\n";

/// Whether the second is what the first becomes.
fn becomes(before: &str, after: &str, simplifies_both: bool) -> Result<(), String> {
    let (mut graph, rules) = (Graph::new(), simplifier(&Options::default()).unwrap());
    let [first, second] = [before, after].map(|text| graph.read("test.uop", &format!("{NAMES}{text}")).unwrap());
    let mut simplified = |root| {
        rules
            .bottom_up(&mut graph, root, &mut (), &mut Checker::new())
            .unwrap_or_else(|error| panic!("{before}: {error}"))
    };
    let (first, second) = (simplified(first), if simplifies_both { simplified(second) } else { second });
    if first == second {
        Ok(())
    } else {
        Err(format!("`{before}` becomes `{}`, not `{}`", graph.brief(first), graph.brief(second)))
    }
}

fn both_sides_become_one_node() {
    let pairs = [
        ("j // -3", "-j // 3"),
        ("i // -5 // 2", "-i // 10"),
        ("j % -6 % 3", "j % 3"),
        ("i // -8 < -2", "16 < i"),
        ("(i * 7 + s * 6 + 1) // 21", "(i + s) // 3"),
        ("(s * 3 + t * 5 + 4) % 6", "4 - s * 3 - t"),
        ("(i * 8 + k) % 4 + (i * 8 + k) // 4 * 4", "i * 8 + k"),
        ("(i * 9 + k) // 6 * 2 + (i * 9 + k) // 3 % 2", "i * 3 + k // 3"),
        ("i % 4 + (i // 4 + k) % 3 * 4", "(i + k * 4) % 12"),
        ("high % low", "high - low * 2"),
        ("(d * j + i) // d", "j + i // d"),
        ("(d * j * 6 + i) % (d * 3)", "i % (d * 3)"),
        ("(i * 4 + j * 10) // (d * 6)", "(i * 2 + j * 5) // (d * 3)"),
        ("i * d * low // (low * d)", "i"),
        ("0 < i * 5 + k * 3", "0 < i + k"),
        ("(i < 9) & (x < y) & (i < 30)", "(x < y) & (i < 9)"),
        ("(i < 9) & (x < y) & !(i < 9)", "false"),
        ("(i < 9) | (x < y) | (3 < i)", "true"),
        ("where(j < 2, 2, j)", "max(j, 2)"),
        ("where(i < 9, x, where(i < 9, y, x) * 3)", "where(i < 9, x, x * 3)"),
        ("where(i < 9, where(8 < i, x, y) + x, x)", "where(i < 9, y + x, x)"),
        ("where(x < y, a, 0) + where(x < y, 0, b)", "where(x < y, a, b)"),
        ("p[i * 2 + k - 80 if 85 < i * 2 + k]", "p[6 if 85 < i * 2 + k]"),
        ("p[r if (i < 7) & ((i // 7 + k) % 4 < 3)]", "p[r if (i < 7) & (k % 4 < 3)]"),
    ];
    let faults: Vec<String> =
        pairs.into_iter().filter_map(|(before, after)| becomes(before, after, true).err()).collect();
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

fn what_could_wrap_or_round_stays() {
    for text in [
        "n // -3",
        "n * d // d",
        "e * i // e",
        "where(x < y, y, x)",
        "0 < r * 5 + q * 3",
        "where(a < b, x, 0.0) + where(a < b, 0.0, y)",
    ] {
        becomes(text, text, false).unwrap();
    }
}

fn random_divisions_keep_their_values() {
    let mut seed = 7u64;
    let mut pick = |options: &[&'static str]| {
        seed = seed.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        options[(seed >> 33) as usize % options.len()]
    };
    let steps = [
        "E + V * C",
        "E + V * C + C",
        "E * C + V",
        "(E) // C",
        "(E) % C",
        "E + V * d",
        "(E) // (d * C)",
        "(E) % d",
        "(E) // low",
    ];
    let joins =
        ["(E) % 4 + ((E) // 4 + V) % 3 * 4", "(E) // 6 * 2 + (E) // 3 % 2", "where(E < C, V, C) + where(E < C, V, 0)"];
    for _ in 0..1500 {
        let mut text = String::from("V * C + V");
        for options in [&steps[..], &steps, &[&steps[..], &joins].concat()] {
            let step = pick(options).replace('E', &text);
            text = String::new();
            for letter in step.chars() {
                match letter {
                    'V' => text += pick(&["s", "t", "i", "j", "k", "e", "high"]),
                    'C' => text += pick(&["2", "3", "4", "5", "6", "12", "15", "-2", "-6"]),
                    _ => text.push(letter),
                }
            }
        }
        // The checker fails at a firing that changes a value, and a second pass finds nothing more.
        let (mut graph, root) = Graph::parse("test.uop", &format!("{NAMES}{text}")).unwrap();
        let rules = simplifier(&Options::default()).unwrap();
        let result = rules
            .bottom_up(&mut graph, root, &mut (), &mut Checker::new())
            .unwrap_or_else(|error| panic!("{text}: {error}"));
        assert_eq!(rules.bottom_up(&mut graph, result, &mut (), &mut ()), Ok(result), "{text}");
    }
}
