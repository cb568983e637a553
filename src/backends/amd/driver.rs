//! The backends, and what an open card is in all three.

use std::sync::Arc;

use super::code_object::CodeObject;
use super::compiler::Clang;
use super::services::Loaded;
use super::staging::{Copier, CopyEngine, DeviceMemory};
use super::{hip, hsa, kfd, target};
use crate::encode::QueueModel;
use crate::error::{Result, bail, ensure};
use crate::exec::{Backend, Compiler, Description, Driver, Kernel, Memory, Queue, QueueRequest};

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

    fn describe(&self, variant: Option<&str>) -> Result<Description> {
        let summary = format!("an AMD GPU, {}", self.parse(variant)?.1.unwrap_or(USUAL_ARCHITECTURE));
        Ok(Description::new(summary, Some(target::target()?), (self.queues)()?))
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

/// What differs between the ways to reach a card.
pub(super) trait Card: Send + Sync + 'static {
    /// Memory on the card, which the host cannot reach.
    fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Zeroed host memory that the card reaches.
    fn allocate_shared(self: &Arc<Self>, bytes: usize) -> Result<Box<dyn Memory>>;

    fn copy_engine(self: &Arc<Self>) -> Result<Box<dyn CopyEngine>>;

    fn load(self: &Arc<Self>, code: CodeObject, copier: &Arc<Copier>) -> Result<Loaded>;

    fn open_queue(self: &Arc<Self>, request: &QueueRequest) -> Result<Arc<dyn Queue>>;
}

struct OpenCard<C> {
    card: Arc<C>,
    copier: Arc<Copier>,
    compiler: Arc<Clang>,
    description: Description,
}

pub(super) fn driver(
    card: Arc<impl Card>,
    architecture: &str,
    through: &str,
    queues: QueueModel,
) -> Result<Arc<dyn Driver>> {
    Ok(Arc::new(OpenCard {
        copier: Copier::new(&card)?,
        compiler: Arc::new(Clang::new(architecture)),
        description: Description::new(format!("{architecture}, through {through}"), Some(target::target()?), queues),
        card,
    }))
}

impl<C: Card> Driver for OpenCard<C> {
    fn description(&self) -> Description {
        self.description.clone()
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        let block = self.card.allocate(bytes.max(1)).map_err(|error| error.context(format!("{bytes} bytes")))?;
        Ok(Box::new(DeviceMemory { block, copier: self.copier.clone() }))
    }

    fn allocate_shared(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        self.card.allocate_shared(bytes.max(1))
    }

    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        Some(self.compiler.clone())
    }

    fn check_requirements(&self, wanted: &str) -> Result<()> {
        let own = self.compiler.requirements();
        ensure!(own == wanted, Unsupported, "the card is {own}, not {wanted}");
        Ok(())
    }

    unsafe fn load(&self, name: &str, binary: &[u8]) -> Result<Box<dyn Kernel>> {
        let code = CodeObject::read(binary, name, &self.compiler.requirements())?;
        Ok(Box::new(self.card.load(code, &self.copier)?))
    }

    fn open_queue(&self, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        self.card.open_queue(request)
    }
}
