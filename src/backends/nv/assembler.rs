//! Assembles PTX into a cubin with `ptxas`.

use std::sync::OnceLock;

use super::cubin::{SHARED_SUFFIX, UNALIGNED_SUFFIX};
use crate::backends::cuda::needs_of;
use crate::error::Result;
use crate::exec::Compiler;
use crate::exec::kit::Tool;
use crate::uop::Code;

const PTXAS: Tool =
    Tool { variable: "UOPC_PTXAS", names: &["ptxas"], package: "the CUDA toolkit or the wheel nvidia-cuda-nvcc-cu12" };

pub(super) struct Assembler {
    architecture: u64,
    version: OnceLock<Result<String>>,
}

impl Assembler {
    pub fn new(architecture: u64) -> Self {
        Self { architecture, version: OnceLock::new() }
    }
}

/// One module with all that a launch may need, so that a cubin can be loaded where there is no assembler.
fn whole_module(code @ Code { name, source, .. }: &Code) -> String {
    let (needs, entry) = (needs_of(code), format!(".visible .entry {name}"));
    let mut module = source.clone();
    if let Some((_, rest)) = needs.unaligned.split_once(&entry) {
        module.extend([&entry, UNALIGNED_SUFFIX, rest]);
    }
    if needs.shared_bytes > 0 {
        module += &format!("\n.visible .const .u32 {name}{SHARED_SUFFIX} = {};\n", needs.shared_bytes);
    }
    module
}

impl Compiler for Assembler {
    fn identity(&self) -> Result<String> {
        let version = self.version.get_or_init(|| PTXAS.run(|ptxas| ptxas.arg("--version"))).clone()?;
        Ok(format!("nv 1 {}\n{version}", self.requirements()))
    }

    fn compile(&self, code: &Code) -> Result<Vec<u8>> {
        PTXAS.compile("kernel.ptx", &whole_module(code), |ptxas, source, cubin| {
            ptxas.arg("-arch").arg(self.requirements()).arg(source).arg("-o").arg(cubin)
        })
    }

    fn requirements(&self) -> String {
        format!("sm_{}", self.architecture)
    }
}
