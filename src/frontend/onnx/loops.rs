//! `Scan` and the recurrent layers, as a `Loop` between two nodes.

use super::graph::{Attribute, Node, Slot};
use super::operators::{self, Operator, Recurrence, Run};
use super::read::Reader;
use crate::error::{Result, ensure};

/// Adds the nodes that stand for one.
pub(super) fn rewrite(reader: &mut Reader<'_>, node: Node, nodes: &mut Vec<Node>) -> Result<()> {
    match node.operator.run {
        Run::Scan => scan(reader, &node, nodes),
        Run::Recurrent(recurrence) => recurrent(reader, &node, recurrence, nodes),
        _ => {
            nodes.push(node);
            Ok(())
        }
    }
}

fn fresh(reader: &mut Reader<'_>, count: usize) -> Vec<Slot> {
    (0..count).map(|_| reader.values.add("")).collect()
}

fn given(slots: &[&[Slot]]) -> Vec<Option<Slot>> {
    slots.concat().into_iter().map(Some).collect()
}

/// A node with the name and the plain attributes of another.
fn part(whole: &Node, operator: &'static Operator, inputs: Vec<Option<Slot>>, outputs: Vec<Option<Slot>>) -> Node {
    let attributes =
        whole.attributes.iter().filter(|(_, value)| !matches!(value, Attribute::Graph(_))).cloned().collect();
    Node { label: whole.label.clone(), operator, opset: whole.opset, inputs, outputs, attributes }
}

/// A loop of `count` steps, whose body takes the step's number and then what it carries.
struct Counted<'a> {
    count: Slot,
    initial: &'a [Option<Slot>],
    results: Vec<Option<Slot>>,
    takes: Vec<Slot>,
    gives: Vec<Slot>,
    body: Vec<Node>,
}

impl Counted<'_> {
    fn node(mut self, reader: &mut Reader<'_>, whole: &Node) -> Result<Node> {
        let goes_on = reader.values.add("");
        self.takes.insert(1, goes_on);
        self.gives.insert(0, goes_on);
        let body = Attribute::Graph(reader.ordered(self.takes, self.gives, self.body)?.into());
        let inputs = [&[Some(self.count), None], self.initial].concat();
        Ok(Node {
            attributes: vec![("body".into(), body)],
            ..part(whole, operators::find("", "Loop")?, inputs, self.results)
        })
    }
}

fn scan(reader: &mut Reader<'_>, node: &Node, nodes: &mut Vec<Node>) -> Result<()> {
    ensure!(node.opset >= 9, Unsupported, "Scan is not supported before opset 9");
    let (body, scanned) = (node.graph("body")?, node.count("num_scan_inputs", None)? as usize);
    let carried = node.inputs.len().saturating_sub(scanned);
    let fits = carried + scanned == node.inputs.len()
        && body.inputs.len() == node.inputs.len()
        && (carried..=body.outputs.len()).contains(&node.outputs.len());
    ensure!(fits, Invalid, "its inputs and outputs do not fit those of its body");
    let [counter, sequences, stacks] = [2, scanned, node.outputs.len() - carried].map(|count| fresh(reader, count));
    let [start, pick, finish] = &operators::SCAN;
    let picks = sequences.iter().zip(&body.inputs[carried..]);
    let picks = picks.map(|(&all, &one)| part(node, pick, given(&[&[all, counter[1]]]), vec![Some(one)]));
    let counted = Counted {
        count: counter[0],
        initial: &node.inputs[..carried],
        results: [&node.outputs[..carried], &given(&[&stacks])].concat(),
        takes: [&counter[1..], &body.inputs[..carried]].concat(),
        gives: body.outputs[..node.outputs.len()].to_vec(),
        body: picks.chain(body.nodes.iter().cloned()).collect(),
    };
    nodes.push(part(node, start, node.inputs[carried..].to_vec(), given(&[&counter[..1], &sequences])));
    nodes.push(counted.node(reader, node)?);
    nodes.push(part(node, finish, given(&[&stacks]), node.outputs[carried..].to_vec()));
    Ok(())
}

fn recurrent(
    reader: &mut Reader<'_>,
    node: &Node,
    recurrence: &'static Recurrence,
    nodes: &mut Vec<Node>,
) -> Result<()> {
    let [count, initial, context, step, before, after, last] = [(); 7].map(|()| reader.values.add(""));
    let [rows, stacks] = [(); 2].map(|()| {
        recurrence.stacked.iter().map(|&output| node.wants(output).then(|| reader.values.add(""))).collect::<Vec<_>>()
    });
    let counted = Counted {
        count,
        initial: &[Some(initial)],
        results: [last].into_iter().chain(stacks.iter().flatten().copied()).map(Some).collect(),
        takes: vec![step, before],
        gives: [after].into_iter().chain(rows.iter().flatten().copied()).collect(),
        body: vec![part(
            node,
            &recurrence.step,
            given(&[&[step, before, context]]),
            [vec![Some(after)], rows].concat(),
        )],
    };
    nodes.push(part(node, &recurrence.start, node.inputs.clone(), given(&[&[count, initial, context]])));
    nodes.push(counted.node(reader, node)?);
    nodes.push(part(node, &recurrence.finish, [given(&[&[last, context]]), stacks].concat(), node.outputs.clone()));
    Ok(())
}
