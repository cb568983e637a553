//! Runs the rules, and answers what they ask about accesses.

use std::sync::LazyLock;

use crate::error::Result;
use crate::lower::Selection;
use crate::lower::render::Accesses;
use crate::rewrite::{Helpers, PatternMatcher};
use crate::uop::{Access, Arg, DType, Engine, Graph, Id, LaunchNeeds, Op, Space};

/// What is known of the kernel before any rule fires, and what the rules find that its launch needs.
#[derive(Default)]
pub(super) struct Facts {
    pub accesses: Accesses,
    pub items: u64,
    pub uses_wgmma: bool,
    adds_bf16: bool,
    pub needs: LaunchNeeds,
}

fn is_streamed(graph: &Graph, accesses: &Accesses, store: Id) -> bool {
    let load = graph.sources(store)[2];
    accesses.is_copied(store)
        && accesses.is(graph, graph.sources(load)[0], Access::Read)
        && accesses.run(graph, store).min(accesses.run(graph, load)) == u64::from(graph.dtype(load).lanes())
}

fn batches(Selection { graph, body, .. }: &Selection<'_>) -> Vec<(Id, Engine)> {
    let batch = |id: Id| {
        if let (Op::Async, &Arg::Engine(engine)) = (graph.op(id), graph.arg(id)) { Some((id, engine)) } else { None }
    };
    graph.postorder(*body).into_iter().filter_map(batch).collect()
}

pub(super) fn select(selection: &mut Selection<'_>) -> Result<()> {
    if !selection.assumes_alignment && batches(selection).iter().any(|&(_, engine)| engine == Engine::Box) {
        selection.expand_boxes()?;
    } else if let Some(aligned) = selection.aligned {
        selection.body = aligned;
        return selection.rewrite(&rules()?.unaligned, &mut Facts::default());
    }
    selection.place_barriers(i32::MAX as u64)?;
    selection.expose_folds()?;
    let mut facts = Facts {
        accesses: Accesses::of(selection),
        items: selection.items,
        uses_wgmma: batches(selection).iter().any(|&(_, engine)| engine == Engine::Matrix),
        adds_bf16: !selection.target.lacks(Op::Add, DType::BF16, DType::BF16),
        needs: LaunchNeeds::default(),
    };
    let has_tiles = selection.graph.may_have(&[Op::Tile]);
    selection.rewrite(if has_tiles { rules_with_tiles()? } else { &rules()?.plain }, &mut facts)?;
    selection.needs = facts.needs;
    selection.needs.aligned = facts.accesses.aligned;
    Ok(())
}

pub(super) struct Rules {
    helpers: Helpers<Facts>,
    plain: PatternMatcher<Facts>,
    pub unaligned: PatternMatcher<Facts>,
}

macro_rules! parse {
    ($file:literal, $helpers:expr) => {
        PatternMatcher::parse_with(concat!("ptx/", $file), include_str!(concat!("rules/", $file)), $helpers.clone())?
    };
}

/// Most programs have no tiles, and need not wait for these to be read.
pub(super) fn rules_with_tiles() -> Result<&'static PatternMatcher<Facts>> {
    static RULES: LazyLock<Result<PatternMatcher<Facts>>> = LazyLock::new(|| {
        let Rules { helpers, plain, .. } = rules()?;
        Ok(parse!("tensor_cores.rules", helpers) + parse!("tma.rules", helpers) + plain.clone())
    });
    RULES.as_ref().map_err(Clone::clone)
}

pub(super) fn rules() -> Result<&'static Rules> {
    static RULES: LazyLock<Result<Rules>> = LazyLock::new(|| {
        let helpers = Accesses::helpers(super::tiles::helpers(), |facts| &facts.accesses, |facts| &mut facts.accesses)
            .with_function("every_lane", |found, nodes| {
                Some(found.graph.splat(nodes[0], found.graph.dtype(nodes[1]).lanes()))
            })
            .with_function("gate", |found, nodes| {
                Some(found.graph.gate(nodes[0]).unwrap_or_else(|| found.graph.boolean(true)))
            })
            .with_function("aligned_zeros", |found, nodes| {
                found.context.accesses.take_run(found.graph, nodes[0]);
                Some(found.graph.constant(found.graph.dtype(nodes[0]), 0))
            })
            .with_predicate("is_whole", |graph, _, nodes| graph.const_float(nodes[0]).is_some_and(|c| c.fract() == 0.0))
            .with_predicate("adds_bf16", |_, facts, _| facts.adds_bf16)
            .with_predicate("in_registers", |graph, _, nodes| graph.space(nodes[0]) == Some(Space::Registers))
            .with_predicate("is_streamed", |graph, facts, nodes| is_streamed(graph, &facts.accesses, nodes[0]));
        let plain = parse!("memory.rules", helpers) + parse!("values.rules", helpers);
        let helpers = helpers.with_ops(plain.declared_ops().iter().cloned());
        Ok(Rules { unaligned: parse!("unaligned.rules", helpers), helpers, plain })
    });
    RULES.as_ref().map_err(Clone::clone)
}
