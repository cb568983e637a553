//! Runs the rules, and answers what they ask about accesses.

use std::sync::LazyLock;

use crate::error::Result;
use crate::lower::Selection;
use crate::lower::analysis::{Alignments, displaced};
use crate::rewrite::{Helpers, Match, PatternMatcher};
use crate::uop::{Access, Arg, DType, Engine, Graph, Id, IdSet, LaunchNeeds, Op, Space};

/// What is known of the kernel before any rule fires, and what the rules find that its launch needs.
#[derive(Default)]
pub(super) struct Facts {
    pub params: Vec<(Id, Access)>,
    pub items: u64,
    pub uses_wgmma: bool,
    adds_bf16: bool,
    pub needs: LaunchNeeds,
    assumes_alignment: bool,
    alignments: Alignments,
    /// The stores that belong to a batch of copies.
    batched: IdSet,
}

impl Facts {
    /// Notes that a param must be aligned, and returns its position among the arguments.
    pub fn align(&mut self, param: Id) -> Option<usize> {
        let position = self.params.iter().position(|&(own, _)| own == param)?;
        if let Err(at) = self.needs.aligned.binary_search(&position) {
            self.needs.aligned.insert(at, position);
        }
        Some(position)
    }

    /// The lanes of an access that one instruction can move.
    fn run(&self, graph: &Graph, access: Id) -> u64 {
        let (sources, is_vector) = (graph.sources(access), |id: Id| graph.dtype(id).is_vector());
        let moved = graph.dtype(if graph.op(access) == Op::Store { sources[2] } else { access });
        let is_aligned = self.assumes_alignment || graph.op(graph.storage(sources[0])) == Op::Local;
        if !is_aligned || is_vector(sources[1]) || graph.gate(access).is_some_and(is_vector) {
            return 1;
        }
        self.alignments.of(sources[1]).min(1 << moved.lanes().trailing_zeros()).min(16 / moved.scalar().bytes() as u64)
    }

    fn is_streamed(&self, graph: &Graph, store: Id) -> bool {
        let load = graph.sources(store)[2];
        self.batched.contains(&store)
            && self.params.contains(&(graph.storage(graph.sources(load)[0]), Access::Read))
            && self.run(graph, store).min(self.run(graph, load)) == u64::from(graph.dtype(load).lanes())
    }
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
    let batches = batches(selection);
    let on = |wanted: Engine| batches.iter().filter(move |batch| batch.1 == wanted).map(|batch| batch.0);
    let mut facts = Facts {
        params: selection.params.into(),
        items: selection.items,
        uses_wgmma: on(Engine::Matrix).next().is_some(),
        adds_bf16: !selection.target.lacks(Op::Add, DType::BF16, DType::BF16),
        needs: LaunchNeeds::default(),
        assumes_alignment: selection.assumes_alignment,
        alignments: Alignments::under(selection.graph, selection.body),
        batched: on(Engine::Copy).flat_map(|batch| selection.graph.writers(batch)).collect(),
    };
    let has_tiles = selection.graph.may_have(&[Op::Tile]);
    selection.rewrite(if has_tiles { rules_with_tiles()? } else { &rules()?.plain }, &mut facts)?;
    selection.needs = facts.needs;
    Ok(())
}

/// What an address can add to a register, in elements.
const MOST_OFFSET: u64 = 1 << 24;

fn run(found: &mut Match<Facts>, access: Id) -> u64 {
    let run = found.context.run(found.graph, access);
    if run > 1 {
        found.context.align(found.graph.storage(found.graph.sources(access)[0]));
    }
    run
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
        let helpers = super::tiles::helpers()
            .with_function("by_halves", |found, nodes| Selection::by_halves(found.graph, nodes[0]))
            .with_function("every_lane", |found, nodes| {
                Some(found.graph.splat(nodes[0], found.graph.dtype(nodes[1]).lanes()))
            })
            .with_function("storage", |found, nodes| Some(found.graph.storage(nodes[0])))
            .with_function("base", |found, nodes| Some(displaced(found.graph, nodes[0], MOST_OFFSET).0))
            .with_function("displacement", |found, nodes| {
                let (lanes, offset) =
                    (found.graph.dtype(nodes[0]).lanes(), displaced(found.graph, nodes[0], MOST_OFFSET).1);
                Some(found.graph.int(DType::INDEX.with_lanes(lanes), offset))
            })
            .with_function("gate", |found, nodes| {
                Some(found.graph.gate(nodes[0]).unwrap_or_else(|| found.graph.boolean(true)))
            })
            .with_function("run", |found, nodes| Some(run(found, nodes[0])).map(|run| found.graph.index(run as i64)))
            .with_function("aligned_zeros", |found, nodes| {
                run(found, nodes[0]);
                Some(found.graph.constant(found.graph.dtype(nodes[0]), 0))
            })
            .with_predicate("is_whole", |graph, _, nodes| graph.const_float(nodes[0]).is_some_and(|c| c.fract() == 0.0))
            .with_predicate("adds_bf16", |_, facts, _| facts.adds_bf16)
            .with_predicate("is_param", |graph, _, nodes| graph.op(graph.storage(nodes[0])) == Op::Param)
            .with_predicate("is_only_written", |graph, facts, nodes| {
                facts.params.contains(&(graph.storage(nodes[0]), Access::Write))
            })
            .with_predicate("in_registers", |graph, _, nodes| graph.space(nodes[0]) == Some(Space::Registers))
            .with_predicate("is_streamed", |graph, facts, nodes| facts.is_streamed(graph, nodes[0]));
        let plain = parse!("memory.rules", helpers) + parse!("values.rules", helpers);
        let helpers = helpers.with_ops(plain.declared_ops().iter().cloned());
        Ok(Rules { unaligned: parse!("unaligned.rules", helpers), helpers, plain })
    });
    RULES.as_ref().map_err(Clone::clone)
}
