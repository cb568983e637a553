//! The SPIR-V for features that the driver at hand may lack. None of this needs a device.

use std::path::{Path, PathBuf};
use std::process::Command;

use uopc::Registry;
use uopc::lower::{Options, Stage, listing, lower};
use uopc::uop::{Arg, Program};

use crate::common::{fails, options, program};
use crate::support::{self, Trial, test_with, tests};

const KERNELS: [&str; 7] =
    ["attention_causal", "convolution_f16", "folds", "packed_weights", "product_f16", "product_i8", "softmax_odd"];
const DEVICES: [&str; 2] =
    ["vulkan:generic,halves,warps,exp2,atomics,subnormals", "vulkan:generic,no-bytes,no-doubles"];

pub fn trials() -> Vec<Trial> {
    let validated = KERNELS.into_iter().flat_map(|name| DEVICES.map(|device| (name, device))).map(|(name, device)| {
        let tools = support::program(&["spirv-as"]).and_then(|own| Ok([own, support::program(&["spirv-val"])?]));
        test_with(format!("modules::{name} is valid for {device}"), tools, move |tools| validate(&tools, name, device))
    });
    let others = tests![
        halves_multiply_on_cooperative_matrices,
        a_feature_that_is_turned_off_is_not_used,
        what_needs_doubles_is_refused_by_name,
        wrong_source_is_explained,
    ];
    validated.chain(others).collect()
}

fn kernel(name: &str) -> Program {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/cuda/kernels/{name}.uop"));
    program(&std::fs::read_to_string(path).unwrap())
}

fn source(program: &Program, device: &str) -> uopc::Result<String> {
    listing(program, &Registry::new().target(device)?.unwrap(), &Options::default(), Stage::Source)
}

fn validate([assembler, validator]: &[PathBuf; 2], name: &str, device: &str) {
    let target = Registry::new().target(device).unwrap().unwrap();
    let (lowered, folder) = (lower(&kernel(name), &target, &Options::default()).unwrap(), tempfile::tempdir().unwrap());
    let (graph, mut count) = (lowered.graph(), 0);
    for node in graph.postorder(lowered.root()) {
        let Arg::Code(code) = graph.arg(node) else { continue };
        for source in [&code.source, &code.needs.unaligned].into_iter().filter(|source| !source.is_empty()) {
            std::fs::write(folder.path().join("text"), source).unwrap();
            for (tool, arguments) in [(assembler, &["text", "-o", "module"][..]), (validator, &["module"])] {
                let mut command = Command::new(tool);
                let output = command.current_dir(&folder).args(["--target-env", "vulkan1.2"]).args(arguments).output();
                let output = output.unwrap();
                assert!(output.status.success(), "{}: {}", code.name, String::from_utf8_lossy(&output.stderr));
            }
            count += 1;
        }
    }
    assert!(count > 0);
}

fn halves_multiply_on_cooperative_matrices() {
    for name in ["product_f16", "convolution_f16"] {
        let device = "vulkan:generic,halves,warps,matrices";
        assert!(source(&kernel(name), device).unwrap().contains("OpCooperativeMatrixMulAddKHR"), "{name}");
        Registry::new().build(&kernel(name), device, &options(|_| {})).unwrap();
    }
}

fn a_feature_that_is_turned_off_is_not_used() {
    let cases = [
        ("product_odd", "bytes", "OpCapability Int16"),
        ("product_f16", "halves", "OpCapability Float16"),
        ("softmax", "warps", "OpGroupNonUniformShuffleXor"),
        ("softmax", "doubles", "OpCapability Float64"),
        ("softmax", "exp2", " Exp2 "),
        ("softmax", "subnormals", "DenormPreserve"),
        ("product_f32", "fma", " Fma "),
    ];
    for (name, feature, mark) in cases {
        let uses = |word: &str| source(&kernel(name), &format!("vulkan:generic,{word}")).unwrap().contains(mark);
        assert_eq!([uses(feature), uses(&format!("no-{feature}"))], [true, false], "{feature}");
    }
}

fn what_needs_doubles_is_refused_by_name() {
    let text =
        "input x: f64[8]; output y: f64[8]\nkernel k(y: f64[8], x: f64[8]) { for i in 8 { y[i] = -x[i] } }\nk(y, x)";
    fails(source(&program(text), "vulkan:generic,no-doubles"), "on f64");
    assert!(Registry::new().describe("vulkan:generic,no-doubles").unwrap().summary.contains("no f64, sin or pow"));
}

fn wrong_source_is_explained() {
    let build = |from: &str, to: &str| {
        let text = include_str!("invalid.uop").replace(from, to);
        Registry::new().build(&program(&text), "vulkan:generic", &options(|options| options.allow_code = true))
    };
    fails(build("OpTypeVoid", "OpTypeNothing"), "line 6 of its SPIR-V: \"OpTypeNothing\" means nothing");
    fails(build("GLCompute", "Graphics"), "line 3 of its SPIR-V: \"Graphics\" means nothing");
    fails(build("entry \"invalid\"", "entry \"other\""), "no such entry");
}
