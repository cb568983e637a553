//! Builds kernels into shared objects for Hexagon, with clang and lld.

use std::path::PathBuf;
use std::sync::OnceLock;

use crate::error::Result;
use crate::exec::Compiler;
use crate::exec::kit::{ScratchDir, Tool};
use crate::uop::Code;

/// The combiner would turn each unaligned load into an aligned one and a shuffle, which is more instructions.
const FLAGS: &str = "--target=hexagon -mcpu=hexagonv65 -mhvx=v65 -mhvx-length=128b -O2 -G0 -ffreestanding \
    -fno-strict-aliasing -ffp-contract=off -fno-stack-protector -fno-vectorize -fno-slp-vectorize \
    -ffunction-sections -fdata-sections -fvisibility=hidden -fPIC -w -mllvm -hexagon-vector-combine=false";
const WIDE: &str = include_str!("c/wide.h");
/// What kernels may call, each with parts of the names that it defines. A helper needs only those before it, and is
/// compiled when a kernel first needs it.
const HELPERS: [(&str, &[&str]); 3] = [
    (include_str!("c/integers.c"), &["__hexagon_", "memcpy", "memmove", "memset"]),
    (include_str!("c/floats.c"), &["df3\0", "sf3\0", "uopc_"]),
    (include_str!("c/functions.c"), &["uopc_exp2", "uopc_log2", "uopc_sin", "uopc_pow"]),
];
const ENTRY_STUB: &str = include_str!("c/entry.c");
const LINKER_SCRIPT: &str = include_str!("c/library.ld");

const CLANG: Tool = Tool { variable: "UOPC_HEXAGON_CLANG", names: &["clang-19", "clang"], package: "clang-19" };
const LINKER: Tool = Tool { variable: "UOPC_HEXAGON_LD", names: &["ld.lld-19", "ld.lld"], package: "lld-19" };

/// A new folder with `source` compiled to `unit.o`.
fn object(source: &str, definitions: &[String]) -> Result<ScratchDir> {
    let folder = ScratchDir::new()?;
    let (input, output) = (folder.write("unit.c", source)?, folder.path().join("unit.o"));
    folder.write("wide.h", WIDE)?;
    CLANG.run(|clang| clang.args(FLAGS.split(' ')).args(definitions).arg("-c").arg(input).arg("-o").arg(output))?;
    Ok(folder)
}

/// A new folder with `source` built into the static program `program`.
pub(super) fn program(source: &str) -> Result<ScratchDir> {
    let folder = object(source, &[])?;
    let (input, output) = (folder.path().join("unit.o"), folder.path().join("program"));
    LINKER.run(|linker| linker.arg("-static").arg(input).arg("-o").arg(output))?;
    Ok(folder)
}

pub(super) struct Toolchain {
    /// Whether libraries get the `entry` stub that FastRPC calls.
    for_hardware: bool,
    identity: OnceLock<Result<String>>,
    helpers: [OnceLock<Result<ScratchDir>>; HELPERS.len()],
}

impl Toolchain {
    pub fn new(for_hardware: bool) -> Self {
        Self { for_hardware, identity: OnceLock::new(), helpers: Default::default() }
    }

    /// What a library must be built for to run on the emulator, or on the hardware.
    pub fn requirement(for_hardware: bool) -> &'static str {
        if for_hardware { "Hexagon V65 over FastRPC" } else { "Hexagon V65 under QEMU" }
    }

    fn link(&self, code: &Code, folder: &ScratchDir, objects: &[PathBuf]) -> Result<Vec<u8>> {
        let (library, script) = (folder.path().join("kernel.so"), folder.write("library.ld", LINKER_SCRIPT)?);
        LINKER.run(|linker| {
            linker.args(["-shared", "--gc-sections", "-z", "max-page-size=4096"]).args(objects).arg("-o").arg(&library);
            match self.for_hardware {
                true => linker.arg("-T").arg(&script),
                false => linker.args(["-z", "defs", "-e", &code.name]),
            }
        })?;
        folder.read("kernel.so")
    }
}

impl Compiler for Toolchain {
    fn requirements(&self) -> String {
        Self::requirement(self.for_hardware).into()
    }

    fn identity(&self) -> Result<String> {
        let ask = || {
            let [clang, linker] = [CLANG, LINKER].map(|tool| tool.run(|command| command.arg("--version")));
            let sources =
                [&[FLAGS, WIDE, ENTRY_STUB, LINKER_SCRIPT], &HELPERS.map(|helper| helper.0)[..]].concat().concat();
            Ok(format!("{}\n{}{}{sources}", self.requirements(), clang?, linker?))
        };
        self.identity.get_or_init(ask).clone()
    }

    fn compile(&self, code: &Code) -> Result<Vec<u8>> {
        let folder = match self.for_hardware {
            true => {
                let definitions = ["-DLOCAL=static".into(), format!("-DKERNEL={}", code.name)];
                object(&format!("{}\n{ENTRY_STUB}", code.source), &definitions)?
            }
            false => object(&code.source, &["-DLOCAL=".into()])?,
        };
        let mut objects = vec![folder.path().join("unit.o")];
        let unit = folder.read("unit.o")?;
        let mentions = |name: &&str| unit.windows(name.len()).any(|bytes| bytes == name.as_bytes());
        let needed = HELPERS.iter().rposition(|(_, names)| names.iter().any(mentions)).map_or(0, |last| last + 1);
        for ((source, _), built) in HELPERS[..needed].iter().zip(&self.helpers) {
            let built = built.get_or_init(|| object(source, &[])).as_ref().map_err(Clone::clone)?;
            objects.push(built.path().join("unit.o"));
        }
        self.link(code, &folder, &objects)
    }
}
