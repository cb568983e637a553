//! The built-in devices. Each uses only what an outside crate can.

#[cfg(feature = "amd")]
#[doc(hidden)]
pub mod amd;
pub mod cpu;
#[cfg(feature = "cuda")]
pub mod cuda;
mod disk;
#[cfg(feature = "dsp")]
mod dsp;
mod interp;
#[cfg(feature = "llvm")]
mod llvm;
#[cfg(feature = "metal")]
pub(crate) mod metal;
#[cfg(feature = "nv")]
pub mod nv;
#[cfg(feature = "opencl")]
mod opencl;
#[cfg(any(feature = "amd", feature = "dsp", feature = "nv", all(feature = "metal", feature = "models")))]
pub(crate) mod tool;
#[cfg(feature = "x86")]
mod x86;

use std::sync::Arc;

use crate::error::Result;
use crate::exec::{Device, Registry};

impl Registry {
    /// The built-in backends.
    pub fn new() -> Self {
        let mut registry = Self::empty();
        registry.register(cpu::Cpu::new());
        #[cfg(feature = "x86")]
        registry.register(cpu::Cpu::through("x86", x86::X86));
        registry.register(cpu::Cpu::through("cc", cpu::ThroughC { command: None }));
        registry.register(cpu::Cpu::through("clang", cpu::ThroughC { command: Some("clang".into()) }));
        #[cfg(feature = "llvm")]
        registry.register(llvm::Llvm::new());
        registry.register(interp::Interp);
        #[cfg(feature = "opencl")]
        registry.register(opencl::OpenCl);
        #[cfg(feature = "dsp")]
        registry.register(dsp::Dsp);
        #[cfg(feature = "cuda")]
        registry.register(cuda::Cuda::new());
        #[cfg(feature = "nv")]
        registry.register(nv::Nv::new());
        #[cfg(feature = "metal")]
        registry.register(metal::Metal);
        #[cfg(feature = "amd")]
        registry.register(amd::Amd::KFD).register(amd::Amd::HSA).register(amd::Amd::HIP);
        registry.register(disk::Disk);
        registry
    }
}

/// The route of device `cpu`. A variant lowers the same on every host, so it is always C.
fn best_route(variant: Option<&str>) -> Arc<dyn cpu::Route> {
    let through_c = cpu::ThroughC { command: None };
    if variant.is_some() {
        return Arc::new(through_c);
    }
    // The rules' code is as fast as a compiler's and far quicker to make, but it has no wider vectors than AVX2's.
    #[cfg(feature = "x86")]
    if x86::X86::check_host().is_ok() && cpu::target().vector_bytes() == 32 {
        return Arc::new(x86::X86);
    }
    if !through_c.is_present() {
        #[cfg(feature = "llvm")]
        if llvm::ThroughLlvm::check_presence().is_ok() {
            return Arc::new(llvm::ThroughLlvm);
        }
        #[cfg(feature = "x86")]
        if x86::X86::check_host().is_ok() {
            return Arc::new(x86::X86);
        }
    }
    Arc::new(through_c)
}

impl Default for Registry {
    fn default() -> Self {
        Self::new()
    }
}

impl Device {
    /// Opens a built-in device, such as `cpu`. Each call opens it anew; a [`Registry`] opens each name once.
    pub fn open(name: &str) -> Result<Device> {
        Registry::new().open(name)
    }
}
