//! Device `hip`: graphs and copies on the streams of the HIP runtime.

pub(crate) mod api;
mod context;
mod graph;
mod queue;

use std::ffi::CString;
use std::sync::{Arc, LazyLock};

use super::batch::{helpers, on_queue};
use super::code_object::CodeObject;
use super::driver::{Card, driver};
use super::services::Loaded;
use crate::encode::{CopyQueue, Order, QueueModel, task_graph};
use crate::error::Result;
use crate::exec::kit::{CopyEngine, StagedCopier, StatusCodes};
use crate::exec::{Driver, Queue, QueueRequest};
use crate::rewrite::PatternMatcher;
use crate::uop::Command;
use api::Hip;
use context::{Context, CopyStream, call};
use queue::HipQueue;

pub(super) fn queue_model() -> Result<QueueModel> {
    static RULES: LazyLock<Result<PatternMatcher>> = LazyLock::new(|| {
        let helpers = on_queue(helpers(api::CONSTANTS), "hip", |build, nodes| {
            let sources = [&[nodes[0], build.symbol("runtime")], &nodes[1..]].concat();
            build.graph.command(Command::CCall, &sources)
        });
        let helpers = helpers.with_function("graph_of", |found, nodes| task_graph(found.graph, nodes[0], "launcher"));
        PatternMatcher::parse_with("amd/hip/queue.rules", include_str!("queue.rules"), helpers)
    });
    let mut model = QueueModel::new(RULES.clone()?);
    // The runtime stages a copy itself where two cards cannot reach each other.
    (model.copy_queue, model.peer_group, model.alignment) = (CopyQueue::External, Some("hip".into()), 256);
    (model.order, model.handles_are_addresses) = (Order::Tasks, true);
    Ok(model)
}

pub(super) fn count() -> usize {
    api::system().and_then(|api| Context { api, card: 0 }.count()).unwrap_or(0) as usize
}

pub(super) fn open(card: usize) -> Result<Arc<dyn Driver>> {
    open_on(api::system()?, card)
}

pub(crate) fn open_on(api: Arc<dyn Hip>, card: usize) -> Result<Arc<dyn Driver>> {
    let context = Context { api, card: card.try_into().unwrap_or(i32::MAX) };
    let architecture = context.prepare()?;
    driver(Arc::new(context), &architecture, "the HIP runtime", queue_model()?)
}

impl Card for Context {
    fn copy_engine(self: &Arc<Self>) -> Result<Box<dyn CopyEngine>> {
        Ok(Box::new(CopyStream::new(self)?))
    }

    fn load(self: &Arc<Self>, code: CodeObject, _: &Arc<StagedCopier>) -> Result<Loaded> {
        let (file, name) = (code.file.to_vec(), CString::new(code.signature.name.as_str()).unwrap_or_default());
        // SAFETY: the file is a whole code object, and outlasts the module.
        unsafe {
            let module = self.own(call!(self, hipModuleLoadData(_, file.as_ptr()))?, Hip::hipModuleUnload);
            let function = call!(self, hipModuleGetFunction(_, module.handle, name.as_ptr()))?;
            Ok(Loaded::new(code, function, (module, file)))
        }
    }

    fn open_queue(self: &Arc<Self>, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(HipQueue::new(self, request)?))
    }
}
