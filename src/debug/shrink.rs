//! Smaller programs: one call on its own, shorter loops, and simpler expressions.

use super::compare::program_work;
use crate::error::Result;
use crate::uop::{Access, BufferDecl, Graph, Id, IdMap, IdSet, Op, Program, Role, Sources, verify_kernel};

/// How many smaller programs are tried.
const ATTEMPTS: usize = 600;

/// A program of these steps, which declares only what they use.
fn assemble(from: &Graph, name: &str, steps: &[Id]) -> Result<Program> {
    let mut graph = Graph::new();
    let steps: Vec<Id> = steps.iter().map(|&step| graph.import(from, step)).collect();
    let declarations: Vec<Id> =
        (0..graph.len()).map(Id::from_index).filter(|&id| matches!(graph.op(id), Op::Var | Op::Buffer)).collect();
    Program::new(graph, name, &declarations, &steps)
}

fn replaced(program: &Program, pairs: impl FnOnce(&mut Graph) -> Vec<(Id, Id)>) -> Result<Program> {
    let (mut graph, root) = program.clone().into_parts();
    let pairs = pairs(&mut graph);
    let root = graph.replace(root, &pairs);
    graph.take_error()?;
    assemble(&graph, program.name(), graph.sources(graph.sources(root)[0]))
}

/// The program with the meaning of each instruction in its place, as lowering starts with.
pub(super) fn without_instructions(program: &Program) -> Result<Program> {
    let (mut graph, root) = program.clone().into_parts();
    let root = graph.without_generic_ops(root)?;
    assemble(&graph, program.name(), graph.sources(graph.sources(root)[0]))
}

/// The program with its outputs as state, so that elements which it does not write can be compared too.
pub(super) fn with_defined_outputs(program: &Program) -> Result<Program> {
    replaced(program, |graph| {
        let as_state = |buffer: Id| {
            let decl = graph.buffer_decl(buffer).filter(|decl| decl.role == Role::Output)?.clone();
            Some((buffer, graph.buffer(graph.dtype(buffer), BufferDecl { role: Role::State, ..decl })))
        };
        program.buffers().filter_map(as_state).collect()
    })
}

/// One call as a program, over buffers that end where its accesses do.
pub(super) fn isolated(program: &Program, call: Id) -> Result<Program> {
    let from = program.graph();
    let (mut graph, args) = (Graph::new(), &from.sources(call)[1..]);
    let kernel = graph.import(from, from.sources(call)[0]);
    let mut reach: IdMap<i128> = IdMap::default();
    for access in graph.postorder(kernel).into_iter().filter(|&id| matches!(graph.op(id), Op::Load | Op::Store)) {
        let sources = graph.sources(access);
        let lanes = graph.dtype(if graph.op(access) == Op::Load { access } else { sources[2] }).lanes();
        let end = reach.entry(graph.storage(sources[0])).or_insert(1);
        *end = (graph.bounds(sources[1]).max() + i128::from(lanes)).max(*end);
    }
    let boxes = graph.postorder(kernel).into_iter().filter(|&id| graph.op(id) == Op::TileBox);
    reach.extend(boxes.map(|id| (graph.storage(id), i128::MAX)));
    let (mut pairs, mut sources) = (Vec::new(), Sources::new());
    for (slot, (param, access)) in verify_kernel(&graph, kernel)?.into_iter().enumerate() {
        let arg = args[graph.slot(param).unwrap_or(0) as usize];
        let role = match from.buffer_decl(arg).map(|decl| decl.role) {
            _ if access != Access::Read => Role::State,
            Some(Role::Weight | Role::Derived) => Role::Weight,
            _ => Role::Input,
        };
        let (dtype, size) =
            (graph.dtype(param), reach.get(&param).map_or(1, |&end| end.min(graph.size(param).into()) as u64));
        pairs.push((param, graph.param(dtype, slot as u32, size)));
        sources.push(graph.buffer(dtype, BufferDecl::new(format!("b{slot}"), role, &[size])));
    }
    sources.insert(0, graph.replace(kernel, &pairs));
    let call = graph.apply(Op::Call, &sources);
    graph.take_error()?;
    assemble(&graph, program.name(), &[call])
}

/// One call of each different kernel.
pub(super) fn distinct_calls(program: &Program) -> Vec<Id> {
    let (graph, mut seen) = (program.graph(), IdSet::default());
    let kernel = |step: Id| graph.sources(step).first().copied().filter(|&callee| graph.op(callee) == Op::Kernel);
    program
        .steps()
        .iter()
        .copied()
        .filter(|&step| kernel(step).is_some_and(|kernel| seen.insert(graph.sources(kernel)[0])))
        .collect()
}

fn with_count(program: &Program, range: Id, count: i128) -> Result<Program> {
    replaced(program, |graph| {
        let count = graph.index(count as i64);
        vec![(range, graph.with_sources(range, &[count]))]
    })
}

fn tidied(program: Program) -> Result<Program> {
    match distinct_calls(&program)[..] {
        [call] if program.steps().len() == 1 => isolated(&program, call),
        _ => Ok(program),
    }
}

