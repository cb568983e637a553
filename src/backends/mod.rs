//! The built-in devices. Each uses only what an outside crate can.

#[cfg(feature = "amd")]
#[doc(hidden)]
pub mod amd;
mod choice;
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

use crate::error::Result;
use crate::exec::{Device, Kernel, Registry};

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

/// Links an object file, which is what `llvm` makes of a kernel, into this process.
///
/// # Safety
///
/// It is code for this processor.
#[allow(unsafe_code)]
#[cfg_attr(not(feature = "llvm"), allow(unused_variables))]
unsafe fn link_object(name: &str, object: &[u8]) -> Result<Box<dyn Kernel>> {
    #[cfg(feature = "llvm")]
    // SAFETY: the caller vouches for it.
    let linked = llvm::ThroughLlvm::check_presence().map(|()| unsafe { llvm::link(name, object) });
    #[cfg(not(feature = "llvm"))]
    let linked = Err(crate::Error::new(crate::ErrorKind::Unsupported, "this uopc lacks the feature `llvm`"));
    linked.map_err(|error: crate::Error| error.context("it was built through LLVM, and needs that to be linked"))?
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
