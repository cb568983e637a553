//! The three backends, and their variants.

use std::sync::Arc;

use super::compiler::Clang;
use super::{hip, hsa, kfd, target};
use crate::encode::QueueModel;
use crate::error::{Result, bail};
use crate::exec::{Backend, Compiler, Description, Driver};

const USUAL_ARCHITECTURE: &str = "gfx1100";

/// A way to reach a card. Its variants are a card's number, or an architecture that the first card must have.
pub(crate) struct Amd {
    name: &'static str,
    queues: fn() -> Result<QueueModel>,
    open: fn(usize) -> Result<Arc<dyn Driver>>,
    count: fn() -> usize,
    check_architecture: fn(&str) -> Result<()>,
}

impl Amd {
    pub const KFD: Self = Self {
        name: "amd",
        queues: kfd::queue_model,
        open: kfd::open,
        count: kfd::count,
        check_architecture: kfd::check_architecture,
    };
    pub const HSA: Self = Self {
        name: "hsa",
        queues: hsa::queue_model,
        open: hsa::open,
        count: hsa::count,
        check_architecture: |_| Ok(()),
    };
    pub const HIP: Self = Self {
        name: "hip",
        queues: hip::queue_model,
        open: hip::open,
        count: hip::count,
        check_architecture: |_| Ok(()),
    };

    fn parse<'a>(&self, variant: Option<&'a str>) -> Result<(usize, Option<&'a str>)> {
        let Some(variant) = variant else { return Ok((0, None)) };
        let is_architecture = |digits: &str| digits.len() > 2 && digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        match variant.parse() {
            Ok(card) => Ok((card, None)),
            _ if variant.strip_prefix("gfx").is_some_and(is_architecture) => {
                (self.check_architecture)(variant).map(|()| (0, Some(variant)))
            }
            _ => bail!(Device, "{variant:?} is neither a card's number nor an architecture like {USUAL_ARCHITECTURE}"),
        }
    }
}

// SAFETY: each rule set fits the functions and the rings of its queue, and checks every launch against the code
// object. The lowering keeps kernels inside their buffers.
unsafe impl Backend for Amd {
    fn name(&self) -> &str {
        self.name
    }

    /// The card itself, unless it is absent or an architecture is named.
    fn describe(&self, variant: Option<&str>) -> Result<Description> {
        let (card, architecture) = self.parse(variant)?;
        if let Some(Ok(driver)) = architecture.is_none().then(|| (self.open)(card)) {
            return Ok(driver.description());
        }
        let architecture = architecture.unwrap_or(USUAL_ARCHITECTURE);
        Ok(Description::new(
            format!("an AMD GPU, {architecture}"),
            Some(target::target(architecture)?),
            (self.queues)()?,
        ))
    }

    fn open(&self, variant: Option<&str>) -> Result<Arc<dyn Driver>> {
        let (card, architecture) = self.parse(variant)?;
        let driver = (self.open)(card)?;
        architecture.map(|architecture| driver.check_requirements(architecture)).transpose()?;
        Ok(driver)
    }

    fn image_compiler(&self, variant: Option<&str>) -> Result<Option<Arc<dyn Compiler>>> {
        let (card, architecture) = self.parse(variant)?;
        Ok(match architecture.is_none().then(|| (self.open)(card)) {
            Some(Ok(driver)) => driver.compiler(),
            _ => Some(Arc::new(Clang::new(architecture.unwrap_or(USUAL_ARCHITECTURE)))),
        })
    }

    fn variants(&self) -> Vec<String> {
        (1..(self.count)()).map(|card| card.to_string()).collect()
    }
}
