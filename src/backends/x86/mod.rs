//! Device `x86`: machine code for AVX2 and AVX-512, straight from rules and with no compiler.
//!
//! `select` turns a kernel's ops into instructions, `write` lays those out as assembly with any number of registers,
//! and `assemble` allocates the real ones and encodes.

mod assemble;
mod isa;
mod select;
#[cfg(test)]
mod tests;
mod write;

use std::sync::Arc;

use self::isa::Isa;
use super::cpu::{self, Route, ThroughC, features};
use crate::error::Result;
use crate::exec::Compiler;
use crate::lower::render::{Kernel, Renderer};
use crate::lower::{OpSet, Selection, Stage, Target, library_rules};
use crate::rewrite::PatternMatcher;
use crate::uop::{Code, Op, OpDecl, Scalar};

/// A smaller buffer is likely to be in the last cache still when it is next read.
const STREAMED_BYTES: u64 = 32 << 20;

pub(super) struct X86;

impl X86 {
    /// Fails, with the reason, if this processor cannot run the code.
    pub fn check_host() -> Result<()> {
        Isa::Avx2.check_host()
    }
}

// SAFETY: it lays kernels out as such functions.
#[allow(unsafe_code)]
unsafe impl Route for X86 {
    fn summary(&self) -> String {
        "x86 rules".into()
    }

    fn target(&self, variant: Option<&str>) -> Result<Target> {
        let isa = Isa::of(variant)?;
        let target = cpu::processor(isa.processor())?.with_renderer(Assembly(isa)).with_language("x86");
        let target = target.with_streaming_stores(STREAMED_BYTES);
        let target = select::dot_products(isa)?.into_iter().fold(target, Target::with_dot_product);
        let ops = OpSet::basic().with(&[Op::Fma], &[Scalar::F32, Scalar::F64]).with_casts(Scalar::F16, Scalar::F32);
        let ops = if isa == Isa::Avx2 { ops } else { ops.with(&[Op::Exp2], &[Scalar::F32]) };
        Ok(target.with_ops(ops).with_rules(Stage::Decompose, library_rules()? + select::words()?))
    }

    fn compiler(&self, variant: Option<&str>) -> Result<Arc<dyn Compiler>> {
        let isa = Isa::of(variant)?;
        if variant.is_none() {
            isa.check_host()?;
        }
        Ok(Arc::new(Assembler { isa, for_c: ThroughC { command: None }.compiler(Some(isa.processor()))? }))
    }
}

/// The renderer.
struct Assembly(Isa);

impl Renderer for Assembly {
    fn select(&self, selection: &mut Selection<'_>) -> Result<()> {
        select::select(selection, self.0)
    }

    fn render(&self, kernel: &Kernel<'_>) -> Result<String> {
        kernel.selected_by(self, |kernel| write::write(kernel, self.0))
    }

    fn spells(&self, op: &OpDecl) -> bool {
        select::is_assembly(op, self.0)
    }

    fn rules(&self) -> PatternMatcher {
        select::rules(self.0).cloned().unwrap_or_default()
    }

    fn listing(&self, source: &str) -> Result<String> {
        assemble::listing(source)
    }
}

struct Assembler {
    isa: Isa,
    /// For raw C, which device `cpu` takes whichever route it has picked.
    for_c: Arc<dyn Compiler>,
}

impl Compiler for Assembler {
    fn identity(&self) -> Result<String> {
        Ok(format!("x86 of uopc {}, up to {}", env!("CARGO_PKG_VERSION"), self.isa.name()))
    }

    fn compile(&self, code: &Code) -> Result<Vec<u8>> {
        if code.source.starts_with(';') { assemble::binary(&code.source, self.isa) } else { self.for_c.compile(code) }
    }

    fn requirements(&self) -> String {
        features::requirements(Some(self.isa.extensions()))
    }
}
