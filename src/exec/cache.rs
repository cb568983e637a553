//! Compiled kernels on disk. An entry that is missing, damaged or cannot be written costs a compile, and no more.

use std::io::Write;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

/// Starts every entry. It is followed by a checksum of the key and the binary, and then by the binary.
const MAGIC: &[u8] = b"uopc kernel 1\n";

/// `UOPC_CACHE_DIR`, or `uopc` in the user's cache folder.
pub fn cache_dir() -> Option<PathBuf> {
    let variable = |name| std::env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user = || variable("XDG_CACHE_HOME").or_else(|| Some(variable("HOME")?.join(".cache")));
    variable("UOPC_CACHE_DIR").or_else(|| Some(user()?.join("uopc")))
}

pub(super) struct Entry {
    path: PathBuf,
    key: Vec<u8>,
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
    pub fn new(folder: &Path, compiler: &str, source: &str) -> Self {
        let key = digest(&[MAGIC, compiler.as_bytes(), source.as_bytes()]);
        let name: String = key[..20].iter().map(|byte| format!("{byte:02x}")).collect();
        Self { path: folder.join("kernels").join(name), key }
    }

    pub fn read(&self) -> Option<Vec<u8>> {
        let bytes = std::fs::read(&self.path).ok()?;
        let (checksum, binary) = bytes.strip_prefix(MAGIC)?.split_at_checked(self.key.len())?;
        (checksum == digest(&[&self.key, binary])).then(|| binary.to_vec())
    }

    pub fn write(&self, binary: &[u8]) {
        let attempt = || -> std::io::Result<()> {
            let folder = self.path.parent().unwrap_or(&self.path);
            std::fs::create_dir_all(folder)?;
            let mut file = tempfile::NamedTempFile::new_in(folder)?;
            file.write_all(&[MAGIC, &digest(&[&self.key, binary]), binary].concat())?;
            file.persist(&self.path)?;
            Ok(())
        };
        if let Err(error) = attempt() {
            tracing::warn!("cannot cache a kernel at {}: {error}", self.path.display());
        }
    }
}
