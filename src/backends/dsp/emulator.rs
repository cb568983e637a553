//! Runs each batch of launches and copies in one process of `qemu-hexagon`.
#![allow(unsafe_code)]

use std::ffi::OsString;
use std::io::Read;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitStatus, Stdio};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::Duration;

use super::arena::Arena;
use super::queue::{Loaded, Machine, Work};
use super::toolchain;
use crate::error::{Error, ErrorKind, Result, bail};
use crate::exec::Memory;
use crate::exec::kit::{ScratchDir, Tool};

const QEMU: Tool =
    Tool { variable: "UOPC_HEXAGON_QEMU", names: &["qemu-hexagon", "qemu-hexagon-static"], package: "qemu-user" };
const TIME_LIMIT_VARIABLE: &str = "UOPC_HEXAGON_SECONDS";
const USUAL_TIME_LIMIT: Duration = Duration::from_secs(280);

pub(super) struct Emulator {
    qemu: OsString,
    arena: Arc<Arena>,
    time_limit: Duration,
    /// Holds the guest program.
    runner: OnceLock<Result<ScratchDir>>,
}

impl Emulator {
    pub fn open() -> Result<Self> {
        let time_limit = match std::env::var(TIME_LIMIT_VARIABLE) {
            Ok(text) => text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()),
            Err(_) => Some(USUAL_TIME_LIMIT),
        };
        let Some(time_limit) = time_limit else { bail!(Device, "{TIME_LIMIT_VARIABLE} is not a number of seconds") };
        Ok(Self { qemu: QEMU.find()?, arena: Arena::new()?, time_limit, runner: OnceLock::new() })
    }

    /// The `struct batch` of `c/runner.c`.
    fn encode(&self, work: &[Work<'_>]) -> Result<Vec<u64>> {
        let mut words = vec![work.len() as u64, 0, 0];
        for item in work {
            let (entry, buffers, values) = match item {
                Work::Launch { kernel, buffers, variables } => {
                    let entry = kernel.mapped.as_ref().map_or(0, |&(_, entry)| entry);
                    (self.arena.offset_of(entry)?, *buffers, *variables)
                }
                Work::Copy { to, from, bytes } => (0, &[*to, *from][..], std::slice::from_ref(bytes)),
            };
            words.extend([entry, buffers.len() as u64, values.len() as u64]);
            buffers.iter().try_for_each(|&buffer| self.arena.offset_of(buffer).map(|offset| words.push(offset)))?;
            words.extend(values);
        }
        Ok(words)
    }

    /// How the guest has ended and what QEMU has said; `None` if it ran out of time.
    fn emulate(&self, runner: &ScratchDir, batch: usize) -> std::io::Result<Option<(ExitStatus, String)>> {
        let mut command = Command::new(&self.qemu);
        command.arg(runner.path().join("program")).arg(batch.to_string()).env_clear();
        command.stdin(self.arena.file.try_clone()?).stdout(Stdio::null()).stderr(Stdio::piped());
        // SAFETY: both calls are plain system calls. The guest must not outlive the host, nor leave a core file.
        unsafe {
            command.pre_exec(|| {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                libc::setrlimit(libc::RLIMIT_CORE, &libc::rlimit { rlim_cur: 0, rlim_max: 0 });
                Ok(())
            })
        };
        let mut child = command.spawn()?;
        let ((sender, ended), log) = (mpsc::channel(), child.stderr.take());
        let reader = std::thread::Builder::new().spawn(move || {
            let mut text = Vec::new();
            _ = log.map(|mut log| log.read_to_end(&mut text));
            _ = sender.send(String::from_utf8_lossy(&text).trim().to_owned());
        });
        let log = ended.recv_timeout(self.time_limit).ok();
        if log.is_none() {
            child.kill()?;
        }
        let status = child.wait()?;
        reader.map(|_| log.map(|log| (status, log)))
    }
}

