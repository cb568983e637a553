//! Device `llvm`, and the object files that it makes for other machines.

use std::path::{Path, PathBuf};
use std::process::{Command, Output};

use uopc::lower::{Stage, Target};
use uopc::uop::Program;
use uopc::{CompileOptions, Device, ErrorKind, Registry};

use crate::harness::{Case, parse, seeds};
use crate::support::{Need, Trial, program, test, test_with};
use crate::{emulate, succeed, text};

const SCALE: &str = "input x: f32[64]\noutput y: f32[64]
kernel scale(to: f32[64], from: f32[64]) { for i in 64 { to[i] = pow(from[i], from[63 - i]) } }\nscale(y, x)";

fn target(device: &str) -> Target {
    Registry::new().target(device).unwrap().unwrap()
}

fn uncached() -> CompileOptions {
    let mut options = CompileOptions::default();
    (options.allow_code, options.cache) = (true, false);
    options
}

/// The command line in a folder that holds `scale.uop` and the cache, with no programs to call.
fn uopc(folder: &Path, line: &str) -> Command {
    std::fs::write(folder.join("scale.uop"), SCALE).unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_uopc"));
    command.args(line.split(' ')).current_dir(folder).env("UOPC_CACHE_DIR", folder.join("cache")).env("PATH", "");
    command
}

fn files(folder: &Path) -> Vec<PathBuf> {
    let entries = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    entries.flat_map(|path| if path.is_dir() { files(&path) } else { vec![path] }).collect()
}

fn the_schedules_of_other_processors_run((): ()) {
    let targets = ["llvm:avx512", "llvm:generic"].map(target);
    for seed in seeds(0..12) {
        Case::new(&text(seed), seed).check_on("llvm", &targets[seed as usize % targets.len()], Stage::Source);
    }
}

fn it_needs_no_program_and_keeps_what_it_compiled((): ()) {
    let folder = tempfile::tempdir().unwrap();
    let run = || {
        succeed(&mut uopc(folder.path(), "check -d llvm --against interp scale.uop"));
        let written = |path: PathBuf| (path.metadata().unwrap().modified().unwrap(), path);
        files(&folder.path().join("cache/kernels")).into_iter().map(written).collect::<Vec<_>>()
    };
    let first = run();
    assert_eq!(first.len(), 1);
    assert_eq!(run(), first);
}

fn a_declared_op_has_its_meaning((): ()) {
    let (folder, tests) = (tempfile::tempdir().unwrap(), Path::new(env!("CARGO_MANIFEST_DIR")).join("tests"));
    std::fs::copy(tests.join("dsp/average.uop"), folder.path().join("average.uop")).unwrap();
    let rules = "rules 1\nop halve(a: i16) -> i16 \"not_llvm({0})\" { a >> 1 }\nrule halve: i16(a) >> 1 => halve(a) if a: scalar";
    std::fs::write(folder.path().join("halve.rules"), rules).unwrap();
    let listing =
        uopc(folder.path(), "lower -d llvm:generic --rules halve.rules --stage simplify average.uop").output();
    assert!(String::from_utf8(listing.unwrap().stdout).unwrap().contains("halve("));
    succeed(&mut uopc(folder.path(), "check -d llvm --against interp --trusted --rules halve.rules average.uop"));
}

fn bad_ir_is_an_error((): ()) {
    let lowered = uopc::lower::lower(&parse(SCALE), &target("llvm"), &Default::default()).unwrap().to_string();
    for (right, wrong, cause) in [
        ("ret void", "ret nonsense", "parse"),
        ("%p0.at = getelementptr i64, ptr %args", "%p0.at = getelementptr i64, ptr %p0", "verify"),
        ("llvm.pow.", "nowhere.", "link"),
    ] {
        let program = parse(&lowered.replace(right, wrong));
        let error = Device::open("llvm").unwrap().compile_with(&program, &uncached()).err().unwrap();
        assert!(
            error.kind() == ErrorKind::Compile && error.to_string().contains(&format!("LLVM cannot {cause}")),
            "{error}"
        );
    }
}

/// The pages that hold code and belong to no file.
fn generated_pages() -> u64 {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let pages = |line: &str| {
        let [span, access, _, _, "0"] = line.split_whitespace().collect::<Vec<_>>()[..] else { return None };
        assert!(!access.contains("wx"), "{line}");
        let [start, end] = <[&str; 2]>::from(span.split_once('-')?).map(|at| u64::from_str_radix(at, 16).unwrap());
        access.contains('x').then_some((end - start) / 4096)
    };
    maps.lines().filter_map(pages).sum()
}

