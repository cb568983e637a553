//! A `tasks` command as the calls that build a driver's graph.

use super::at_link;
use crate::uop::{Command, DType, Graph, Id, IdMap};

fn number(graph: &mut Graph, value: usize) -> Id {
    graph.constant(DType::U64, value as u64)
}

/// For queue rules: the handle of a driver's graph for a `tasks` command whose commands have become `words`. It is
/// instantiated when linking, and a task is set again whenever its words change. The queue has these symbols:
///
/// - `create_graph(owner, number, tasks, &handle)`, where `owner` is the symbol of that name, and `destroy_graph(handle)`
/// - `set_task(handle, position, words, bytes)`, with the number of tasks that it follows and their positions first
/// - `instantiate_graph(handle)`
pub fn task_graph(graph: &mut Graph, tasks: Id, owner: &str) -> Option<Id> {
    let (queue, tasks) = graph.sources(tasks).split_first().map(|(&queue, tasks)| (queue, tasks.to_vec()))?;
    let [owner, create, destroy, set, instantiate] =
        [owner, "create_graph", "destroy_graph", "set_task", "instantiate_graph"].map(|name| graph.symbol(queue, name));
    // The first task's number tells this graph from others of its size.
    let (first, count) = (graph.sources(*tasks.first()?)[1], number(graph, tasks.len()));
    let result = graph.command(Command::Result, &[]);
    let created = graph.command(Command::Prepare, &[create, owner, first, count, result]);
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
