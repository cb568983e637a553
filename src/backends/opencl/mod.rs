//! Devices `opencl` and `opencl:N`. The loader is opened at run time, so nothing is needed to build this.
#![allow(unsafe_code)]

mod context;
mod driver;
mod image;
mod queue;
mod render;
mod rules;
mod subgroups;
mod target;

use std::sync::Arc;

use crate::encode::{CopyQueue, QueueModel};
use crate::error::{Result, bail};
use crate::exec::{Backend, Compiler, Description, Driver};
use context::Context;
use subgroups::Subgroups;
use target::{Limits, Style};

pub(super) struct OpenCl;

/// Any of a device's number, `groups` or `vectors`, `exact` and `no-subgroups`, with commas between them.
#[derive(Clone, Copy, Default)]
struct Variant {
    position: usize,
    style: Option<Style>,
    exact: bool,
    no_subgroups: bool,
}

impl Variant {
    fn parse(text: Option<&str>) -> Result<Self> {
        let mut variant = Self::default();
        for part in text.iter().flat_map(|text| text.split(',')) {
            match (part, part.parse()) {
                (_, Ok(position)) => variant.position = position,
                ("groups", _) => variant.style = Some(Style::Groups),
                ("vectors", _) => variant.style = Some(Style::Vectors),
                ("exact", _) => variant.exact = true,
                ("no-subgroups", _) => variant.no_subgroups = true,
                _ => bail!(
                    Device,
                    "{part:?} is neither a device's number, nor `groups`, `vectors`, `exact` or `no-subgroups`"
                ),
            }
        }
        Ok(variant)
    }

    /// An open device, or else the limits that every device has.
    fn describe(self, context: Option<&Context>) -> Result<Description> {
        let portable = Limits::portable();
        let (summary, own, limits) = match context {
            Some(Context { limits, style, .. }) => (&*limits.name, *style, limits),
            None => ("any OpenCL 1.2 device", Style::Groups, &portable),
        };
        let style = self.style.unwrap_or(own);
        let subgroups = context.filter(|_| style == Style::Groups && !self.no_subgroups).and_then(Subgroups::of);
        let mut queues = QueueModel::new(rules::queue_rules()?);
        (queues.copy_queue, queues.alignment, queues.pools_memory) = (CopyQueue::External, 256, !self.exact);
        queues.largest_allocation = limits.largest_buffer;
        let mut description = Description::new(summary, Some(target::target(style, limits, subgroups)?), queues);
        description.runs_on_host = own == Style::Vectors;
        Ok(description)
    }
}

// SAFETY: the rules follow the signatures of OpenCL 1.2 and of the functions in `queue` and `image`, and the lowering
// keeps kernels inside their buffers.
unsafe impl Backend for OpenCl {
    fn name(&self) -> &str {
        "opencl"
    }

    /// The device itself if it is there and no style is named, and otherwise limits that every device has.
    fn describe(&self, variant: Option<&str>) -> Result<Description> {
        let variant = Variant::parse(variant)?;
        variant.describe(variant.style.is_none().then(|| Context::open(variant.position).ok()).flatten().as_deref())
    }

    fn open(&self, variant: Option<&str>) -> Result<Arc<dyn Driver>> {
        let variant = Variant::parse(variant)?;
        let context = Context::open(variant.position)?;
        let description = variant.describe(Some(&context))?;
        Ok(Arc::new(driver::OpenClDriver::new(context, description)?))
    }

    fn image_compiler(&self, variant: Option<&str>) -> Result<Option<Arc<dyn Compiler>>> {
        let Variant { position, style, .. } = Variant::parse(variant)?;
        Ok(Some(match style.is_none().then(|| Context::open(position)) {
            Some(Ok(context)) => context,
            _ => Arc::new(driver::KeepSource),
        }))
    }

    fn variants(&self) -> Vec<String> {
        (1..context::devices().map_or(0, |devices| devices.len())).map(|position| position.to_string()).collect()
    }
}
