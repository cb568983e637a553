//! Runs a folder's selected kernels on the evaluator, by the meanings of their instructions.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::renderer::InstructionSet;
use crate::backends::interp::Interp;
use crate::error::{Result, bail};
use crate::exec::{Backend, Compiler, Description, Driver, Kernel, Queue, QueueRequest};
use crate::lower::Selection;
use crate::lower::render::{self, Renderer};
use crate::rewrite::PatternMatcher;
use crate::uop::{Code, Graph, Id, Op, OpDecl};

pub(super) fn open(own: Description, set: Arc<InstructionSet>) -> Result<Arc<dyn Driver>> {
    let interp = Interp.open(None)?;
    let target = own.target.map(|target| target.with_renderer(AsGraph(set)));
    let description = Description::new(own.summary + ", on the evaluator", target, interp.description().queues);
    Ok(Arc::new(Evaluating { description, interp }))
}

/// Gives the selected kernel as `.uop` text, once it is known that the device's own could be written.
struct AsGraph(Arc<InstructionSet>);

impl Renderer for AsGraph {
    fn select(&self, selection: &mut Selection<'_>) -> Result<()> {
        self.0.select(selection)
    }

    fn render(&self, kernel: &render::Kernel<'_>) -> Result<String> {
        self.0.render(kernel)?;
        let mut graph = kernel.graph.clone();
        let in_slot =
            |(&(param, _), slot): (&(Id, _), u32)| (param, graph.param(graph.dtype(param), slot, graph.size(param)));
        let params: Vec<(Id, Id)> = kernel.params.iter().zip(0..).map(in_slot).collect();
        let mut body = graph.replace(kernel.body, &params);
        if !kernel.vars.is_empty() {
            // A kernel takes its variables in the order in which it names them, and selection may have changed that.
            let named = graph.apply(Op::Order, kernel.vars);
            body = graph.apply(Op::Group, &[named, body]);
        }
        let root = graph.kernel(kernel.name, body);
        graph.take_error().map(|()| graph.display(root).to_string())
    }

    fn check_spelling(&self, op: &OpDecl) -> Result<()> {
        self.0.check_spelling(op)
    }

    fn rules(&self) -> PatternMatcher {
        self.0.rules()
    }
}

struct Evaluating {
    description: Description,
    interp: Arc<dyn Driver>,
}

struct AsItIs;

impl Compiler for AsItIs {
    fn identity(&self) -> Result<String> {
        Ok(String::new())
    }

    fn compile(&self, code: &Code) -> Result<Vec<u8>> {
        Ok(code.source.clone().into())
    }
}

impl Driver for Evaluating {
    fn description(&self) -> Description {
        self.description.clone()
    }

    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        Some(Arc::new(AsItIs))
    }

    fn check_requirements(&self, _: &str) -> Result<()> {
        bail!(Unsupported, "a saved executable runs on the library that its backend folder names, not on the evaluator")
    }

    unsafe fn load(&self, name: &str, binary: &[u8]) -> Result<Box<dyn Kernel>> {
        let (graph, kernel) = Graph::parse(name, &String::from_utf8_lossy(binary))?;
        self.interp.load_unlowered(&graph, kernel)
    }

    fn open_queue(&self, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        self.interp.open_queue(request)
    }
}
