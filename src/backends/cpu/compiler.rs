//! Builds C into a shared library with the system's compiler.

use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Command, Output, Stdio};
use std::sync::{Arc, OnceLock};

use super::{Route, features};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::exec::Compiler;
use crate::exec::kit::{ScratchDir, failure_log, find_program};
use crate::lower::Target;
use crate::uop::Code;

const NATIVE: &[&str] = match () {
    _ if cfg!(any(target_arch = "x86_64", target_arch = "x86")) => &["-march=native"],
    _ if cfg!(any(target_arch = "aarch64", target_arch = "powerpc64")) => &["-mcpu=native"],
    _ => &[],
};
const FLAGS: &[&str] =
    &["-O2", "-fPIC", "-shared", "-fno-strict-aliasing", "-fno-math-errno", "-ffp-contract=off", "-pipe"];

/// The route through C, built by its command, or else by `CC` or `cc`.
#[derive(Clone, Debug)]
pub struct ThroughC {
    /// The compiler, with any arguments of its own.
    pub command: Option<String>,
}

impl ThroughC {
    /// Whether the compiler's program is there. Running it would take longer than another route needs in all.
    pub fn is_present(&self) -> bool {
        let program = &SystemCompiler::new(self.command.as_deref(), None).command[0];
        find_program(program).is_some() || Path::new(program).is_file()
    }
}

// SAFETY: the target renders such functions in C.
#[allow(unsafe_code)]
unsafe impl Route for ThroughC {
    fn summary(&self) -> String {
        format!("C and `{}`", SystemCompiler::new(self.command.as_deref(), None).command[0].display())
    }

    fn target(&self, variant: Option<&str>) -> Result<Target> {
        variant.map_or_else(|| Ok(super::target()), super::variant)
    }

    fn compiler(&self, variant: Option<&str>) -> Result<Arc<dyn Compiler>> {
        let extensions = variant.map(features::of_variant).transpose()?;
        Ok(Arc::new(SystemCompiler::new(self.command.as_deref(), extensions)))
    }
}

struct SystemCompiler {
    /// The program, and the arguments that came with it.
    command: Vec<OsString>,
    /// All that kernels may use; `None` allows whatever this processor has.
    extensions: Option<&'static [&'static str]>,
    /// Its version, and the flags for this processor if it takes them.
    probed: OnceLock<Result<(String, Vec<String>)>>,
}

impl SystemCompiler {
    fn new(command: Option<&str>, extensions: Option<&'static [&'static str]>) -> Self {
        let given = command.map(OsString::from).or_else(|| std::env::var_os("CC")).unwrap_or_default();
        let mut command: Vec<OsString> = match given.to_str() {
            Some(text) if !Path::new(text).is_file() => text.split_whitespace().map(Into::into).collect(),
            _ => vec![given],
        };
        if command.is_empty() {
            command.push("cc".into());
        }
        Self { command, extensions, probed: OnceLock::new() }
    }

    fn run(&self, prepare: impl FnOnce(&mut Command) -> &mut Command) -> Result<Output> {
        let mut command = Command::new(&self.command[0]);
        prepare(command.args(&self.command[1..]).stdin(Stdio::null())).output().map_err(|error| {
            let name = self.command[0].display();
            let cause = format!("cannot run the C compiler `{name}`: {error}; install gcc or clang, or name one in CC");
            Error::new(ErrorKind::Compile, cause)
        })
    }

    fn processor_flags(&self) -> Vec<String> {
        // GNU as takes Arm's dot products only from version 8.2 on, which `native` does not give for a core that gcc lacks.
        let has = |name: &&str| {
            self.extensions.map_or(features::lacking([*name].into_iter()).is_empty(), |all| all.contains(name))
        };
        let dots: Vec<&str> = super::extensions("i8mm").unwrap_or_default().1.iter().copied().filter(has).collect();
        match self.extensions {
            _ if !dots.is_empty() => vec![format!("-march=armv8.2-a+{}", dots.join("+"))],
            Some(extensions) => extensions.iter().map(|extension| format!("-m{extension}")).collect(),
            None => NATIVE.iter().map(|&flag| flag.into()).collect(),
        }
    }

    fn probe(&self) -> Result<(String, Vec<String>)> {
        let probe = || {
            // `-###` shows the version and what the flags mean on this processor, and compiles nothing.
            let ask = |flags: &[String]| self.run(|command| command.args(flags).args(["-###", "-E", "-x", "c", "-"]));
            let flags = self.processor_flags();
            let mut answer = (ask(&flags)?, flags);
            if !answer.0.status.success() && self.extensions.is_none() {
                answer = (ask(&[])?, Vec::new());
            }
            ensure!(
                answer.0.status.success(),
                Compile,
                "the C compiler `{}` does not work: {}",
                self.command[0].display(),
                failure_log(&answer.0)
            );
            // clang also names the working folder there, which must not split the cache.
            let text = String::from_utf8_lossy(&answer.0.stderr);
            Ok((text.split("\" \"").filter(|word| !word.contains("compilation-dir")).collect(), answer.1))
        };
        self.probed.get_or_init(probe).clone()
    }
}

impl Compiler for SystemCompiler {
    fn requirements(&self) -> String {
        features::requirements(self.extensions)
    }

    fn identity(&self) -> Result<String> {
        let (version, native) = self.probe()?;
        Ok(format!("{:?} {native:?} {FLAGS:?}\n{version}\n{}", self.command, processor()))
    }

    fn compile(&self, code: &Code) -> Result<Vec<u8>> {
        let (native, folder) = (self.probe()?.1, ScratchDir::new()?);
        let (source, library) = (folder.write("kernel.c", &code.source)?, folder.path().join("kernel.so"));
        let output =
            self.run(|command| command.args(&native).args(FLAGS).arg(&source).arg("-o").arg(&library).arg("-lm"))?;
        ensure!(
            output.status.success(),
            Compile,
            "`{}` failed with {}",
            self.command[0].display(),
            failure_log(&output)
        );
        std::fs::read(&library).map_err(|error| {
            Error::new(ErrorKind::Compile, format!("`{}` made no library: {error}", self.command[0].display()))
        })
    }
}

/// The model and features of the first processor, where the system tells them.
fn processor() -> String {
    const KEYS: &[&str] =
        &["vendor_id", "cpu family", "model", "flags", "Features", "CPU implementer", "CPU part", "isa"];
    let Ok(file) = std::fs::File::open("/proc/cpuinfo") else { return std::env::consts::ARCH.into() };
    let first = BufReader::new(file).lines().map_while(Result::ok).take_while(|line| !line.is_empty());
    first.filter(|line| KEYS.iter().any(|key| line.starts_with(key))).collect()
}