/// A lone call with its longest loops halved until it takes no more work than this; `None` if that does not do.
pub(super) fn within_work(mut program: Program, most_work: u64) -> Result<Option<Program>> {
    while program_work(&program) > most_work {
        let graph = program.graph();
        let ranges = graph.postorder(program.root()).into_iter().filter(|&id| graph.op(id) == Op::Range);
        let longest = ranges.map(|range| (graph.bounds(range).max(), range)).max().filter(|&(last, _)| last > 0);
        let Some((last, range)) = longest else { return Ok(None) };
        program = tidied(with_count(&program, range, (last + 1) / 2)?)?;
    }
    Ok(Some(program))
}

#[derive(Clone, Copy)]
enum Cut {
    Isolate(Id),
    DropSteps(usize, usize),
    Count(Id, i128),
    DropRange(Id),
    Replace(Id, Id),
    Constant(Id),
}

/// Ways to make a program smaller, the boldest first.
fn cuts(program: &Program) -> Vec<Cut> {
    let (graph, steps) = (program.graph(), program.steps().len());
    let mut cuts = Vec::new();
    if steps > 1 {
        cuts.extend(distinct_calls(program).into_iter().map(Cut::Isolate));
        for length in std::iter::successors(Some(steps / 2), |length| (*length > 1).then_some(length / 2)) {
            cuts.extend(
                (0..steps).step_by(length).rev().map(|first| Cut::DropSteps(first, (first + length).min(steps))),
            );
        }
    }
    let order = graph.postorder(program.root());
    for &range in order.iter().filter(|&&id| graph.op(id) == Op::Range) {
        let count = graph.bounds(range).max() + 1;
        cuts.push(Cut::DropRange(range));
        cuts.extend(
            [2, count / 2]
                .into_iter()
                .filter(|shorter| (2..count).contains(shorter))
                .map(|shorter| Cut::Count(range, shorter)),
        );
    }
    for &id in order
        .iter()
        .rev()
        .filter(|&&id| graph.op(id).lanewise_arity().is_some() || matches!(graph.op(id), Op::Reduce | Op::Group))
    {
        cuts.extend(
            graph
                .sources(id)
                .iter()
                .filter(|&&source| graph.dtype(source) == graph.dtype(id))
                .map(|&source| Cut::Replace(id, source)),
        );
        cuts.extend((graph.op(id) != Op::Group).then_some(Cut::Constant(id)));
    }
    cuts
}

fn apply(program: &Program, cut: Cut) -> Result<Program> {
    tidied(match cut {
        Cut::Isolate(call) => return isolated(program, call),
        Cut::DropSteps(first, end) => {
            assemble(program.graph(), program.name(), &[&program.steps()[..first], &program.steps()[end..]].concat())?
        }
        Cut::Count(range, count) => with_count(program, range, count)?,
        Cut::Replace(node, source) => replaced(program, |_| vec![(node, source)])?,
        Cut::Constant(node) => replaced(program, |graph| vec![(node, graph.int(graph.dtype(node), 1))])?,
        Cut::DropRange(range) => {
            let (mut graph, root) = program.clone().into_parts();
            let root =
                graph.transform(root, |_, _| true, |graph, id, sources| without_range(graph, range, id, sources));
            graph.take_error()?;
            assemble(&graph, program.name(), graph.sources(graph.sources(root)[0]))?
        }
    })
}

/// Rebuilds a node where `range` is 0, and no loop any more.
fn without_range(graph: &mut Graph, range: Id, id: Id, sources: &[Id]) -> Id {
    let op = graph.op(id);
    if id == range {
        return graph.index(0);
    }
    let is_listed = |position: usize| {
        (op.lists_ranges() || op.closes_ranges() && position > 0) && graph.sources(id)[position] == range
    };
    let kept: Sources =
        (0..sources.len()).filter(|&position| !is_listed(position)).map(|position| sources[position]).collect();
    if op.closes_ranges() && kept.len() == 1 { kept[0] } else { graph.with_sources(id, &kept) }
}

/// The smallest program that can be reached by cuts, each of which `still_fails`.
pub(super) fn shrink(mut program: Program, mut still_fails: impl FnMut(&Program) -> bool) -> Program {
    // A cut that has worked is followed by the one in its place; those before it wait for the next sweep.
    let (mut position, mut has_shrunk) = (0, false);
    let mut all = cuts(&program);
    for _ in 0..ATTEMPTS {
        match all.get(position).map(|&cut| (cut, apply(&program, cut))) {
            Some((cut, Ok(smaller))) if still_fails(&smaller) => {
                position = if matches!(cut, Cut::Isolate(_) | Cut::DropSteps(..)) { 0 } else { position };
                (all, program, has_shrunk) = (cuts(&smaller), smaller, true);
            }
            Some(_) => position += 1,
            None if has_shrunk => (position, has_shrunk) = (0, false),
            None => break,
        }
    }
    program
}
