//! NVIDIA's assembler accepts the PTX, for aligned and for unaligned buffers.

use std::path::Path;
use std::process::Command;

use uopc::Registry;
use uopc::lower::{Options, lower};
use uopc::uop::{Arg, Program};

use crate::support::{Trial, program, test_with};

/// Returns all the PTX.
pub fn assemble(ptxas: &Path, program: &Program, architecture: &str, options: &Options) -> String {
    let target = Registry::new().target(&format!("cuda:{architecture}")).unwrap().unwrap();
    let (lowered, folder) = (lower(program, &target, options).unwrap(), tempfile::tempdir().unwrap());
    let (graph, mut assembled) = (lowered.graph(), String::new());
    for node in graph.postorder(lowered.root()) {
        let Arg::Code(code) = graph.arg(node) else { continue };
        for source in [&code.source, &code.needs.unaligned].into_iter().filter(|source| !source.is_empty()) {
            let (path, machine) =
                (folder.path().join("kernel.ptx"), source.lines().find_map(|line| line.strip_prefix(".target ")));
            std::fs::write(&path, source).unwrap();
            // As relocatable code where the driver's linker would get it.
            let mut command = Command::new(ptxas);
            let output = command
                .args((machine != Some("sm_90a")).then_some("--compile-only"))
                .args(["--warn-on-spills", "-arch", machine.unwrap(), "-o"])
                .arg(path.with_extension("cubin"))
                .arg(&path)
                .output()
                .unwrap();
            // It only warns where it must run matrix instructions one by one.
            let log = String::from_utf8_lossy(&output.stderr);
            assert!(output.status.success() && !log.contains("serialized"), "{}: {log}", code.name);
            let is_fed = source.contains("cp.async.bulk.tensor");
            assert!(!is_fed || !log.contains("spilled"), "{}: {log}", code.name);
            assembled += source;
        }
    }
    assert!(!assembled.is_empty());
    assembled
}

pub fn trials() -> Vec<Trial> {
    let for_architecture = |architecture: &'static str| {
        crate::kernels().into_iter().chain(crate::large_kernels()).map(move |(name, kernel)| {
            let is_fed = name.starts_with("fed_") && architecture == "sm_90a";
            let name = format!("assembler::{name} for {architecture}");
            test_with(name, program(&["ptxas"]), move |ptxas| {
                let ptx = assemble(&ptxas, &kernel, architecture, &Options::default());
                let has_tma = ptx.contains("cp.async.bulk.tensor");
                assert!(if has_tma { architecture == "sm_90a" } else { !is_fed });
                assert!(!is_fed || ptx.contains("wgmma.wait_group.sync.aligned 1"), "products do not overlap");
            })
        })
    };
    ["sm_80", "sm_90", "sm_90a"].into_iter().flat_map(for_architecture).collect()
}
