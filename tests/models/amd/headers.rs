//! Constants, layouts and signatures, held against AMD's and Linux's own headers by the C compiler.

use std::path::{Path, PathBuf};
use std::process::Command;

use uopc::models::{Function, amd_declarations};

use crate::support::{Need, Trial, test_with};

const HSA: &str = "#include <hsa/hsa_ext_amd.h>\n#include <hsa/amd_hsa_queue.h>\n\
    #define IN_ORDER(type) (type << HSA_PACKET_HEADER_TYPE | 1 << HSA_PACKET_HEADER_BARRIER \
    | HSA_FENCE_SCOPE_SYSTEM << HSA_PACKET_HEADER_SCACQUIRE_FENCE_SCOPE \
    | HSA_FENCE_SCOPE_SYSTEM << HSA_PACKET_HEADER_SCRELEASE_FENCE_SCOPE)";
const HIP: &str = "#define __HIP_PLATFORM_AMD__\n#include <hip/hip_runtime_api.h>";
const KFD: &str = "#include <linux/kfd_ioctl.h>";
const DESCRIPTOR: &str = "#include <hsa/amd_hsa_kernel_code.h>";
/// Linux reads RDNA 3's register bases from the card. They are RDNA 2's.
const PACKETS: &str = "#define __maybe_unused\n#include <amdgpu/nvd.h>\n#include <amdgpu/sdma_v6_0_0_pkt_open.h>\n\
    #include <include/soc21_enum.h>\n#include <include/sienna_cichlid_ip_offset.h>\n\
    #include <include/asic_reg/gc/gc_11_0_0_offset.h>\n#include <include/asic_reg/gc/gc_11_0_0_sh_mask.h>\n\
    #define SH(name) (GC_BASE__INST0_SEG0 + name - PACKET3_SET_SH_REG_START)";

/// What `cc` prints, or its complaints.
fn compile(folder: &Path, mode: &str, source: &str) -> Result<String, String> {
    let own = tempfile::tempdir().unwrap();
    let (file, drm) = (own.path().join("check.c"), own.path().join("drm"));
    // All that kfd_ioctl.h wants of a header that comes in another package.
    std::fs::create_dir(&drm).and_then(|()| std::fs::write(drm.join("drm.h"), "#include <linux/types.h>")).unwrap();
    std::fs::write(&file, format!("#include <stdbool.h>\n#include <stddef.h>\n{source}\n")).unwrap();
    let output =
        Command::new("cc").args([mode, "-w", "-I"]).arg(folder).arg("-I").arg(own.path()).arg(file).output().unwrap();
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}

/// The declaration of each parameter, from preprocessed text.
fn parameters<'a>(header: &'a str, function: &str) -> Vec<&'a str> {
    let starts_here = |&(at, _): &(usize, &str)| {
        header[..at].ends_with([' ', '\n', '*']) && header[at + function.len()..].trim_start().starts_with('(')
    };
    let (at, _) =
        header.match_indices(function).find(starts_here).unwrap_or_else(|| panic!("{function} is not declared"));
    let (list, mut depth) = (header[at..].split_once('(').unwrap().1.split_once(';').unwrap().0, 0);
    let is_between = |letter: char| {
        depth += i32::from(letter == '(') - i32::from(letter == ')');
        letter == ',' && depth == 0
    };
    list.rsplit_once(')')
        .unwrap()
        .0
        .split(is_between)
        .map(str::trim)
        .filter(|part| !["", "void"].contains(part))
        .collect()
}

fn check(folder: &Path, name: &str, includes: &str) {
    let (declared, header) = (amd_declarations(name).unwrap(), compile(folder, "-E", includes).unwrap());
    let mut values = declared.values;
    for &Function(function, result, taken) in declared.functions {
        let given = parameters(&header, function);
        assert_eq!(given.len(), taken.len(), "{function}");
        let mut arguments = Vec::new();
        for (declaration, &(parameter, bytes)) in given.into_iter().zip(taken) {
            let member = format!("((struct {{ {declaration}; }} *)0)->{}", parameter.trim_start_matches("r#"));
            values.push((format!("sizeof({member})"), bytes as u64));
            arguments.push(member);
        }
        // GNU C gives `void` a size of 1.
        values.push((format!("sizeof({function}({}))", arguments.join(", ")), result.max(1) as u64));
    }
    let assertions = |error: u64| -> String {
        let assertion = |(expression, value): &(String, u64)| {
            format!("\n_Static_assert(({expression}) == {}u, \"\");", value + error)
        };
        values.iter().map(assertion).collect()
    };
    compile(folder, "-fsyntax-only", &format!("{includes}{}", assertions(0))).unwrap_or_else(|log| panic!("{log}"));
    assert!(compile(folder, "-fsyntax-only", &format!("{includes}{}", assertions(1))).is_err());
}

fn installed(header: &str, package: &str) -> Need<PathBuf> {
    let folders = ["/usr/include", "/opt/rocm/include"].map(PathBuf::from);
    folders.into_iter().find(|folder| folder.join(header).is_file()).ok_or(format!("{package} is not installed"))
}

pub fn trials() -> Vec<Trial> {
    let trial = |name: &'static str, includes: &'static str, folder: Need<PathBuf>| {
        test_with(format!("amd::headers::{name}"), folder, move |folder| check(&folder, name, includes))
    };
    let packets = match std::env::var_os("UOPC_LINUX_SOURCE") {
        Some(linux) => trial("packets", PACKETS, Ok(Path::new(&linux).join("drivers/gpu/drm/amd"))),
        None => Trial::ignorable_test("amd::headers::packets", || {
            Ok(libtest_mimic::Completion::ignored_with("it needs Linux's source; set UOPC_LINUX_SOURCE"))
        }),
    };
    vec![
        trial("kfd", KFD, installed("linux/kfd_ioctl.h", "linux-libc-dev")),
        trial("descriptor", DESCRIPTOR, installed("hsa/hsa.h", "libhsa-runtime-dev")),
        trial("hsa", HSA, installed("hsa/hsa.h", "libhsa-runtime-dev")),
        trial("hip", HIP, installed("hip/hip_runtime_api.h", "libamdhip64-dev")),
        packets,
    ]
}
