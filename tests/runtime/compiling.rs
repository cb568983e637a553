//! The C compiler, the disk cache, images, and an embedder's own threads and memory.
#![allow(unsafe_code)]

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use uopc::backends::cpu::Cpu;
use uopc::exec::{HostMemory, Image};
use uopc::uop::{Access, Arg, BufferDecl, Code, DType, Graph, Op, Program, Role};
use uopc::{Device, Instance, Registry};

use crate::common::{STEP, fails, instance_with, options, program};
use crate::support::{self, Trial, tests};

pub fn trials() -> Vec<Trial> {
    let mut trials = tests![
        raw_code_runs_only_when_allowed,
        a_missing_compiler_is_named,
        the_cache_survives_damage_and_company,
        an_image_replays_without_a_compiler,
        an_embedder_brings_threads_and_memory,
    ];
    trials.push(support::test_with("compiling::clang_builds_and_is_cached", support::program(&["clang"]), |clang| {
        let folder = tempfile::tempdir().unwrap();
        for _ in 0..2 {
            steps(instance_with(&open(Cpu::new().with_compiler(clang.to_str().unwrap())), STEP, |options| {
                options.cache_dir = Some(folder.path().into())
            }));
            assert_eq!(entries(folder.path()).len(), 2);
        }
    }));
    trials
}

fn open(cpu: Cpu) -> Device {
    Registry::empty().register(cpu).open("cpu").unwrap()
}

fn steps(mut instance: Instance) {
    instance.write("x", &[4; 8]).unwrap();
    instance.run().unwrap();
    assert_eq!((instance.read::<i32>("y").unwrap(), instance.read::<i32>("total").unwrap()), (vec![5; 8], vec![4; 8]));
}

/// Runs `body` for each of `n - 1` tasks, with `y` in scope.
fn raw(body: &str) -> Program {
    let source = format!(
        "void raw(long **args, long begin, long end) {{ long *y = args[0]; for (long i = begin; i < end; i++) {{ {body} }} }}"
    );
    let mut graph = Graph::new();
    let (n, one) = (graph.var("n", -5, 101), graph.index(1));
    let (tasks, y) =
        (graph.apply(Op::Sub, &[n, one]), graph.buffer(DType::I64, BufferDecl::new("y", Role::State, &[100])));
    let code = graph.apply_with(
        Op::Code,
        &[tasks, one, one, one, one, one],
        Arg::Code(Arc::new(Code::new("raw", source, vec![Access::ReadWrite]))),
    );
    let call = graph.apply(Op::Call, &[code, y]);
    Program::new(graph, "raw", &[y, n], &[call]).unwrap()
}

fn counts_tasks(device: &Device) {
    let options = options(|options| (options.allow_code, options.threads) = (true, Some(3)));
    let deep = raw("volatile char stack[768 << 10]; stack[0] = stack[sizeof stack - 1] = 1; y[i] += stack[0];");
    let mut instance = device.compile_with(&deep, &options).unwrap().instantiate().unwrap();
    for n in [-5, 1, 2, 3, 101] {
        instance.set_var("n", n).unwrap();
        instance.submit().unwrap();
    }
    assert_eq!(instance.read::<i64>("y").unwrap(), [&[3, 2][..], &[1; 98]].concat());
}

fn raw_code_runs_only_when_allowed() {
    let device = Device::open("cpu").unwrap();
    fails(device.compile(&raw("")), "holds raw code");
    fails(device.compile_with(&raw("y[i] = unheard_of;"), &options(|options| options.allow_code = true)), "unheard_of");
    counts_tasks(&device);
}

fn a_missing_compiler_is_named() {
    let mut registry = Registry::empty();
    registry.register(Cpu::new().with_compiler("no-such-cc -O1"));
    let cause = "cannot run the C compiler `no-such-cc`";
    fails(registry.open("cpu").unwrap().compile(&program(STEP)), cause);
    fails(registry.devices().remove(0).summary, cause);
}

