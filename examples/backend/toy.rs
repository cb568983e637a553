//! Device `toy`: scalar C, built by `cc` and run in the calling thread. `docs/backends.md` explains each part.
#![allow(unsafe_code)]

use std::sync::Arc;

use uopc::encode::QueueModel;
use uopc::exec::kit::{Tool, load_shared_object};
use uopc::exec::{Backend, Compiler, Description, Driver, HostMemory, HostQueue, Kernel, Memory, Queue, QueueRequest};
use uopc::lower::render::{self, CLike, Dialect, Prelude};
use uopc::lower::{Stage, Target};
use uopc::rewrite::PatternMatcher;
use uopc::uop::{Code, Scalar};
use uopc::{Error, ErrorKind, Result};

/// The largest buffer that the device has room for.
const MOST_BYTES: usize = 1 << 30;
const FLAGS: [&str; 5] = ["-O1", "-fPIC", "-shared", "-fno-strict-aliasing", "-ffp-contract=off"];
const CC: Tool = Tool { variable: "TOY_CC", names: &["cc"], package: "gcc or clang" };

/// The renderer: the C-like one, which needs only to be told how a kernel starts.
struct ToyC;

impl Dialect for ToyC {
    fn signature(&self, _: &mut Prelude, kernel: &render::Kernel<'_>) -> String {
        let mut text = format!("void {}(const unsigned long long *args) {{", kernel.name);
        for (position, &(param, _)) in kernel.params.iter().enumerate() {
            let element = self.scalar_type(kernel.graph.dtype(param).scalar());
            text += &format!("\n  {element} *p{position} = (void *)args[{position}];");
        }
        for position in 0..kernel.vars.len() {
            text += &format!("\n  long long v{position} = args[{}];", kernel.params.len() + position);
        }
        text
    }
}

/// The target: one scalar thread with no 16-bit floats, and one intrinsic.
fn target() -> Result<Target> {
    let rules = PatternMatcher::parse("toy/kernel.rules", include_str!("kernel.rules"))?;
    let is_half = |scalar| matches!(scalar, Scalar::F16 | Scalar::BF16);
    Ok(Target::new("toy", CLike::new(ToyC))
        .with_lacks(move |_, result, operand| is_half(result.scalar()) || is_half(operand.scalar()))
        .with_rules(Stage::Vectorise, rules))
}

/// The backend, which describes and opens the device.
pub struct Toy;

// SAFETY: the launch rule fits the signature that `ToyC` writes, and lowered kernels stay inside their buffers.
unsafe impl Backend for Toy {
    fn name(&self) -> &str {
        "toy"
    }

    fn describe(&self, variant: Option<&str>) -> Result<Description> {
        if let Some(variant) = variant {
            return Err(Error::new(ErrorKind::Device, format!("there is no variant {variant:?}")));
        }
        let rules = PatternMatcher::parse("toy/queue.rules", include_str!("queue.rules"))? + HostQueue::rules()?;
        Ok(Description::new("scalar C on this processor", Some(target()?), QueueModel::on_host(rules)))
    }

    fn open(&self, variant: Option<&str>) -> Result<Arc<dyn Driver>> {
        Ok(Arc::new(ToyDriver(self.describe(variant)?)))
    }
}

/// The open device: its allocator, its loader and its queue.
struct ToyDriver(Description);

impl Driver for ToyDriver {
    fn description(&self) -> Description {
        self.0.clone()
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        if bytes > MOST_BYTES {
            return Err(Error::new(ErrorKind::OutOfMemory, format!("the toy has no room for {bytes} bytes")));
        }
        Ok(Box::new(HostMemory::new(bytes)?))
    }

    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        Some(Arc::new(Cc))
    }

    unsafe fn load(&self, name: &str, binary: &[u8]) -> Result<Box<dyn Kernel>> {
        // SAFETY: the caller vouches for the binary.
        unsafe { load_shared_object(name, binary) }
    }

    fn open_queue(&self, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(HostQueue::new(request, (), &[])))
    }
}

/// The compiler.
struct Cc;

impl Compiler for Cc {
    fn identity(&self) -> Result<String> {
        Ok(format!("toy {FLAGS:?} {}", CC.run(|cc| cc.arg("--version"))?))
    }

    fn compile(&self, code: &Code) -> Result<Vec<u8>> {
        CC.compile("kernel.c", &code.source, |cc, input, output| {
            cc.args(FLAGS).arg(input).arg("-o").arg(output).arg("-lm")
        })
    }
}
