//! Gives a backend its `model` variants, and carries each kernel's twin past the backend to the model.
//!
//! The twin rides behind the source and then behind the binary, so it survives the disk cache and saved executables.
//! The backend's compiler and driver see neither.
#![allow(unsafe_code)]

use std::sync::Arc;

use super::Panel;
use super::machine::Machine;
use super::twin::Twin;
use crate::error::{Error, ErrorKind, Result, bail};
use crate::exec::{Backend, Compiler, Description, Driver, Kernel, Memory, Queue, QueueRequest};
use crate::lower::Selection;
use crate::lower::render::{self, Renderer};
use crate::rewrite::PatternMatcher;
use crate::uop::{Code, LaunchNeeds, OpDecl};

const TWIN_FOLLOWS: &str = "\n==== the kernel that a model runs in its place ====\n";

/// The model of one backend.
pub(super) trait Model: Send + Sync {
    /// The backend's own driver, on the machine's device of this number.
    fn open(&self, machine: &Arc<Machine>, device: usize) -> Result<Arc<dyn Driver>>;

    /// The bytes by which the device knows the kernel of this name in a binary, such as its instructions.
    fn codes(&self, name: &str, binary: &[u8]) -> Result<Vec<Vec<u8>>>;
}

pub(super) struct Modelled<B> {
    backend: B,
    model: Arc<dyn Model>,
    machine: Arc<Machine>,
}

impl<B> Modelled<B> {
    pub fn new(backend: B, model: impl Model + 'static, panel: &Arc<Panel>) -> Self {
        Self { backend, model: Arc::new(model), machine: Machine::new(panel) }
    }
}

fn modelled_device(variant: Option<&str>) -> Option<usize> {
    let number = variant?.strip_prefix("model")?;
    if number.is_empty() { Some(0) } else { number.parse().ok() }
}

// SAFETY: the rules and the functions are those of the backend.
unsafe impl<B: Backend> Backend for Modelled<B> {
    fn name(&self) -> &str {
        self.backend.name()
    }

    fn describe(&self, variant: Option<&str>) -> Result<Description> {
        match modelled_device(variant) {
            Some(_) => Ok(self.open(variant)?.description()),
            None => self.backend.describe(variant),
        }
    }

    fn open(&self, variant: Option<&str>) -> Result<Arc<dyn Driver>> {
        let Some(device) = modelled_device(variant) else { return self.backend.open(variant) };
        let driver = self.model.open(&self.machine, device)?;
        Ok(Arc::new(TwinDriver { driver, model: self.model.clone(), machine: self.machine.clone() }))
    }

    fn image_compiler(&self, variant: Option<&str>) -> Result<Option<Arc<dyn Compiler>>> {
        match modelled_device(variant) {
            Some(_) => Ok(self.open(variant)?.compiler()),
            None => self.backend.image_compiler(variant),
        }
    }

    fn variants(&self) -> Vec<String> {
        self.backend.variants()
    }
}

struct TwinRenderer(Arc<dyn Renderer>);

impl Renderer for TwinRenderer {
    fn select(&self, selection: &mut Selection<'_>) -> Result<()> {
        self.0.select(selection)
    }

    fn render(&self, kernel: &render::Kernel<'_>) -> Result<String> {
        self.render_with_needs(kernel, &mut LaunchNeeds::default())
    }

    fn render_with_needs(&self, kernel: &render::Kernel<'_>, needs: &mut LaunchNeeds) -> Result<String> {
        Ok(self.0.render_with_needs(kernel, needs)? + TWIN_FOLLOWS + &Twin::text(kernel))
    }

    fn check_spelling(&self, op: &OpDecl) -> Result<()> {
        self.0.check_spelling(op)
    }

    fn spells(&self, op: &OpDecl) -> bool {
        self.0.spells(op)
    }

    fn rules(&self) -> PatternMatcher {
        self.0.rules()
    }

    fn listing(&self, source: &str) -> Result<String> {
        self.0.listing(source.split_once(TWIN_FOLLOWS).map_or(source, |(own, _)| own))
    }
}

struct TwinCompiler(Arc<dyn Compiler>);

impl Compiler for TwinCompiler {
    fn identity(&self) -> Result<String> {
        self.0.identity()
    }

    fn compile(&self, code: &Code) -> Result<Vec<u8>> {
        let Some((source, twin)) = code.source.split_once(TWIN_FOLLOWS) else {
            bail!(Unsupported, "a model runs only kernels that were lowered for it, and no raw source")
        };
        let mut own = Code { source: source.into(), ..code.clone() };
        own.needs.unaligned.truncate(own.needs.unaligned.find(TWIN_FOLLOWS).unwrap_or(0));
        let binary = self.0.compile(&own)?;
        Ok([&binary[..], twin.as_bytes(), &(binary.len() as u64).to_le_bytes()].concat())
    }

    fn requirements(&self) -> String {
        self.0.requirements()
    }
}

struct TwinDriver {
    driver: Arc<dyn Driver>,
    model: Arc<dyn Model>,
    machine: Arc<Machine>,
}

impl Driver for TwinDriver {
    fn description(&self) -> Description {
        let mut description = self.driver.description();
        description.target = description.target.map(|target| {
            let renderer = TwinRenderer(target.renderer().clone());
            target.with_renderer(renderer)
        });
        description
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        self.driver.allocate(bytes)
    }

    fn allocate_shared(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        self.driver.allocate_shared(bytes)
    }

    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        Some(Arc::new(TwinCompiler(self.driver.compiler()?)))
    }

    fn check_requirements(&self, requirements: &str) -> Result<()> {
        self.driver.check_requirements(requirements)
    }

    unsafe fn load(&self, name: &str, binary: &[u8]) -> Result<Box<dyn Kernel>> {
        let parts = binary.split_last_chunk();
        let parts = parts.and_then(|(rest, length)| rest.split_at_checked(u64::from_le_bytes(*length) as usize));
        let (binary, text) = parts
            .filter(|(_, text)| text.starts_with(b"["))
            .ok_or_else(|| Error::new(ErrorKind::Unsupported, "the binary was not built for a model"))?;
        let twin = Arc::new(Twin::parse(name, &String::from_utf8_lossy(text), self.model.codes(name, binary)?)?);
        self.machine.remember(&twin);
        // SAFETY: the caller vouches for the binary.
        Ok(Box::new(TwinKernel { kernel: unsafe { self.driver.load(name, binary) }?, _twin: twin }))
    }

    fn open_queue(&self, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        self.driver.open_queue(request)
    }
}

struct TwinKernel {
    kernel: Box<dyn Kernel>,
    _twin: Arc<Twin>,
}

impl Kernel for TwinKernel {
    fn handle(&self) -> u64 {
        self.kernel.handle()
    }
}
