//! The part of the queue rules that goes through a graph's tasks one by one.

use std::sync::LazyLock;

use crate::encode::{Order, QueueModel, at_link};
use crate::error::Result;
use crate::rewrite::{Helpers, PatternMatcher};
use crate::uop::{Command, DType, Graph, Id, IdMap};

pub(super) fn queue_model() -> Result<QueueModel> {
    static RULES: LazyLock<Result<PatternMatcher>> = LazyLock::new(|| {
        let helpers = Helpers::new().with_function("graph_of", |found, nodes| graph_of(found.graph, nodes[0]));
        PatternMatcher::parse_with("cuda/queue.rules", include_str!("queue.rules"), helpers)
    });
    let mut model = QueueModel::new(RULES.clone()?);
    (model.order, model.alignment) = (Order::Tasks, 256);
    model.handles_are_addresses = true;
    Ok(model)
}

fn number(graph: &mut Graph, value: usize) -> Id {
    graph.constant(DType::U64, value as u64)
}

/// The handle of a graph, which is instantiated when linking, once each of its tasks is set.
fn graph_of(graph: &mut Graph, tasks: Id) -> Option<Id> {
    let (queue, tasks) = graph.sources(tasks).split_first().map(|(&queue, tasks)| (queue, tasks.to_vec()))?;
    let [stream, create, destroy, set, instantiate] =
        ["stream", "create_graph", "destroy_graph", "set_task", "instantiate_graph"]
            .map(|name| graph.symbol(queue, name));
    // The first task's number tells this graph from others of its size.
    let (first, count) = (graph.sources(*tasks.first()?)[1], number(graph, tasks.len()));
    let result = graph.command(Command::Result, &[]);
    let created = graph.command(Command::Prepare, &[create, stream, first, count, result]);
    let handle = graph.command(Command::Owned, &[created, destroy]);
    let (mut positions, mut linked, mut bound) = (IdMap::default(), vec![handle], Vec::new());
    for (position, task) in tasks.into_iter().enumerate() {
        let (position, mut words) = (number(graph, position), vec![number(graph, graph.sources(task).len() - 3)]);
        for before in &graph.sources(task)[3..] {
            words.push(*positions.get(before)?);
        }
        words.push(graph.sources(task)[2]);
        let words = graph.command(Command::Words, &words);
        for (words, calls) in [(at_link(graph, words), &mut linked), (words, &mut bound)] {
            let [pointer, length] = [Command::Pointer, Command::Length].map(|part| graph.command(part, &[words]));
            calls.push(graph.command(Command::Prepare, &[set, handle, position, pointer, length]));
        }
        positions.insert(task, position);
    }
    let linked = graph.command(Command::With, &linked);
    let instantiated = graph.command(Command::Prepare, &[instantiate, linked]);
    Some(graph.command(Command::With, &[&[handle, instantiated], &bound[..]].concat()))
}
