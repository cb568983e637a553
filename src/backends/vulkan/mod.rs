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

use std::sync::{Arc, LazyLock};

use crate::encode::{Order, QueueModel, at_link};
use crate::error::{Result, bail};
use crate::exec::{Backend, Compiler, Description, Driver};
use crate::rewrite::{Helpers, PatternMatcher};
use crate::uop::{Arg, DType};
use adapter::Adapter;
use limits::{Feature, Limits};

pub(super) struct Vulkan;

/// Any of a device's number, `generic`, `no-FEATURE` and `slice=OPERATIONS`, with commas between them.
#[derive(Default)]
struct Variant {
    position: usize,
    is_generic: bool,
    unused: Vec<Feature>,
    slice: Option<u64>,
}

impl Variant {
    fn parse(text: Option<&str>) -> Result<Self> {
        let mut variant = Self::default();
        for part in text.iter().flat_map(|text| text.split(',')) {
            let slice = part.strip_prefix("slice=").and_then(|number| number.parse().ok()).filter(|&slice| slice > 0);
            match (part.parse(), part.strip_prefix("no-").and_then(Feature::named)) {
                (Ok(position), _) => variant.position = position,
                (_, Some(feature)) => variant.unused.push(feature),
                _ if slice.is_some() => variant.slice = slice,
                _ if part == "generic" => variant.is_generic = true,
                _ => bail!(
                    Device,
                    "{part:?} is not a device's number, `generic`, `slice=OPERATIONS`, or `no-` before one of {}",
                    Feature::ALL.map(Feature::word).join(", ")
                ),
            }
        }
        Ok(variant)
    }

    /// What is used of a device with these limits.
    fn within(&self, device: &Limits) -> Limits {
        let mut limits = if self.is_generic { Limits::generic().within(device) } else { device.clone() };
        limits.features.retain(|feature| !self.unused.contains(feature));
        Limits { slice: self.slice.unwrap_or(limits.slice), ..limits }
    }

    /// The device itself, unless it is absent or not asked for.
    fn adapter(&self) -> Option<Adapter> {
        (!self.is_generic).then(|| Adapter::find(self.position).ok()).flatten()
    }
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
    Ok(Description::new(format!("{name}{}", limits.caveats()), Some(spirv::target(limits)?), queues))
}

// SAFETY: the rules follow the signatures of the functions in `queue` and the words that `recording` reads, and the
// lowering keeps kernels inside their buffers.
unsafe impl Backend for Vulkan {
    fn name(&self) -> &str {
        "vulkan"
    }

    fn describe(&self, variant: Option<&str>) -> Result<Description> {
        let variant = Variant::parse(variant)?;
        match variant.adapter() {
            Some(adapter) => describe(&adapter.name, &variant.within(&adapter.limits)),
            None => describe("any Vulkan 1.2 device", &variant.within(&Limits::generic())),
        }
    }

    fn open(&self, variant: Option<&str>) -> Result<Arc<dyn Driver>> {
        let variant = Variant::parse(variant)?;
        let mut adapter = Adapter::find(variant.position)?;
        adapter.limits = variant.within(&adapter.limits);
        let description = describe(&adapter.name, &adapter.limits)?;
        Ok(Arc::new(driver::VulkanDriver::new(context::Context::open(adapter)?, description)))
    }

    fn image_compiler(&self, text: Option<&str>) -> Result<Option<Arc<dyn Compiler>>> {
        let variant = Variant::parse(text)?;
        match variant.adapter() {
            Some(_) => Ok(self.open(text)?.compiler()),
            None => {
                Ok(Some(Arc::new(pipeline::Assembler { limits: variant.within(&Limits::generic()), context: None })))
            }
        }
    }

    fn variants(&self) -> Vec<String> {
        (1..adapter::count()).map(|position| position.to_string()).collect()
    }
}
