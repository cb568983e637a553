//! Every barrier and every wait of a selected kernel is needed, and the evaluator says so.

use uopc::frontend::{Inputs, Interface};
use uopc::lower::{Options, Stage, Target, Tuning, Warps, listing, lower_to, schedules};
use uopc::uop::{Op, Program};

use crate::card::on_card;
use crate::schedules::{evaluated, target};
use crate::support::{Trial, test};

/// `c = a b`, with the depth of `b` first or last.
pub fn product(dtype: &str, [rows, columns, depth]: [u64; 3], is_across: bool) -> Program {
    let (right, result) =
        (if is_across { format!("k * {columns} + j") } else { format!("j * {depth} + k") }, rows * columns);
    let buffers = [
        format!("c: {dtype}[{result}]"),
        format!("a: {dtype}[{}]", rows * depth),
        format!("b: {dtype}[{}]", columns * depth),
    ];
    let [c, a, b] = &buffers;
    let text = format!(
        "output {c}; input {a}; input {b}
         kernel k({c}, {a}, {b}) {{
           k = range({depth})
           for i in {rows}, j in {columns} {{
             c[i * {columns} + j] = cast<{dtype}>(reduce<add>(cast<f32>(a[i * {depth} + k]) * cast<f32>(b[{right}]), k))
           }}
         }}
         k(c, a, b)"
    );
    Program::parse("product", &text).unwrap()
}

pub const GATED: &str = "input x: f16[72, 584]; input a: f16[72, 584]; input b: f16[72, 584]; output y: f16[72, 72]
    kernel k(y: f16[5184], x: f16[42048], a: f16[42048], b: f16[42048]) {
      k = range(584); l = range(584)
      for i in 72, j in 72 {
        gate = reduce<add>(cast<f32>(x[i * 584 + k]) * cast<f32>(a[j * 584 + k]), k)
        y[i * 72 + j] = cast<f16>(max(gate, 0.0) * reduce<add>(cast<f32>(x[i * 584 + l]) * cast<f32>(b[j * 584 + l]), l))
      }
    }
    k(y, x, a, b)";

/// Two weights to a byte, with a scale for each 64.
const PACKED: &str =
    "input x: f16[3, 2048]; weight w: u8[130, 1024]; weight scales: f16[130, 32]; output y: f16[3, 130]
    kernel k(y: f16[390], x: f16[6144], w: u8[133120], scales: f16[4160]) {
      block = range(32); half = range(2); k = range(32)
      for i in 3, j in 130 {
        byte = w[j * 1024 + block * 32 + k]
        weight = (cast<f16>(where(half != 0, byte >> 4, byte & 15)) - 8.0) * scales[j * 32 + block]
        term = cast<f32>(x[i * 2048 + block * 64 + half * 32 + k]) * cast<f32>(weight)
        y[i * 130 + j] = cast<f16>(reduce<add>(term, block, half, k))
      }
    }
    k(y, x, w, scales)";

/// Each item adds up a column that its neighbours have loaded.
const STAGED_SUMS: &str = "input x: f32[9, 64]; output y: f32[64]
    kernel k(y: f32[64], x: f32[9, 64]) {
      t = range<serial>(9); i = range<item>(64); j = range<item>(64); k = range<item>(64); l = range<item>(64)
      sums = local<f32, size 1 registers>(); row = local<f32, size 64>(t)
      cleared = end(store(after(sums, i), 0, 0.0), i)
      filled = after(row, end(store(row, j, x[t * 64 + j]), j))
      own = after(sums, cleared, t, k)
      added = end(end(store(own, 0, own[0] * 0.5 + filled[63 - k]), k), t)
      for l { y[l] = after(sums, added, l)[0] }
    }
    k(y, x)";

