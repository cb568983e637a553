//! Lowering as one self-contained web page, and graphs as DOT.

use std::fmt::Write;

use hashbrown::{HashMap, HashSet};
use serde::Serialize;

use crate::error::{Error, ErrorKind, Result};
use crate::lower::{Options, Stage, Target, lower_observed};
use crate::rewrite::{Observer, Rule};
use crate::uop::{Arg, DType, Graph, Id, IdMap, Op, Program};

/// The op and argument of a node, or the name of a leaf.
fn label(graph: &Graph, id: Id) -> String {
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

fn shown_dtype(graph: &Graph, id: Id) -> String {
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

/// What the page's script reads. Nodes are positions in `nodes`.
#[derive(Default, Serialize)]
struct Recording {
    title: String,
    error: Option<String>,
    /// A label, a dtype and sources.
    nodes: Vec<(String, String, Vec<usize>)>,
    sections: Vec<Section>,
    #[serde(skip)]
    pending: Vec<Firing>,
    /// By fingerprint, for kernels are lowered in graphs of their own.
    #[serde(skip)]
    positions: HashMap<u64, usize>,
    #[serde(skip)]
    seen: HashSet<(String, usize)>,
}

/// One stage of one kernel.
#[derive(Serialize)]
struct Section {
    kernel: String,
    stage: String,
    root: Option<usize>,
    text: String,
    firings: Vec<Firing>,
}

#[derive(Serialize)]
struct Firing {
    rule: String,
    place: String,
    nodes: [usize; 2],
    texts: [String; 2],
}

impl Recording {
    fn add(&mut self, graph: &Graph, root: Id) -> usize {
        for id in graph.postorder_where(root, |id| !self.positions.contains_key(&graph.fingerprint(id))) {
            let sources = graph.sources(id).iter().map(|&source| self.positions[&graph.fingerprint(source)]).collect();
            self.positions.insert(graph.fingerprint(id), self.nodes.len());
            self.nodes.push((label(graph, id), shown_dtype(graph, id), sources));
        }
        self.positions[&graph.fingerprint(root)]
    }

    fn close(&mut self, kernel: &str, stage: &str, root: Option<usize>, text: String) {
        let firings = std::mem::take(&mut self.pending);
        self.sections.push(Section { kernel: kernel.into(), stage: stage.into(), root, text, firings });
    }
}

impl Observer for Recording {
    fn stage(&mut self, name: &str, graph: &Graph, kernel: Id) {
        let root = self.add(graph, kernel);
        if self.seen.insert((name.into(), root)) {
            self.close(graph.name(kernel).unwrap_or_default(), name, Some(root), graph.display(kernel).to_string());
        }
        self.pending.clear();
    }

    fn fired(&mut self, rule: &Rule, graph: &Graph, before: Id, after: Id) -> Result<()> {
        let nodes = [before, after].map(|id| self.add(graph, id));
        let texts = [before, after].map(|id| graph.brief(id).to_string());
        self.pending.push(Firing {
            rule: rule.name().into(),
            place: format!("{}:{}", rule.file(), rule.line()),
            nodes,
            texts,
        });
        Ok(())
    }
}

/// An HTML page that steps through the stages and firings of each kernel. It loads nothing.
///
/// Where lowering fails, the page shows the error and all that led to it.
pub fn page(program: &Program, target: &Target, options: &Options) -> Result<String> {
    let mut recording =
        Recording { title: format!("{} for {}", program.name(), target.name()), ..Recording::default() };
    match lower_observed(program, target, options, Stage::Source, &mut recording) {
        Ok(lowered) => {
            for id in lowered.graph().postorder(lowered.root()) {
                if let Arg::Code(code) = lowered.graph().arg(id) {
                    let kernel = code.name.strip_prefix("uop_").unwrap_or(&code.name);
                    recording.close(kernel, Stage::Source.name(), None, code.source.clone());
                }
            }
        }
        Err(error) => {
            // An endless rewrite has tens of thousands of firings, of which the first show how it began.
            recording.pending.truncate(500);
            recording.close("(failed)", "error", None, error.to_string());
            recording.error = Some(error.to_string());
        }
    }
    let data = serde_json::to_string(&recording).map_err(|error| Error::new(ErrorKind::Io, error.to_string()))?;
    // Without `<`, no name can end the script element that holds it.
    let data = data.replace('<', "\\u003c");
    Ok(include_str!("viz.html").replace("/*SCRIPT*/", include_str!("viz.js")).replace("/*DATA*/", &data))
}
