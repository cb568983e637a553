//! Graphs as DOT, and the labels of their nodes.

use std::fmt::Write;

use crate::uop::{Arg, DType, Graph, Id, IdMap, Op};

/// The op and argument of a node, or the name of a leaf.
pub(super) fn label(graph: &Graph, id: Id) -> String {
    let (op, name) = (graph.op(id), graph.name(id).map(|name| format!("{:.60}", name.escape_debug().to_string())));
    match (graph.arg(id), name) {
        (Arg::Axis { id, kind }, _) => format!("{} r{id}", kind.name()),
        (Arg::Memory { size, .. }, _) => format!("{}[{size}]", graph.brief(id)),
        (Arg::Placed { size, space, .. }, _) => format!("{}[{size}] {}", graph.brief(id), space.name()),
        (Arg::Engine(engine), _) => format!("{op} {}", engine.name()),
        (Arg::Layout(layout), _) => format!("{op} {:?}", layout.sides()),
        (Arg::Fold(fold), _) => format!("{op} {fold}"),
        (_, Some(name)) if matches!(op, Op::Var | Op::Custom | Op::Effect) => name,
        (_, Some(name)) => format!("{op} {name}"),
        _ if op == Op::Const => graph
            .const_int(id)
            .filter(|_| graph.dtype(id).is_int())
            .map_or_else(|| graph.brief(id).to_string(), |value| value.to_string()),
        _ => op.to_string(),
    }
}

pub(super) fn shown_dtype(graph: &Graph, id: Id) -> String {
    if graph.dtype(id) == DType::VOID { String::new() } else { graph.dtype(id).to_string() }
}

/// The node and everything under it, for Graphviz.
pub fn dot(graph: &Graph, root: Id) -> String {
    let order = graph.postorder(root);
    let numbers: IdMap<usize> = order.iter().enumerate().map(|(number, &id)| (id, number)).collect();
    let mut text = String::from("digraph uop {\n  node [shape=box, fontname=monospace];\n");
    for (number, &id) in order.iter().enumerate() {
        let quoted = label(graph, id).replace('\\', "\\\\").replace('"', "\\\"").replace('&', "&amp;");
        let _ = writeln!(text, "  n{number} [label=\"{quoted}\\n{}\"];", shown_dtype(graph, id));
        for (position, source) in graph.sources(id).iter().enumerate() {
            let _ = writeln!(text, "  n{} -> n{number} [headlabel={position}];", numbers[source]);
        }
    }
    text + "}\n"
}