/// A product whose left factor stays in registers from step to step.
const HELD_FACTOR: &str = "input a: f16[128, 32]; input b: f16[5, 64, 64]; output y: f32[128, 32]
    kernel k(y: f32[4096], a: f16[4096], b: f16[20480]) {
      t = range<serial>(5); i = range<item>(128); j = range<item>(128); k = range<item>(128); l = range<item>(128)
      sums = local<f32, size 32 registers>(); left = local<f16, size 32 registers>(); right = local<f16, size 4096 shared>()
      cleared = end(store(after(sums, i), 0, f32x32(0.0)), i)
      loaded = end(store(after(left, j), 0, load<f16x32>(a, j * 32)), j)
      filled = group.barrier(end(store(after(right, group.barrier(t)), k * 32, load<f16x32>(b, t * 4096 + k * 32)), k))
      product = tile.mma(
        tile.view<rows [128, 256, 512, 2, 1024, 2048] columns [1, 32, 64, 4, 8, 16]>(after(sums, cleared, t), 0, 0),
        tile.view<rows [128, 256, 512, 2, 1024, 2048] columns [1, 32, 64, 4, 8, 16]>(after(left, loaded), 0, 0),
        tile.view<rows [72, 144, 288, 512, 1024, 2048] columns [1, 2, 4, 8, 16, 32]>(after(right, filled), 0, 0), true)
      added = end(async.wait<on matrix>(0, async.start<on matrix>(product)), t)
      for l { store(y, l * 32, load<f32x32>(after(sums, added, l), 0)) }
    }
    k(y, a, b)";

pub fn with_plan(program: &Program, target: &Target, plan: &str) -> Options {
    let mut tuning = Tuning::default();
    let key = schedules(program, target, &Options::default()).unwrap()[0].key;
    let steps = if plan.starts_with("pipeline") { plan.into() } else { format!("group p0 {plan}") };
    tuning.insert(target.name(), key, steps.parse().unwrap(), "");
    Options::default().with_tuning(tuning)
}

/// A name, a program, its device and plan, and the barriers and waits that it must get.
fn cases() -> Vec<(&'static str, Program, &'static str, &'static str, [usize; 2])> {
    let halves = |is_across| product("f16", [72, 72, 392], is_across);
    vec![
        ("tile", product("f32", [40, 40, 100], true), "cuda:sm_80", "tile 32 32 16 3 2 4 4 1", [1, 2]),
        ("sliced_tile", product("f32", [40, 40, 100], false), "cuda:sm_80", "tile 32 32 16 2 1 4 4 4", [2, 2]),
        ("mma_sync", halves(true), "cuda:sm_80", "matrix 64 64 64 3 2", [3, 2]),
        ("wgmma", halves(false), "cuda:sm_90a", "matrix 128 64 64 3 2", [3, 3]),
        ("overlapped_wgmma", halves(true), "cuda:sm_90a", "matrix 64 64 64 4 2", [3, 4]),
        ("tma", product("f16", [72, 72, 584], false), "cuda:sm_90a", "matrix 128 128 64 4 2", [2, 4]),
        ("tma_across", product("f16", [72, 72, 584], true), "cuda:sm_90a", "matrix 128 128 64 4 3", [2, 3]),
        ("attention", crate::kernel("attention"), "cuda:sm_90a", "attend 64 64 64 2 1", [1, 4]),
        ("attention_by_tma", crate::kernel("attention"), "cuda:sm_90a", "attend 128 64 64 2 1 boxes", [1, 5]),
        ("twin", Program::parse("twin", GATED).unwrap(), "cuda:sm_90a", "matrix 128 128 64 4 2 twin", [2, 4]),
        ("split", product("f32", [72, 72, 200], true), "cuda:sm_90a", "matrix 128 128 64 2 1 split", [0, 4]),
        ("attention_by_warps", crate::kernel("attention"), "cuda:sm_80", "attend 64 64 64 2 1", [1, 2]),
        ("lagging_attention", crate::kernel("attention"), "cuda:sm_90a", "attend 128 64 64 2 1 boxes lagging", [1, 5]),
    ]
}

fn run(program: &Program) -> uopc::Result<()> {
    let mut instance = evaluated(program).instantiate()?;
    Inputs::default().with_random(1).bind(&Interface::of(program), &mut instance)?;
    instance.run()
}