impl Machine for Emulator {
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(self.arena.allocate(bytes)?))
    }

    fn load(&self, name: &str, library: &[u8]) -> Result<Loaded> {
        let Some((segments, entry)) = segments(library) else {
            bail!(Compile, "it is not a shared object for Hexagon that needs no relocation")
        };
        let mut block = self.arena.allocate(segments.iter().map(|segment| segment.end).max().unwrap_or(0))?;
        for Segment { start, contents, .. } in segments {
            block.as_bytes()[start..][..contents.len()].copy_from_slice(contents);
        }
        let entry = block.handle() + entry as u64;
        Ok(Loaded { name: name.into(), library: Vec::new(), mapped: Some((Box::new(block), entry)) })
    }

    fn counter(&self) -> &'static str {
        "instructions"
    }

    fn run(&self, work: &[Work<'_>]) -> Result<u64> {
        let runner = self.runner.get_or_init(|| toolchain::program(include_str!("c/runner.c")));
        let words: Vec<u8> = self.encode(work)?.into_iter().flat_map(u64::to_le_bytes).collect();
        let mut batch = self.arena.allocate(words.len())?;
        batch.as_bytes()[..words.len()].copy_from_slice(&words);
        let ending = self.emulate(runner.as_ref().map_err(Clone::clone)?, batch.offset);
        let ending =
            ending.map_err(|error| Error::new(ErrorKind::Device, format!("cannot run {:?}: {error}", self.qemu)))?;
        let [reached, instructions] = [1, 2].map(|at| u64::from_le_bytes(batch.as_bytes().as_chunks().0[at]));
        let place = match (reached as usize).checked_sub(1).map(|position| work.get(position)) {
            None => "before its first command".into(),
            Some(Some(Work::Launch { kernel, .. })) => format!("in kernel {:?}", kernel.name),
            Some(Some(Work::Copy { .. })) => "in a copy".into(),
            Some(None) => return Ok(instructions),
        };
        let Some((status, log)) = ending else {
            bail!(
                Timeout,
                "the emulator timed out {place}, after {:?}; {TIME_LIMIT_VARIABLE} sets that",
                self.time_limit
            )
        };
        let verb = if status.signal().is_some() { "crashed" } else { "stopped" };
        bail!(Device, "the emulator {verb} {place}, with {status}{}{log}", if log.is_empty() { "" } else { "\n" })
    }
}

struct Segment<'a> {
    start: usize,
    end: usize,
    contents: &'a [u8],
}

/// The loadable segments and the entry point of a 32-bit ELF file.
fn segments(file: &[u8]) -> Option<(Vec<Segment<'_>>, usize)> {
    const HEXAGON: usize = 164;
    const LOADABLE: usize = 1;
    const RELOCATIONS: usize = 4;
    let word = |at: usize| Some(u32::from_le_bytes(*file.get(at..)?.first_chunk()?) as usize);
    let half = |at: usize| Some(usize::from(u16::from_le_bytes(*file.get(at..)?.first_chunk()?)));
    // The fields that give a table's start, the size of its rows and their number.
    let rows = |start, size, count| {
        let (start, size) = (word(start)?, half(size)?);
        Some((0..half(count)?).map(move |row| start + row * size))
    };
    let is_relocated = rows(32, 46, 48)?.any(|section| word(section + 4) == Some(RELOCATIONS));
    if !file.starts_with(b"\x7fELF\x01\x01") || half(18)? != HEXAGON || is_relocated {
        return None;
    }
    let segment = |header: usize| {
        let (start, contents) = (word(header + 8)?, file.get(word(header + 4)?..)?.get(..word(header + 16)?)?);
        Some(Segment { start, end: start + word(header + 20)?.max(contents.len()), contents })
    };
    let loadable = rows(28, 42, 44)?.filter(|&header| word(header) == Some(LOADABLE));
    Some((loadable.map(segment).collect::<Option<_>>()?, word(24)?))
}
