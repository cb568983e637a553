//! Devices `vulkan` and `vulkan:N`. The loader is opened at run time, so nothing is needed to build this.
#![allow(unsafe_code)]

mod adapter;
mod context;
mod driver;
mod limits;
mod pipeline;
mod queue;
mod recording;
mod spirv;
mod stream;

use std::num::NonZero;
use std::sync::{Arc, LazyLock};

use crate::encode::{Order, QueueModel, at_link};
use crate::error::{Result, bail};
use crate::exec::{Backend, Compiler, Description, Driver};
use crate::rewrite::{Helpers, PatternMatcher};
use crate::uop::{Arg, DType};
use adapter::Adapter;
use context::Context;
use limits::{FEATURES, Limits};

pub(super) struct Vulkan;

/// The number of a device, whether `generic` is asked for, and what is used of a device's limits, or of none.
fn variant(text: Option<&str>) -> Result<(usize, bool, impl Fn(Option<&Limits>) -> Limits)> {
    let (mut position, mut is_generic, mut unused, mut slice) = (0, false, Vec::new(), None);
    let (mut generic, feature) = (Limits::generic(), |word: &str| FEATURES.split(' ').find(|&own| own == word));
    for part in text.iter().flat_map(|text| text.split(',')) {
        let operations = part.strip_prefix("slice=").and_then(|number| number.parse::<NonZero<u64>>().ok());
        match (part.parse(), part.strip_prefix("no-").and_then(feature), feature(part)) {
            (Ok(number), ..) => position = number,
            (_, Some(feature), _) => unused.push(feature),
            (.., Some(feature)) => generic.features.push(feature),
            _ if operations.is_some() => slice = operations,
            _ if part == "generic" => is_generic = true,
            _ => bail!(Device, "{part:?} is no number, `generic`, `slice=OPERATIONS` or [no-]feature ({FEATURES})"),
        }
    }
    Ok((position, is_generic, move |device: Option<&Limits>| {
        let device = device.unwrap_or(&generic);
        let mut limits = if is_generic { generic.clone().within(device) } else { device.clone() };
        limits.features.retain(|feature| !unused.contains(feature));
        Limits { slice: slice.map_or(limits.slice, NonZero::get), ..limits }
    }))
}

fn describe(name: &str, limits: &Limits) -> Result<Description> {
    static RULES: LazyLock<Result<PatternMatcher>> = LazyLock::new(|| {
        let helpers = Helpers::new()
            .with_function("at_link", |found, nodes| Some(at_link(found.graph, nodes[0])))
            .with_function("operations", |found, nodes| {
                let Arg::Code(code) = found.graph.arg(found.graph.sources(nodes[0])[1]).clone() else { return None };
                Some(found.graph.constant(DType::U64, code.operations))
            });
        PatternMatcher::parse_with("vulkan/queue.rules", include_str!("queue.rules"), helpers)
    });
    let mut queues = QueueModel::new(RULES.clone()?);
    (queues.order, queues.alignment, queues.handles_are_addresses) = (Order::Barriers, 256, true);
    queues.largest_allocation = limits.largest_buffer;
    let mut description = Description::new(format!("{name}{}", limits.caveats()), Some(spirv::target(limits)?), queues);
    description.runs_on_host = limits.is_cpu;
    Ok(description)
}

// SAFETY: the rules follow the signatures of the functions in `queue` and the words that `recording` reads, and the
// lowering keeps kernels inside their buffers.
unsafe impl Backend for Vulkan {
    fn name(&self) -> &str {
        "vulkan"
    }

    /// The device itself, unless it is absent or `generic` is asked for.
    fn describe(&self, text: Option<&str>) -> Result<Description> {
        match variant(text)? {
            (position, false, _) if Adapter::find(position).is_ok() => Ok(self.open(text)?.description()),
            (.., used) => describe("any Vulkan 1.2 device", &used(None)),
        }
    }

    fn open(&self, text: Option<&str>) -> Result<Arc<dyn Driver>> {
        let (position, _, used) = variant(text)?;
        let adapter = Adapter::find(position)?;
        driver::open(Context::open(Adapter { limits: used(Some(&adapter.limits)), ..adapter })?)
    }

    fn image_compiler(&self, text: Option<&str>) -> Result<Option<Arc<dyn Compiler>>> {
        match variant(text)? {
            (position, false, _) if Adapter::find(position).is_ok() => Ok(self.open(text)?.compiler()),
            (.., used) => Ok(Some(Arc::new(pipeline::Assembler(used(None).requirements(), None)))),
        }
    }

    fn variants(&self) -> Vec<String> {
        (1..adapter::INSTANCE.as_ref().map_or(0, |own| own.1.len())).map(|position| position.to_string()).collect()
    }
}
