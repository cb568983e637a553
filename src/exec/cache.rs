//! Compiled kernels on disk. An entry that is missing, damaged or cannot be written costs a compile, and no more.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use sha2::{Digest, Sha256};

use super::scratch::Scratch;
use crate::error::{Error, ErrorKind, Result};
use crate::sort::Sort;

/// Starts every entry. It is followed by a checksum of the key and the binary, and then by the binary.
const MAGIC: &[u8] = b"uopc kernel 1\n";
/// The bytes of an entry's key that name it.
const NAME_BYTES: usize = 20;
const UNFINISHED_PREFIX: &str = ".uopc-";
const DEFAULT_MIB: u64 = 256;
/// An entry counts as whole blocks, which also bounds the number of files.
const BLOCK: u64 = 4096;
/// How closely an entry's time follows its last use.
const GRAIN: Duration = Duration::from_secs(600);

/// `UOPC_CACHE_DIR`, or `uopc` in the user's cache folder.
pub fn cache_dir() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user = || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    variable("UOPC_CACHE_DIR").or_else(|| Some(user()?.join("uopc")))
}

/// The compiled kernels in a cache folder. Past its bound, those that were used longest ago are removed.
#[derive(Clone, Debug)]
pub struct KernelCache {
    entries: PathBuf,
    /// A file with a byte for each block in use. Any process appends to it without a lock, and none lists the entries
    /// until it is too long.
    tally: PathBuf,
    bound: u64,
}

/// What a [`KernelCache`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct CacheUsage {
    /// The number of kernels.
    pub kernels: usize,
    /// Their size, each rounded up to 4 KiB.
    pub bytes: u64,
}

impl KernelCache {
    /// The one in a folder such as [`cache_dir`]. Its bound is `UOPC_CACHE_MIB` mebibytes, or else 256.
    pub fn open(folder: &Path) -> Result<Self> {
        let setting = std::env::var_os("UOPC_CACHE_MIB").filter(|value| !value.is_empty());
        let mib = setting.map_or(Ok(DEFAULT_MIB), |value| {
            let wrong = || Error::new(ErrorKind::Parse, format!("UOPC_CACHE_MIB is {value:?}, not a whole number"));
            value.to_string_lossy().trim().parse().map_err(|_| wrong())
        })?;
        Ok(Self {
            entries: folder.join("kernels"),
            tally: folder.join("kernels.tally"),
            bound: mib.saturating_mul(1 << 20),
        })
    }

    /// The most bytes that it keeps.
    pub fn bound(&self) -> u64 {
        self.bound
    }

    /// What it holds now.
    pub fn usage(&self) -> Result<CacheUsage> {
        let files = self.files().map_err(|error| self.blame(error))?;
        Ok(CacheUsage { kernels: files.len(), bytes: files.iter().map(|(_, blocks, _)| blocks * BLOCK).sum() })
    }

    /// Removes every kernel, and nothing else that the folder holds.
    pub fn clear(&self) -> Result<()> {
        if self.entries.exists() { self.trim(0).map_err(|error| self.blame(error)) } else { Ok(()) }
    }

    pub(crate) fn entry(self, compiler: &str, source: &str) -> Entry {
        let key = digest(&[MAGIC, compiler.as_bytes(), source.as_bytes()]);
        let name: String = key[..NAME_BYTES].iter().map(|byte| format!("{byte:02x}")).collect();
        Entry { path: self.entries.join(name), key, cache: self }
    }

    fn blame(&self, error: io::Error) -> Error {
        Error::new(ErrorKind::Io, format!("{}: {error}", self.entries.display()))
    }

    /// The last use, the blocks and the path of each entry, and of each that a killed process left unfinished.
    fn files(&self) -> io::Result<Vec<(SystemTime, u64, PathBuf)>> {
        let listing = match self.entries.read_dir() {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            listing => listing?,
        };
        let describe = |file: std::fs::DirEntry| {
            let (name, metadata) = (file.file_name().into_string().ok()?, file.metadata().ok()?);
            let used = metadata.modified().ok()?;
            let is_entry = name.len() == 2 * NAME_BYTES && name.bytes().all(|byte| byte.is_ascii_hexdigit());
            let is_left = name.starts_with(UNFINISHED_PREFIX) && is_old(used);
            (metadata.is_file() && (is_entry || is_left)).then(|| (used, blocks(metadata.len()), file.path()))
        };
        Ok(listing.flatten().filter_map(describe).collect())
    }

    /// Removes the entries that were used longest ago, until the rest fit in these bytes.
    fn trim(&self, bytes: u64) -> io::Result<()> {
        let mut files = self.files()?;
        files.order();
        let mut used: u64 = files.iter().map(|(_, blocks, _)| blocks).sum();
        for (_, blocks, path) in &files {
            if used * BLOCK <= bytes {
                break;
            }
            match std::fs::remove_file(path) {
                // Another process may be trimming too.
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => used -= blocks,
            }
        }
        File::options().append(true).create(true).open(&self.tally)?.set_len(used)
    }

    fn count(&self, bytes: u64) -> io::Result<()> {
        if let Ok(mut tally) = File::options().append(true).open(&self.tally) {
            tally.write_all(&vec![0; blocks(bytes) as usize])?;
            if tally.metadata()?.len().saturating_mul(BLOCK) <= self.bound {
                return Ok(());
            }
        }
        // The room that this leaves keeps listings rare.
        self.trim(self.bound / 4 * 3)
    }
}

pub(crate) struct Entry {
    cache: KernelCache,
    path: PathBuf,
    key: Vec<u8>,
}

fn blocks(bytes: u64) -> u64 {
    bytes.div_ceil(BLOCK).max(1)
}

fn is_old(time: SystemTime) -> bool {
    time.elapsed().is_ok_and(|age| age > GRAIN)
}

fn digest(parts: &[&[u8]]) -> Vec<u8> {
    let mut hasher = Sha256::new();
    for part in parts {
        hasher.update((part.len() as u64).to_le_bytes());
        hasher.update(part);
    }
    hasher.finalize().to_vec()
}

impl Entry {
    pub fn read(&self) -> Option<Vec<u8>> {
        let bytes = std::fs::read(&self.path).ok()?;
        let (checksum, binary) = bytes.strip_prefix(MAGIC)?.split_at_checked(self.key.len())?;
        if self.path.metadata().and_then(|metadata| metadata.modified()).is_ok_and(is_old) {
            // A cache that cannot be written still serves.
            _ = File::open(&self.path).and_then(|file| file.set_modified(SystemTime::now()));
        }
        (checksum == digest(&[&self.key, binary])).then(|| binary.to_vec())
    }

    pub fn write(&self, binary: &[u8]) {
        let attempt = || -> io::Result<()> {
            let (folder, bytes) = (&self.cache.entries, [MAGIC, &digest(&[&self.key, binary]), binary].concat());
            std::fs::create_dir_all(folder)?;
            let file = Scratch::new(|| tempfile::NamedTempFile::with_prefix_in(UNFINISHED_PREFIX, folder))?;
            file.as_file().write_all(&bytes)?;
            file.finish(|file| file.persist(&self.path).map_err(|failure| failure.error))?;
            self.cache.count(bytes.len() as u64)
        };
        if let Err(error) = attempt() {
            tracing::warn!("cannot cache a kernel at {}: {error}", self.path.display());
        }
    }
}
