//! A model runs a kernel's twin, so here its source is compiled for the host and held against the evaluator.
#![allow(unsafe_code)]

use std::process::Command;
use std::sync::Arc;

use uopc::encode::QueueModel;
use uopc::exec::{Backend, Compiler, Description, Driver, HostQueue, Kernel, Queue, QueueRequest};
use uopc::rewrite::PatternMatcher;
use uopc::uop::Code;
use uopc::{Registry, Result};

use crate::common::assert_conforms;
use crate::support::{Trial, program, test_with};

const LAUNCH: &str = "rule launch: exec(_, _, kernel, buffers, variables, groups, _, _, items, ...) \
    => invoke(kernel, pointer(words(buffers, variables)), groups, items)";

struct OnHost;

struct Library(libloading::Library);

// SAFETY: the rule fits `launch` in host.h, and lowered kernels stay inside their buffers.
unsafe impl Backend for OnHost {
    fn name(&self) -> &str {
        "source"
    }

    fn describe(&self, _: Option<&str>) -> Result<Description> {
        let rules = &PatternMatcher::parse("launch", LAUNCH)? + &HostQueue::rules()?;
        Ok(Description::new("HIP source on the host", Registry::new().target("hip")?, QueueModel::on_host(rules)))
    }

    fn open(&self, _: Option<&str>) -> Result<Arc<dyn Driver>> {
        Ok(Arc::new(OnHost))
    }
}

impl Driver for OnHost {
    fn description(&self) -> Description {
        self.describe(None).unwrap()
    }

    fn compiler(&self) -> Option<Arc<dyn Compiler>> {
        Some(Arc::new(OnHost))
    }

    unsafe fn load(&self, _: &str, binary: &[u8]) -> Result<Box<dyn Kernel>> {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, binary).unwrap();
        // SAFETY: the caller vouches for the binary.
        Ok(Box::new(Library(unsafe { libloading::Library::new(file.path()) }.unwrap())))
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
}

impl Compiler for OnHost {
    fn identity(&self) -> Result<String> {
        Ok(String::new())
    }

    fn compile(&self, code: &Code) -> Result<Vec<u8>> {
        let source =
            code.source.replace("__attribute__((shared, ", "static __attribute__((").replace("\"+v\"", "\"+m\"");
        let item = format!("static void run_item() {{ call({}); fibres[item].is_done = true; }}", code.name);
        let folder = tempfile::tempdir().unwrap();
        let (input, output) = (folder.path().join("kernel.cpp"), folder.path().join("kernel.so"));
        std::fs::write(
            &input,
            [include_str!("host.h"), &source.replace("amdgpu_flat_work_group_size", "unknown"), &item].concat(),
        )
        .unwrap();
        let flags = "-O1 -w -shared -fPIC -ffp-contract=off -fno-strict-aliasing -fno-exceptions -fuse-ld=lld -lm -o";
        assert!(Command::new("clang-19").arg(input).args(flags.split(' ')).arg(&output).status().unwrap().success());
        Ok(std::fs::read(output).unwrap())
    }
}

pub fn trials() -> Vec<Trial> {
    let is_full = std::env::var_os("FULL").is_some_and(|value| value == "1");
    let filters: &[&str] = if is_full { &[""] } else { &["f16x3/cast", "i8x3/", "reduce/rows_f32"] };
    let trial = |&filter: &&'static str| {
        test_with(
            format!("amd::source::conforms in {filter:?}"),
            program(&["clang-19"]).and(super::compiler()),
            move |()| {
                assert_conforms(&Registry::new().register(OnHost).open("source").unwrap(), filter);
            },
        )
    };
    filters.iter().map(trial).collect()
}
