//! Runs of nodes that one operator computes better.

use hashbrown::HashMap;

use super::graph::{Node, Slot};
use super::operators;
use crate::error::Result;

/// `Log(ReduceSum(Exp(x)))`, as exporters and ONNX's own functions spell it, loses a sum's small terms beside a 1.
pub(super) fn join(nodes: &mut [Node]) -> Result<()> {
    let makers: HashMap<Slot, usize> =
        (0..).zip(&*nodes).filter_map(|(at, node)| Some((node.results().next()?, at))).collect();
    let [log, sum, exp, joined] = ["Log", "ReduceSum", "Exp", "ReduceLogSumExp"].map(|name| operators::find("", name));
    let (log, sum, exp, joined) = (log?, sum?, exp?, joined?);
    for at in 0..nodes.len() {
        let source = |node: &Node, operator| {
            Some(&nodes[*makers.get(&(*node.inputs.first()?)?)?]).filter(|maker| std::ptr::eq(maker.operator, operator))
        };
        let total = Some(&nodes[at]).filter(|node| std::ptr::eq(node.operator, log)).and_then(|node| source(node, sum));
        if let Some((total, [powered])) = total.and_then(|total| Some((total, &source(total, exp)?.inputs[..]))) {
            let inputs = [&[*powered], &total.inputs[1..]].concat();
            nodes[at] = Node { operator: joined, inputs, outputs: nodes[at].outputs.clone(), ..total.clone() };
        }
    }
    Ok(())
}
