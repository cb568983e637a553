//! Builds HIP source into code objects, with clang and its lld. It needs no ROCm.

use std::sync::OnceLock;

use crate::error::Result;
use crate::exec::Compiler;
use crate::exec::kit::Tool;
use crate::uop::Code;

/// ROCm's own comes first, since it knows every card that its runtimes do.
const CLANG: Tool = Tool {
    variable: "UOPC_AMD_CLANG",
    names: &["amdclang", "/opt/rocm/llvm/bin/clang", "clang-19", "clang"],
    package: "ROCm, or clang-19 and lld-19",
};
/// Every runtime since ROCm 4.1 loads version 4. In CU mode a work group's waves share one first-level cache.
const FLAGS: &str = "-x hip --cuda-device-only --no-gpu-bundle-output -nogpulib -nogpuinc -fuse-cuid=none \
    -mcode-object-version=4 -mcumode -O2 -ffp-contract=off -fno-strict-aliasing -w";

pub(super) struct Clang {
    architecture: String,
    version: OnceLock<Result<String>>,
}

impl Clang {
    pub fn new(architecture: &str) -> Self {
        Self { architecture: architecture.into(), version: OnceLock::new() }
    }
}

impl Compiler for Clang {
    fn identity(&self) -> Result<String> {
        let version = self.version.get_or_init(|| CLANG.run(|clang| clang.arg("--version"))).clone()?;
        Ok(format!("{} {FLAGS}\n{version}", self.architecture))
    }

    fn compile(&self, code: &Code) -> Result<Vec<u8>> {
        let architecture = format!("--offload-arch={}", self.architecture);
        CLANG.compile("kernel.hip", &code.source, |clang, input, output| {
            clang.args(FLAGS.split(' ')).arg(architecture).arg(input).arg("-o").arg(output)
        })
    }

    fn requirements(&self) -> String {
        self.architecture.clone()
    }
}
