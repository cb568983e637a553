//! Device `x86`: machine code for AVX2, straight from rules and with no compiler.
//!
//! `select` turns a kernel's ops into instructions, `write` lays those out as assembly with any number of registers,
//! and `assemble` allocates the real ones and encodes.

mod assemble;
mod select;
#[cfg(test)]
mod tests;
mod write;

use std::sync::Arc;

use super::cpu::{self, Route, ThroughC, features};
use crate::error::{Result, bail, ensure};
use crate::exec::Compiler;
use crate::lower::render::{Kernel, Renderer};
use crate::lower::{OpSet, Selection, Stage, Target, library_rules};
use crate::rewrite::PatternMatcher;
use crate::uop::{Code, Op, OpDecl, Scalar};

const EXTENSIONS: &[&str] = &["avx2", "fma", "f16c", "bmi1", "bmi2"];
const REGISTER_BYTES: usize = 32;

pub(super) struct X86;

impl X86 {
    /// Fails, with the reason, if this processor cannot run the code.
    pub fn check_host() -> Result<()> {
        ensure!(cfg!(all(unix, target_arch = "x86_64")), Unsupported, "it needs a Unix on x86-64");
        let lacking = features::lacking(EXTENSIONS.iter().copied());
        ensure!(lacking.is_empty(), Unsupported, "this processor lacks {}", lacking.join(", "));
        Ok(())
    }
}

// SAFETY: it lays kernels out as such functions.
#[allow(unsafe_code)]
unsafe impl Route for X86 {
    fn summary(&self) -> String {
        "x86 rules".into()
    }

    fn target(&self, variant: Option<&str>) -> Result<Target> {
        if let Some(other) = variant.filter(|&variant| variant != "avx2") {
            bail!(Device, "unknown CPU {other:?}; there is only avx2")
        }
        let target = cpu::processor("avx2")?.with_renderer(Assembly);
        let ops = OpSet::basic().with(&[Op::Fma], &[Scalar::F32, Scalar::F64]).with_casts(Scalar::F16, Scalar::F32);
        Ok(target.with_ops(ops).with_rules(Stage::Decompose, library_rules()?))
    }

    fn compiler(&self, variant: Option<&str>) -> Result<Arc<dyn Compiler>> {
        if variant.is_none() {
            Self::check_host()?;
        }
        Ok(Arc::new(Assembler { for_c: ThroughC { command: None }.compiler(Some("avx2"))? }))
    }
}

/// The renderer.
struct Assembly;

impl Renderer for Assembly {
    fn select(&self, selection: &mut Selection<'_>) -> Result<()> {
        select::select(selection)
    }

    fn render(&self, kernel: &Kernel<'_>) -> Result<String> {
        kernel.selected_by(self, write::write)
    }

    fn spells(&self, op: &OpDecl) -> bool {
        select::is_assembly(op)
    }

    fn rules(&self) -> PatternMatcher {
        select::rules().cloned().unwrap_or_default()
    }

    fn listing(&self, source: &str) -> Result<String> {
        assemble::listing(source)
    }
}

struct Assembler {
    /// For raw C, which device `cpu` takes whichever route it has picked.
    for_c: Arc<dyn Compiler>,
}

impl Compiler for Assembler {
    fn identity(&self) -> Result<String> {
        Ok(concat!("x86 of uopc ", env!("CARGO_PKG_VERSION")).into())
    }

    fn compile(&self, code: &Code) -> Result<Vec<u8>> {
        if code.source.starts_with(';') { assemble::binary(&code.source) } else { self.for_c.compile(code) }
    }

    fn requirements(&self) -> String {
        features::requirements(Some(EXTENSIONS))
    }
}
