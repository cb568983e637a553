//! The order in which a graph's nodes run.

use hashbrown::HashMap;
use petgraph::graph::{DiGraph, NodeIndex};
use petgraph::visit::{DfsPostOrder, Walker};

use super::graph::{Node, Slot};
use crate::error::{Result, bail};

/// The nodes that the outputs need, each after those that it reads.
pub(super) fn needed_in_order(nodes: Vec<Node>, outputs: &[Slot]) -> Result<Vec<Node>> {
    let makers: HashMap<Slot, usize> =
        nodes.iter().enumerate().flat_map(|(at, node)| node.results().map(move |slot| (slot, at))).collect();
    // The last node stands for the outputs.
    let mut needs = DiGraph::<(), ()>::new();
    let end = (0..=nodes.len()).map(|_| needs.add_node(())).last().unwrap_or_default();
    let reads = nodes.iter().enumerate().flat_map(|(at, node)| node.reads().map(move |(slot, _)| (at, slot)));
    for (user, slot) in reads.chain(outputs.iter().map(|&slot| (end.index(), slot))) {
        if let Some(&maker) = makers.get(&slot) {
            needs.add_edge(NodeIndex::new(user), NodeIndex::new(maker), ());
        }
    }
    let mut order: Vec<usize> = DfsPostOrder::new(&needs, end).iter(&needs).map(NodeIndex::index).collect();
    order.pop();
    let mut is_done = vec![false; nodes.len()];
    for &at in &order {
        if needs.neighbors(NodeIndex::new(at)).any(|maker| !is_done[maker.index()]) {
            bail!(Invalid, "the graph has a cycle through {}", nodes[at]);
        }
        is_done[at] = true;
    }
    let mut nodes: Vec<Option<Node>> = nodes.into_iter().map(Some).collect();
    Ok(order.into_iter().filter_map(|at| nodes[at].take()).collect())
}
