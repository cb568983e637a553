//! Device `x86`: machine code for AVX2, straight from rules and with no compiler.
//!
//! `select` turns a kernel's ops into instructions, `write` lays those out as assembly with any number of registers,
//! and `assemble` allocates the real ones and encodes.

mod assemble;
mod select;
mod write;

use std::sync::Arc;

use super::cpu::{self, Route, features};
use crate::error::{Result, bail, ensure};
use crate::exec::Compiler;
use crate::lower::render::{Kernel, Renderer};
use crate::lower::{Stage, Target, library_rules};
use crate::rewrite::PatternMatcher;
use crate::uop::{Code, DType, Nest, Op, OpDecl, Scalar};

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

impl Route for X86 {
    fn summary(&self) -> String {
        "x86 rules".into()
    }

    fn target(&self, variant: Option<&str>) -> Result<Target> {
        if let Some(other) = variant.filter(|&variant| variant != "avx2") {
            bail!(Device, "unknown CPU {other:?}; there is only avx2")
        }
        let target = cpu::variant("avx2")?.with_renderer(Assembly { rules: select::rules()? });
        Ok(target.with_lacks(lacks).with_rules(Stage::Decompose, library_rules()?))
    }

    fn compiler(&self, variant: Option<&str>) -> Result<Arc<dyn Compiler>> {
        if variant.is_none() {
            Self::check_host()?;
        }
        Ok(Arc::new(Assembler))
    }
}

fn lacks(op: Op, result: DType, operand: DType) -> bool {
    let has = |lane: Scalar| result.scalar() == lane || operand.scalar() == lane;
    match op {
        Op::Cast if has(Scalar::F16) && has(Scalar::F32) => false,
        Op::Exp2 | Op::Log2 | Op::Sin | Op::FloorDiv | Op::FloorMod => true,
        _ => has(Scalar::F16) || has(Scalar::BF16),
    }
}

/// The renderer.
struct Assembly {
    rules: PatternMatcher,
}

impl Renderer for Assembly {
    fn render(&self, kernel: &Kernel<'_>) -> Result<String> {
        let (mut graph, body) = select::split(kernel)?;
        let body = self.rules.top_down(&mut graph, body, &mut (), &mut ())?;
        write::write(kernel, &graph, &Nest::new(&graph, body)?)
    }

    fn spells(&self, op: &OpDecl) -> bool {
        select::is_assembly(op)
    }

    fn listing(&self, source: &str) -> Result<String> {
        assemble::listing(source)
    }
}

struct Assembler;

impl Compiler for Assembler {
    /// Assembling takes about as long as a file in the cache would.
    fn identity(&self) -> Result<String> {
        Ok(String::new())
    }

    fn compile(&self, code: &Code) -> Result<Vec<u8>> {
        assemble::binary(&code.source)
    }

    fn requirements(&self) -> String {
        features::requirements(Some(EXTENSIONS))
    }
}
