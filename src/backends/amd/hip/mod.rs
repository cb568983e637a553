//! Device `hip`: launches and copies on the streams of the HIP runtime.

pub(crate) mod api;
mod context;
mod queue;

use std::sync::{Arc, LazyLock};

use super::batch::{helpers, on_queue};
use super::driver::driver;
use crate::encode::{CopyQueue, QueueModel};
use crate::error::Result;
use crate::exec::Driver;
use crate::rewrite::PatternMatcher;
use crate::uop::Command;
use context::Context;

pub(super) fn queue_model() -> Result<QueueModel> {
    static RULES: LazyLock<Result<PatternMatcher>> = LazyLock::new(|| {
        let helpers = on_queue(helpers(api::CONSTANTS), "hip", |build, nodes| {
            let sources = [&[nodes[0], build.symbol("runtime")], &nodes[1..]].concat();
            build.graph.command(Command::CCall, &sources)
        });
        PatternMatcher::parse_with("amd/hip/queue.rules", include_str!("queue.rules"), helpers)
    });
    let mut model = QueueModel::new(RULES.clone()?);
    // The runtime stages a copy itself where two cards cannot reach each other.
    (model.copy_queue, model.peer_group, model.alignment) = (CopyQueue::External, Some("hip".into()), 256);
    model.handles_are_addresses = true;
    Ok(model)
}

pub(super) fn count() -> usize {
    api::system().and_then(|api| Context { api, card: 0 }.count()).unwrap_or(0) as usize
}

pub(super) fn open(card: usize) -> Result<Arc<dyn Driver>> {
    open_on(api::system()?, card)
}

pub(crate) fn open_on(api: Arc<dyn api::Hip>, card: usize) -> Result<Arc<dyn Driver>> {
    let context = Context { api, card: card.try_into().unwrap_or(i32::MAX) };
    let architecture = context.prepare()?;
    driver(Arc::new(context), &architecture, "the HIP runtime", queue_model()?)
}
