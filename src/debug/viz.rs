//! Lowering as one self-contained web page.

use std::sync::Arc;

use hashbrown::HashMap;
use serde::Serialize;

use super::dot::{label, shown_dtype};
use crate::encode::QUEUED;
use crate::error::{Error, ErrorKind, Result};
use crate::lower::{Options, Stage, Target, lower_observed};
use crate::rewrite::{Observer, Rule};
use crate::uop::{Arg, Graph, Id, Program};

/// An endless rewrite has tens of thousands of firings, of which the first show how it began.
const MOST_FAILED_FIRINGS: usize = 500;

/// What the page's script reads. Nodes are positions in `nodes`, and kernels in `kernels`.
#[derive(Default, Serialize)]
struct Recording {
    title: String,
    error: Option<String>,
    /// A label, a dtype and sources.
    nodes: Vec<(String, String, Vec<usize>)>,
    kernels: Vec<Kernel>,
    /// The kernel at hand, and its firings since its last stage.
    #[serde(skip)]
    current: Option<usize>,
    #[serde(skip)]
    pending: Vec<Firing>,
    /// By fingerprint, for kernels are lowered in graphs of their own.
    #[serde(skip)]
    positions: HashMap<u64, usize>,
    /// The kernels by their names in the program, and by those of their code.
    #[serde(skip)]
    named: HashMap<String, Vec<usize>>,
    #[serde(skip)]
    symbols: HashMap<String, usize>,
}

#[derive(Default, Serialize)]
struct Kernel {
    name: String,
    sections: Vec<Section>,
    /// Those that are made of it.
    onward: Vec<usize>,
    /// The last stage that it has begun.
    #[serde(skip)]
    reached: Option<Stage>,
}

/// One stage of one kernel.
#[derive(Serialize)]
struct Section {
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

    fn to_page(&self) -> Result<String> {
        let data = serde_json::to_string(self).map_err(|error| Error::new(ErrorKind::Io, error.to_string()))?;
        // Without `<`, no name can end the script element that holds it.
        let data = data.replace('<', "\\u003c");
        Ok(include_str!("viz.html").replace("/*SCRIPT*/", include_str!("viz.js")).replace("/*DATA*/", &data))
    }

    fn new_kernel(&mut self, name: &str) -> usize {
        self.kernels.push(Kernel { name: name.into(), ..Kernel::default() });
        self.kernels.len() - 1
    }

    fn close(&mut self, kernel: usize, stage: &str, root: Option<usize>, text: String) {
        let firings = std::mem::take(&mut self.pending);
        self.kernels[kernel].sections.push(Section { stage: stage.into(), root, text, firings });
    }

    /// The kernel that a scheduled piece belongs to. One that a schedule has hoisted is new.
    fn piece(&mut self, symbol: &str, whole: usize) -> usize {
        if let Some(&known) = self.symbols.get(symbol) {
            return known;
        }
        let own = if symbol.contains("__stage") { self.new_kernel(symbol) } else { whole };
        self.kernels[whole].onward.extend((own != whole).then_some(own));
        *self.symbols.entry_ref(symbol).or_insert(own)
    }
}

impl Observer for Recording {
    fn began(&mut self, stage: &str, name: &str, parts: &[Arc<str>]) {
        if !self.pending.is_empty() {
            let between = self.new_kernel("(between kernels)");
            self.close(between, stage, None, "These rules fired while kernels were joined and reshaped.".into());
        }
        if stage == QUEUED {
            self.current = Some(self.new_kernel(&format!("(commands of {name})")));
            return;
        }
        let stage = stage.parse().ok();
        let earlier = |name: &str| self.named.get(name).into_iter().flatten().copied();
        let same = earlier(name).find(|&kernel| self.kernels[kernel].reached < stage);
        let parts = parts.iter().flat_map(|part| earlier(part)).filter(|&part| self.kernels[part].reached < stage);
        let parts: Vec<usize> = parts.filter(|&part| Some(part) != same && self.kernels[part].name != name).collect();
        let own = same.unwrap_or_else(|| {
            self.named.entry_ref(name).or_default().push(self.kernels.len());
            self.new_kernel(name)
        });
        for part in parts {
            let onward = &mut self.kernels[part].onward;
            onward.extend((!onward.contains(&own)).then_some(own));
        }
        (self.kernels[own].reached, self.current) = (stage, Some(own));
    }

    fn stage(&mut self, name: &str, graph: &Graph, kernel: Id) {
        let Some(mut own) = self.current else { return };
        if self.kernels[own].reached >= Some(Stage::Schedule) {
            own = self.piece(graph.name(kernel).unwrap_or_default(), own);
        }
        let root = self.add(graph, kernel);
        self.close(own, name, Some(root), graph.display(kernel).to_string());
        self.current.take_if(|_| name.parse().is_ok_and(|stage: Stage| stage < Stage::Schedule));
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
    page_and_failure(program, target, options, |_, _| Ok(())).map(|(page, _)| page)
}

/// The page, and the error that it shows. `encode` takes the lowered program on through its queue rules.
pub(crate) fn page_and_failure(
    program: &Program,
    target: &Target,
    options: &Options,
    encode: impl FnOnce(&Program, &mut dyn Observer) -> Result<()>,
) -> Result<(String, Option<Error>)> {
    let mut recording =
        Recording { title: format!("{} for {}", program.name(), target.name()), ..Recording::default() };
    let lowered = lower_observed(program, target, options, Stage::Source, &mut recording);
    let lowered = lowered.and_then(|lowered| {
        for id in lowered.graph().postorder(lowered.root()) {
            let Arg::Code(code) = lowered.graph().arg(id) else { continue };
            let symbol = code.name.strip_prefix("uop_").unwrap_or(&code.name);
            let own = recording.symbols.get(symbol).copied().unwrap_or_else(|| recording.new_kernel(symbol));
            // What is left fired while code for unaligned buffers was selected.
            recording.pending.clear();
            recording.close(own, Stage::Source.name(), None, code.source.clone());
        }
        recording.current = None;
        encode(&lowered, &mut recording)
    });
    if let Err(error) = &lowered {
        recording.pending.truncate(MOST_FAILED_FIRINGS);
        let own = recording.current.unwrap_or_else(|| recording.new_kernel("(failed)"));
        recording.close(own, "error", None, error.to_string());
        recording.error = Some(error.to_string());
    }
    for own in 0..recording.kernels.len() {
        if recording.kernels[own].sections.is_empty() {
            recording.close(own, "error", None, "It was not lowered.".into());
        }
    }
    Ok((recording.to_page()?, lowered.err()))
}

/// An HTML page that draws a node and all under it, beside its text. It loads nothing.
pub fn graph_page(graph: &Graph, root: Id) -> Result<String> {
    let mut recording = Recording::default();
    let (own, node) = (recording.new_kernel("graph"), recording.add(graph, root));
    recording.close(own, "graph", Some(node), graph.display(root).to_string());
    recording.to_page()
}