fn code_is_freed_with_its_executable((): ()) {
    // Far more than the tests beside this one hold at any time.
    const COPIES: u64 = 400;
    let (registry, device) = (Registry::new(), Device::open("llvm").unwrap());
    let image = registry.build(&parse(SCALE), "llvm", &uncached()).unwrap();
    #[allow(unsafe_code)]
    // SAFETY: it was built above.
    let copies: Vec<_> = (0..COPIES).map(|_| unsafe { device.load(&image, &uncached()) }.unwrap()).collect();
    let held = generated_pages();
    drop(copies);
    assert!(generated_pages() + COPIES / 2 < held);
}

fn a_missing_library_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let without = |line: &str| uopc(folder.path(), line).env("UOPC_LLVM", "/no/libLLVM.so").output().unwrap();
    let Output { status, stderr, .. } = without("bench -d llvm scale.uop");
    let errors = String::from_utf8_lossy(&stderr);
    assert!(!status.success() && errors.contains("UOPC_LLVM names /no/libLLVM.so"), "{errors}");
    assert!(String::from_utf8_lossy(&without("lower -d llvm:avx2 scale.uop").stdout).contains("<8 x float>"));
}

/// The object files of a program, which the command line has written.
fn objects(program: &Program, device: &str, folder: &Path) -> Vec<PathBuf> {
    std::fs::write(folder.join("program.uop"), program.to_string()).unwrap();
    succeed(&mut uopc(folder, &format!("encode --trusted -d {device} -o objects program.uop")));
    files(&folder.join("objects")).into_iter().filter(|path| path.extension() == Some("bin".as_ref())).collect()
}

fn aarch64_objects_agree_with_the_evaluator((linker, emulator): (PathBuf, PathBuf)) {
    for seed in seeds(0..9) {
        let write = |lowered: &Program, folder: &Path| objects(lowered, "llvm:aarch64", folder);
        let run = |lowered: &Program| emulate(lowered, seed, write, &linker, &emulator);
        Case::new(&text(seed), seed).check_by(&target("llvm:aarch64"), Stage::Source, run);
    }
}

fn aarch64_dot_products_agree((linker, emulator): (PathBuf, PathBuf)) {
    let write = |lowered: &Program, folder: &Path| objects(lowered, "llvm:aarch64-i8mm", folder);
    crate::check_dot_products(&target("llvm:aarch64-i8mm"), |lowered, seed| {
        emulate(lowered, seed, write, &linker, &emulator)
    });
}

fn amdgpu_objects_read_back(objdump: PathBuf) {
    let kernels = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/cuda/kernels");
    let kind = |name: &str| std::fs::read_to_string(kernels.join(name).with_extension("uop")).unwrap();
    for (gpu, program, wanted) in [
        (
            "gfx1100",
            kind("product_f32"),
            &["uop_product.kd", "s_barrier", "ds_store", "global_load_b128", "fmac_f32"][..],
        ),
        ("gfx90a", kind("softmax"), &["s_barrier", "ds_read", "global_store"]),
        ("gfx1030", SCALE.into(), &["uop_scale.kd", "v_fma_f64"]),
    ] {
        let folder = tempfile::tempdir().unwrap();
        let objects = objects(&parse(&program), &format!("llvm:{gpu}"), folder.path());
        let output =
            Command::new(&objdump).args(["-d", "-t", &format!("--mcpu={gpu}")]).args(objects).output().unwrap();
        let listing = String::from_utf8_lossy(&output.stdout);
        for part in ["elf64-amdgpu", "s_endpgm"].iter().chain(wanted) {
            assert!(listing.contains(part), "no {part} for {gpu}: {listing}");
        }
        assert!(!listing.contains("*UND*") && !listing.contains(".long"), "{listing}");
    }
}

pub fn trials(arm: Need<(PathBuf, PathBuf)>) -> Vec<Trial> {
    let library = Device::open("llvm").map(drop).map_err(|error| error.to_string());
    let on_linux = if cfg!(target_os = "linux") { library.clone() } else { Err("the host is not Linux".into()) };
    macro_rules! needing {
        ($($function:ident: $need:expr,)*) => {
            vec![$(test_with(concat!("llvm::", stringify!($function)), $need, $function)),*]
        };
    }
    let mut trials = needing![
        the_schedules_of_other_processors_run: library.clone(),
        it_needs_no_program_and_keeps_what_it_compiled: library.clone(),
        a_declared_op_has_its_meaning: library.clone(),
        bad_ir_is_an_error: library.clone(),
        code_is_freed_with_its_executable: on_linux,
        aarch64_objects_agree_with_the_evaluator: library.clone().and(arm.clone()),
        aarch64_dot_products_agree: library.clone().and(arm),
        amdgpu_objects_read_back: library.and(program(&["llvm-objdump-19", "llvm-objdump"])),
    ];
    trials.push(test("llvm::a_missing_library_is_named", a_missing_library_is_named));
    trials
}