fn entries(cache: &Path) -> Vec<PathBuf> {
    std::fs::read_dir(cache.join("kernels")).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn the_cache_survives_damage_and_company() {
    let folder = tempfile::tempdir().unwrap();
    let (script, log) = (folder.path().join("cc.sh"), folder.path().join("log"));
    std::fs::write(&script, format!("case \"$*\" in *-shared*) echo >> '{}';; esac\nexec cc \"$@\"", log.display()))
        .unwrap();
    let run = |cache: bool| {
        let device = open(Cpu::new().with_compiler(format!("sh {}", script.display())));
        steps(instance_with(&device, STEP, |options| {
            (options.cache, options.cache_dir) = (cache, Some(folder.path().into()))
        }));
    };
    let compiles = |work: &dyn Fn()| {
        std::fs::write(&log, "").unwrap();
        work();
        std::fs::read(&log).unwrap().len()
    };
    std::thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(|| run(true)))));
    assert_eq!((entries(folder.path()).len(), compiles(&|| run(true)), compiles(&|| run(false))), (2, 0, 2));
    let (entry, other) = (&entries(folder.path())[0], &entries(folder.path())[1]);
    let whole = std::fs::read(entry).unwrap();
    let mut flipped = whole.clone();
    flipped[whole.len() / 2] ^= 1;
    for damaged in [Vec::new(), whole[..whole.len() / 2].to_vec(), flipped, std::fs::read(other).unwrap()] {
        std::fs::write(entry, damaged).unwrap();
        assert_eq!((compiles(&|| run(true)), compiles(&|| run(true))), (1, 0));
    }
    steps(instance_with(&open(Cpu::new()), STEP, |options| options.cache_dir = Some(log.join("not a folder"))));
}

fn an_image_replays_without_a_compiler() {
    let bytes = Registry::new().build(&program(STEP), "cpu", &options(|_| {})).unwrap().to_bytes();
    let device = open(Cpu::replay_only().with_compiler("no-such-cc"));
    // SAFETY: the image was just built.
    let load = |bytes: &[u8]| unsafe { device.load(&Image::from_bytes(bytes)?, &options(|_| {})) };
    steps(load(&bytes).unwrap().instantiate().unwrap());
    assert_eq!(Image::from_bytes(&bytes).unwrap().declarations().unwrap().buffers().count(), 3);
    fails(load(&bytes[..bytes.len() - 1]), "cut short");
    fails(load(&[&[3], &bytes[1..]].concat()), "has version 3");
    steps(load(&[&[1], &bytes[1..]].concat()).unwrap().instantiate().unwrap());
    let portable = Registry::new().build(&program(STEP), "cpu:generic", &options(|_| {})).unwrap().to_bytes();
    assert!(String::from_utf8_lossy(&portable).contains(&format!(
        "\"{} {}\"",
        std::env::consts::ARCH,
        std::env::consts::OS
    )));
    steps(load(&portable).unwrap().instantiate().unwrap());
    let (mut foreign, own) = (bytes.clone(), format!("\"requirements\":\"{}", std::env::consts::ARCH));
    foreign[bytes.windows(own.len()).position(|window| window == own.as_bytes()).unwrap() + own.len() - 1] = b'?';
    fails(load(&foreign), "built for another processor");
}

fn an_embedder_brings_threads_and_memory() {
    static SPREAD: AtomicUsize = AtomicUsize::new(0);
    static ALLOCATED: AtomicUsize = AtomicUsize::new(0);
    let cpu = Cpu::new().with_thread_pool(|count, part| {
        SPREAD.fetch_add(1, SeqCst);
        (0..count).rev().for_each(part);
    });
    counts_tasks(&open(cpu.with_allocator(|bytes| {
        ALLOCATED.fetch_add(bytes, SeqCst);
        Ok(Box::new(HostMemory::new(bytes)?))
    })));
    assert_eq!((SPREAD.load(SeqCst), ALLOCATED.load(SeqCst) >= 800), (2, true));
}
