//! Folds over the results of short products compute those again, on tensor cores.

use uopc::lower::{MatrixUnit, Options, Stage, Target, Warps, listing, lower_to};
use uopc::uop::{Program, Role};

use crate::assembler::assemble;
use crate::schedules::{evaluated, target};
use crate::support::{Trial, program, test, test_with};

/// The gradients of attention for its queries and values, as automatic differentiation writes them.
pub fn attention_gradient(heads: u64, [queries, keys, size]: [u64; 3], mask: &str) -> Program {
    let (rows, scores) = (heads * queries, heads * queries * keys);
    let [q, g, dq] = ["q", "g", "dq"].map(|name| format!("{name}: f16[{}]", rows * size));
    let [k, v, dv] = ["k", "v", "dv"].map(|name| format!("{name}: f16[{}]", heads * keys * size));
    let [s, p, dp] = ["s", "p", "dp"].map(|name| format!("{name}: f32[{scores}]"));
    let [m, t, c] = ["m", "t", "c"].map(|name| format!("{name}: f32[{rows}]"));
    let ranges = format!(
        "h = range({heads}); i = range({queries}); j = range({keys}); d = range({size})
        row = h * {queries} + i; at = row * {keys} + j"
    );
    let (of_query, of_key) = (format!("row * {size} + d"), format!("(h * {keys} + j) * {size} + d"));
    let dot = |a: &str, b: &str| format!("reduce<add>(cast<f32>({a}[{of_query}]) * cast<f32>({b}[{of_key}]), d)");
    let (score, change) = (dot("q", "k"), dot("g", "v"));
    let text = format!(
        "input {q}; input {k}; input {v}; input {g}; output {dq}; output {dv}
        temp {s}; temp {p}; temp {dp}; temp {m}; temp {t}; temp {c}
        kernel score({s}, {q}, {k}) {{ {ranges}; for h, i, j {{ s[at] = {score} * 0.125 + where({mask}, -inf, f32(0.0)) }} }}
        kernel greatest({m}, {s}) {{ {ranges}; for h, i {{ m[row] = reduce<max>(s[at], j) }} }}
        kernel total({t}, {s}, {m}) {{ {ranges}; for h, i {{ t[row] = reduce<add>(exp2(s[at] - m[row]), j) }} }}
        kernel weigh({p}, {s}, {m}, {t}) {{ {ranges}; for h, i, j {{ p[at] = exp2(s[at] - m[row]) * recip(t[row]) }} }}
        kernel change({dp}, {g}, {v}) {{ {ranges}; for h, i, j {{ dp[at] = {change} }} }}
        kernel mean({c}, {p}, {dp}) {{ {ranges}; for h, i {{ c[row] = reduce<add>(p[at] * dp[at], j) }} }}
        kernel queries({dq}, {p}, {dp}, {c}, {k}) {{
          {ranges}; slope = cast<f16>(p[at] * (dp[at] - c[row]))
          for h, i, d {{ dq[{of_query}] = cast<f16>(reduce<add>(cast<f32>(slope) * cast<f32>(k[{of_key}]), j)) }}
        }}
        kernel values({dv}, {p}, {g}) {{
          {ranges}
          for h, j, d {{ dv[{of_key}] = cast<f16>(reduce<add>(cast<f32>(cast<f16>(p[at])) * cast<f32>(g[{of_query}]), i)) }}
        }}
        score(s, q, k); greatest(m, s); total(t, s, m); weigh(p, s, m, t); change(dp, g, v); mean(c, p, dp)
        queries(dq, p, dp, c, k); values(dv, p, g)"
    );
    Program::parse("attention_gradient", &text).unwrap()
}

/// A card so small that the evaluator can run what fills it.
fn small(device: &str) -> Target {
    target(device).with_warps(Warps::new(1, 99 << 10).with_matrix_unit(MatrixUnit::default()))
}

fn largest_temporary(program: &Program, target: &Target) -> u64 {
    let lowered = lower_to(program, target, &Options::default(), Stage::Schedule).unwrap();
    let is_temporary = |&id: &_| lowered.graph().buffer_decl(id).unwrap().role == Role::Temp;
    lowered.buffers().filter(is_temporary).map(|id| lowered.graph().size(id)).max().unwrap()
}

pub fn trials() -> Vec<Trial> {
    let cases = [("cuda:sm_90a", "i + 20 < j"), ("cuda:sm_80", "i < 0")];
    let mut trials = Vec::from(cases.map(|(device, mask)| {
        test(format!("chains::a_gradient_stores_no_scores on {device}"), move || {
            let (gradient, target) = (attention_gradient(2, [130, 131, 8], mask), small(device));
            assert!(largest_temporary(&gradient, &target) < 130 * 131);
            let text = listing(&gradient, &target, &Options::default(), Stage::Guard).unwrap();
            crate::assert_agrees_with_evaluator(&gradient, &evaluated(&Program::parse("lowered", &text).unwrap()));
        })
    }));
    trials.push(test_with("chains::long_gradients_assemble".to_string(), program(&["ptxas"]), |ptxas| {
        for (size, architecture, instruction) in
            [(64, "sm_90a", "wgmma"), (128, "sm_90a", "wgmma"), (128, "sm_80", "mma.sync")]
        {
            let gradient = attention_gradient(16, [2048, 2048, size], "i < j");
            assert!(largest_temporary(&gradient, &target(&format!("cuda:{architecture}"))) <= 16 * 2048);
            let ptx = assemble(&ptxas, &gradient, architecture, &Options::default());
            assert!(ptx.split(".entry").filter(|kernel| kernel.contains(instruction)).count() >= 5);
        }
    }));
    trials
}
