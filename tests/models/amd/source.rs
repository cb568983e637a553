//! A model runs a kernel's twin, so here its source is compiled for the host and held against the evaluator.
#![allow(unsafe_code)]

use std::process::Command;
use std::sync::Arc;

use uopc::encode::QueueModel;
use uopc::exec::{Backend, Compiler, Description, Driver, HostQueue, Kernel, Queue, QueueRequest};
use uopc::rewrite::PatternMatcher;
use uopc::uop::{Code, Program};
use uopc::{Registry, Result};

use crate::common::{
    assert_agrees_with_evaluator, assert_conforms, assert_multiplies_with, is_full, matrix_kernels, named, needing,
};
use crate::support::{Trial, program, test_with};

const LAUNCH: &str = "rule launch: exec(_, _, kernel, buffers, variables, groups, _, _, items, ...) \
    => invoke(kernel, pointer(words(buffers, variables)), groups, items)";

/// With the architecture that it lowers for, and the most items that each kernel turns out to take.
#[derive(Clone, Copy)]
struct OnHost(&'static str, u64);

struct Library(libloading::Library, u64);

// SAFETY: the rule fits `launch` in host.h, and lowered kernels stay inside their buffers.
unsafe impl Backend for OnHost {
    fn name(&self) -> &str {
        "source"
    }

    fn describe(&self, _: Option<&str>) -> Result<Description> {
        let rules = &PatternMatcher::parse("launch", LAUNCH)? + &HostQueue::rules()?;
        Ok(Description::new(
            "HIP source on the host",
            Registry::new().target(&format!("hip:{}", self.0))?,
            QueueModel::on_host(rules),
        ))
    }

    fn open(&self, _: Option<&str>) -> Result<Arc<dyn Driver>> {
        Ok(Arc::new(*self))
    }
}

impl Driver for OnHost {
    fn description(&self) -> Description {
        self.describe(None).unwrap()
    }

    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        Some(Arc::new(*self))
    }

    unsafe fn load(&self, _: &str, binary: &[u8]) -> Result<Box<dyn Kernel>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, binary).unwrap();
        // SAFETY: the caller vouches for the binary.
        Ok(Box::new(Library(unsafe { libloading::Library::new(file.path()) }.unwrap(), self.1)))
    }

    fn open_queue(&self, request: &QueueRequest) -> Result<Arc<dyn Queue>> {
        Ok(Arc::new(HostQueue::new(request, (), &[])))
    }
}

impl Kernel for Library {
    fn handle(&self) -> u64 {
        // SAFETY: only the address is taken.
        *unsafe { self.0.get::<*const ()>("launch") }.unwrap() as u64
    }

    fn most_items(&self) -> u64 {
        self.1
    }
}

impl Compiler for OnHost {
    fn identity(&self) -> Result<String> {
        Ok(String::new())
    }

    fn compile(&self, code: &Code) -> Result<Vec<u8>> {
        let source =
            code.source.replace("__attribute__((shared, ", "static __attribute__((").replace("\"+v\"", "\"+m\"");
        let item =
            format!("static void run_item() {{ call({}); fibres[item].is_done = true; finished++; }}", code.name);
        let folder = tempfile::tempdir().unwrap();
        let (input, output) = (folder.path().join("kernel.cpp"), folder.path().join("kernel.so"));
        std::fs::write(
            &input,
            [include_str!("host.h"), &source.replace("amdgpu_flat_work_group_size", "unknown"), &item].concat(),
        )
        .unwrap();
        let flags = "-O1 -w -shared -fPIC -ffp-contract=off -fno-strict-aliasing -fno-exceptions -fuse-ld=lld -lm -o";
        let wave = if self.0.starts_with("gfx9") { "-DWAVE=64" } else { "-DWAVE=32" };
        assert!(
            Command::new("clang-19")
                .arg(wave)
                .arg(input)
                .args(flags.split(' '))
                .arg(&output)
                .status()
                .unwrap()
                .success()
        );
        Ok(std::fs::read(output).unwrap())
    }
}

fn a_kernel_with_a_lower_limit_is_lowered_again() {
    let text = include_str!("../../cuda/kernels/softmax.uop");
    let open = |most: u64| Registry::new().register(OnHost("gfx1100", most)).open("source").unwrap();
    let commands = |most: u64| {
        open(most).compile(&Program::parse("softmax", text).unwrap()).map(|own| own.command_buffer().to_string())
    };
    assert!(!commands(256).unwrap().contains(", 16)") && commands(24).unwrap().contains(", 16)"));
    assert_agrees_with_evaluator(&open(24), text);
    assert!(commands(0).unwrap_err().to_string().contains("at most 0 items"));
}

pub fn trials() -> Vec<Trial> {
    let filters: &[&str] = if is_full() { &[""] } else { &["f16x3/cast", "i8x3/", "reduce/rows_f32"] };
    let trial = |&filter: &&'static str| {
        test_with(
            format!("amd::source::conforms in {filter:?}"),
            program(&["clang-19"]).and(super::compiler()),
            move |()| {
                assert_conforms(&Registry::new().register(OnHost("gfx1100", 256)).open("source").unwrap(), filter);
            },
        )
    };
    let families = [("gfx1100", "wmma"), ("gfx942", "mfma"), ("gfx90a", "mfma")];
    // The last two differ only in their sizes.
    let cases = families
        .into_iter()
        .take(2 + usize::from(is_full()))
        .flat_map(|family| matrix_kernels(true).into_iter().map(move |name| (family, name)));
    let products = cases.map(|((architecture, instruction), name)| {
        test_with(format!("amd::source::{name} has {instruction} on {architecture}"), super::compiler(), move |()| {
            let device = Registry::new().register(OnHost(architecture, 256)).open("source").unwrap();
            let program =
                assert_multiplies_with(&device, name, &format!("__builtin_amdgcn_{instruction}_f32_16x16x16"));
            Registry::new().build(&program, &format!("hip:{architecture}"), &Default::default()).unwrap();
        })
    });
    filters
        .iter()
        .map(trial)
        .chain(products)
        .chain(needing("amd::source", &super::compiler(), &named![a_kernel_with_a_lower_limit_is_lowered_again]))
        .collect()
}
