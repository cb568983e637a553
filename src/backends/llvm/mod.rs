//! Device `llvm`: kernels as LLVM IR, which the system's libLLVM compiles and links into this process.
#![allow(unsafe_code)]

mod api;
mod compiler;
mod foreign;
mod ir;
mod jit;

use std::sync::Arc;

use super::cpu::{self, Cpu, Route, features};
use crate::error::{Result, bail};
use crate::exec::{Backend, Compiler, Description, Driver, Kernel};
use crate::lower::Target;
use compiler::Machine;
use foreign::Foreign;
use ir::Convention;

pub(super) struct ThroughLlvm;

impl ThroughLlvm {
    /// Fails, with the reason, where the system has no libLLVM. The first call opens it.
    pub fn check_presence() -> Result<()> {
        api::Api::get().map(drop)
    }
}

// SAFETY: `Convention::Tasks` renders such functions.
unsafe impl Route for ThroughLlvm {
    fn summary(&self) -> String {
        "LLVM".into()
    }

    fn target(&self, variant: Option<&str>) -> Result<Target> {
        Ok(variant.map_or_else(|| Ok(cpu::target()), cpu::variant)?.with_renderer(Convention::Tasks))
    }

    fn compiler(&self, variant: Option<&str>) -> Result<Arc<dyn Compiler>> {
        let extensions = variant.map(features::of_variant).transpose()?;
        let baseline = if cfg!(target_arch = "x86_64") { "x86-64" } else { "generic" };
        Ok(Arc::new(Machine {
            triple: None,
            processor: extensions.map(|_| baseline),
            extensions: extensions.unwrap_or_default(),
            requirements: features::requirements(extensions),
        }))
    }
}

/// # Safety
///
/// The object file is code for this processor.
pub(super) unsafe fn link(name: &str, object: &[u8]) -> Result<Box<dyn Kernel>> {
    // SAFETY: the caller vouches for it.
    Ok(Box::new(unsafe { jit::Linked::new(name, object) }?))
}

/// The host's processor, and as further variants the machines that it only builds for.
pub(super) struct Llvm(Cpu);

impl Llvm {
    pub fn new() -> Self {
        Self(Cpu::through("llvm", ThroughLlvm))
    }
}

// SAFETY: only the host's backend is ever opened.
unsafe impl Backend for Llvm {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn describe(&self, variant: Option<&str>) -> Result<Description> {
        let Some(foreign) = Foreign::named(variant)? else { return self.0.describe(variant) };
        Ok(Description::new(
            "another machine, for object files",
            Some(foreign.target()?),
            self.0.describe(None)?.queues,
        ))
    }

    fn image_compiler(&self, variant: Option<&str>) -> Result<Option<Arc<dyn Compiler>>> {
        let Some(foreign) = Foreign::named(variant)? else { return self.0.image_compiler(variant) };
        Ok(Some(Arc::new(foreign.machine())))
    }

    fn open(&self, variant: Option<&str>) -> Result<Arc<dyn Driver>> {
        if Foreign::named(variant)?.is_some() {
            bail!(Unsupported, "it runs nothing; `uopc encode -o` writes its object files");
        }
        ThroughLlvm::check_presence()?;
        self.0.open(variant)
    }
}