pub fn each_is_needed(program: &Program, target: &Target, plan: &str, counts: [usize; 2]) {
    let selected = lower_to(program, target, &with_plan(program, target, plan), Stage::Select).unwrap();
    crate::assert_agrees_with_evaluator(program, &evaluated(&selected));
    let (mut graph, root) = selected.into_parts();
    let root = graph.without_generic_ops(root).unwrap();
    for ((op, cause), count) in
        [(Op::Barrier, "a barrier is missing"), (Op::Wait, "a wait is missing")].into_iter().zip(counts)
    {
        let all: Vec<_> = graph.postorder(root).into_iter().filter(|&id| graph.op(id) == op).collect();
        assert_eq!(all.len(), count, "{op}");
        for id in all {
            let (mut graph, earlier) = (graph.clone(), &graph.sources(id)[usize::from(op == Op::Wait)..]);
            let nothing = graph.apply(Op::Order, earlier);
            let root = graph.replace(root, &[(id, nothing)]);
            let error = run(&Program::from_root(graph, root).unwrap()).unwrap_err().to_string();
            assert!(error.contains(cause), "{error}");
        }
    }
}

pub fn trials() -> Vec<Trial> {
    let mut trials = Vec::new();
    for (name, program, device, plan, counts) in cases() {
        let own = program.clone();
        trials.push(test(format!("waits::{name}"), move || each_is_needed(&own, &target(device), plan, counts)));
        trials.push(on_card(format!("plan_{name}"), device, move |card| {
            let mut options = uopc::CompileOptions::default();
            options.lower = with_plan(&program, card.target().unwrap(), plan);
            crate::assert_agrees_with_evaluator(&program, &card.compile_with(&program, &options).unwrap());
        }));
    }
    trials.push(test("waits::packed_weights_and_their_scales_are_fetched_ahead", || {
        let (program, target) = (Program::parse("packed", PACKED).unwrap(), target("cuda:sm_90a"));
        let options = with_plan(&program, &target, "matrix 64 16 128 3 2 unpacking");
        let selected = listing(&program, &target, &options, Stage::Select).unwrap();
        let product = selected.split("\nkernel ").find(|kernel| kernel.contains("= wgmma.fragments(")).unwrap();
        assert!(product.contains("local<u8, size") && product.contains("= cp.async.ca("), "{product}");
        crate::assert_agrees_with_evaluator(&program, &evaluated(&Program::parse("selected", &selected).unwrap()));
    }));
    trials.push(test("waits::a_plan_is_short_for_its_steps", || {
        let (program, target) = (product("f16", [72, 72, 584], false), target("cuda:sm_90a"));
        let at = |plan: &str, stage| listing(&program, &target, &with_plan(&program, &target, plan), stage).unwrap();
        for (plan, first) in [
            ("matrix 128 128 64 4 2", "matrix 128 128 64 boxes staged"),
            ("matrix 64 64 64 4 2", "matrix 64 64 64 staged"),
        ] {
            let plain = at(first, Stage::Schedule);
            assert!(plain.contains(first) && !plain.contains("async"));
            let steps = format!("{first}; pipeline p0 4 2");
            assert!(at(&steps, Stage::Schedule).contains(&steps));
            assert_eq!(at(&steps, Stage::Source), at(plan, Stage::Source));
            crate::assert_agrees_with_evaluator(
                &program,
                &evaluated(&Program::parse("plain", &at(first, Stage::Select)).unwrap()),
            );
        }
    }));
    trials.push(test("waits::no_box_is_fetched_past_the_last_step", || {
        let (program, target) = (product("f16", [72, 72, 584], false), target("cuda:sm_90a"));
        let source = listing(&program, &target, &with_plan(&program, &target, "matrix 128 128 64 4 2"), Stage::Source);
        let source = source.unwrap();
        let (_, steady) = source.split_once("nounroll").unwrap();
        let (before, _) = steady.split_once("cp.async.bulk.tensor").unwrap();
        let (_, bytes) = before.split_once("expect_tx.shared::cta.b64 _, [filling], ").unwrap();
        assert!(bytes.starts_with('%') && bytes.contains(" bra after"), "{before}");
    }));
    trials.push(test("waits::a_kernel_prepares_before_it_waits_for_the_last_and_reads_after", || {
        let (program, target) = (product("f16", [72, 72, 584], false), target("cuda:sm_90a"));
        let source = listing(&program, &target, &with_plan(&program, &target, "matrix 128 128 64 4 2"), Stage::Source);
        let source = source.unwrap();
        let (producer, consumers) = source.split_once("consumers:").unwrap();
        let early = [producer, consumers].map(|own| own.split_once("griddepcontrol.wait").unwrap().0);
        assert!(early[0].contains("mbarrier.init") && early[0].contains("prefetch.tensormap"), "{source}");
        assert!(early.iter().all(|own| !own.contains("global")), "{source}");
    }));
    trials.push(test("waits::a_factor_that_stays_in_registers_is_kept_from_wgmma", || {
        let renewed = HELD_FACTOR.replace("(a, j * 32)", "(a, (j + t) % 128 * 32)");
        let renewed = renewed.replace("f16, size 32 registers>()", "f16, size 32 registers>(t)");
        for (text, instruction) in [(HELD_FACTOR, "= mma.sync("), (&renewed, "= wgmma.fragments(")] {
            let program = Program::parse("held", text).unwrap();
            let selected = listing(&program, &target("cuda:sm_90a"), &Options::default(), Stage::Select).unwrap();
            assert!(selected.contains(instruction), "{selected}");
            crate::assert_agrees_with_evaluator(&program, &evaluated(&Program::parse("selected", &selected).unwrap()));
        }
    }));
    trials.push(on_card("held_factor".into(), "cuda:sm_90a", |card| {
        let program = Program::parse("held", HELD_FACTOR).unwrap();
        crate::assert_agrees_with_evaluator(&program, &card.compile(&program).unwrap());
    }));
    trials.push(test("waits::stored_steps_after_a_plan_find_their_axes", || {
        // As release 0.1.0 reads and numbers them.
        let steps =
            "group p0 matrix 64 16 64 4 2; split r3 2 mask; merge r3 r41; group p4 share 64 1 1; group p5 share 64 1 1";
        let tuning = Tuning::parse("stored", &format!("tuning 1\ncuda:sm_90,132 4d6160eac16cee24 {steps}")).unwrap();
        let options = Options::default().with_tuning(tuning);
        let listed = listing(&crate::kernel("product_odd"), &target("cuda:sm_90a"), &options, Stage::Schedule).unwrap();
        assert!(listed.contains(steps), "{listed}");
    }));
    trials.push(test("waits::a_loop_that_a_user_wrote_can_be_pipelined", || {
        let (program, target) = (Program::parse("sums", STAGED_SUMS).unwrap(), target("cuda:sm_80"));
        each_is_needed(&program, &target, "pipeline p0 3 2", [1, 2]);
        let source =
            listing(&program, &target, &with_plan(&program, &target, "pipeline p0 3 2"), Stage::Source).unwrap();
        assert!(source.contains("cp.async.ca"), "{source}");
    }));
    trials.push(test("waits::a_target_that_lists_nothing_gets_loops", || {
        let plain = uopc::Registry::new().target("cuda:sm_90a").unwrap().unwrap().with_spaces(&[]).with_engines(&[]);
        let plain = plain.with_warps(Warps::new(4, 200 << 10).with_matrix_units());
        for (_, program, _, plan, _) in cases().into_iter().step_by(4) {
            let scheduled = lower_to(
                &program,
                &target("cuda:sm_90a"),
                &with_plan(&program, &target("cuda:sm_90a"), plan),
                Stage::Schedule,
            );
            let lowered = lower_to(&scheduled.unwrap(), &plain, &Options::default(), Stage::Guard).unwrap();
            let graph = lowered.graph();
            assert!(
                graph
                    .postorder(lowered.root())
                    .into_iter()
                    .all(|id| !graph.op(id).is_collective() && graph.space(id).is_none())
            );
            crate::assert_agrees_with_evaluator(&program, &evaluated(&lowered));
        }
    }));
    trials
}
