//! Downloading into the Hugging Face cache. What has arrived is kept, for the next attempt or the next run.

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::fs::{FlockOperation, flock};
use sha2::{Digest, Sha256};

use super::HubFile;
use super::remote::{Client, Failure, Remote};
use crate::error::{Result, bail, ensure};
use crate::frontend::files::write_atomically;

/// Attempts in a row that may fail with nothing gained.
const ATTEMPTS: u32 = 5;

/// Puts the file into its repository's folder of the cache, and returns its path there.
pub(super) fn download(file: &HubFile, folder: &Path, report: &mut dyn FnMut(u64, u64)) -> Result<PathBuf> {
    let (client, mut furthest, mut failures) = (Client::from_env()?, 0, 0);
    loop {
        let before = furthest;
        let mut report = |done, total| {
            furthest = furthest.max(done);
            report(done, total);
        };
        match attempt(&client, file, folder, &mut report) {
            Ok(path) => return Ok(path),
            Err(Failure::Lasting(cause)) => bail!(Io, "{cause}"),
            Err(Failure::Passing(cause)) => {
                failures = if furthest > before { 1 } else { failures + 1 };
                ensure!(failures < ATTEMPTS, Io, "{cause}, after {ATTEMPTS} attempts");
                tracing::info!(%file, cause, "trying again");
                std::thread::sleep(Duration::from_millis(125 << failures));
            }
        }
    }
}

fn attempt(
    client: &Client,
    file: &HubFile,
    folder: &Path,
    report: &mut dyn FnMut(u64, u64),
) -> Result<PathBuf, Failure> {
    let remote = client.find(file)?;
    let path = folder.join("snapshots").join(&remote.commit).join(file.file());
    let name = hex(Sha256::new_with_prefix(format!("{}/{}", remote.commit, file.file())));
    let unfinished = folder.join("blobs").join(format!("{name}.incomplete"));
    let reference = folder.join("refs").join(file.revision());
    [&path, &unfinished, &reference].iter().filter_map(|path| path.parent()).try_for_each(std::fs::create_dir_all)?;

    let mut part = File::options().read(true).append(true).create(true).open(&unfinished)?;
    // Whoever held the lock may have finished the file.
    flock(&part, FlockOperation::LockExclusive).map_err(io::Error::from)?;
    if path.is_file() {
        _ = std::fs::remove_file(&unfinished);
    } else {
        complete(client, &remote, &mut part, report)?;
        std::fs::rename(&unfinished, &path)?;
    }
    if file.revision() != remote.commit {
        let written = write_atomically(&reference, |file| file.write_all(remote.commit.as_bytes()));
        written.map_err(|error| Failure::Lasting(error.to_string()))?;
    }
    Ok(path)
}

/// Appends what the file lacks, and tests the whole.
fn complete(
    client: &Client,
    remote: &Remote,
    part: &mut File,
    report: &mut dyn FnMut(u64, u64),
) -> Result<(), Failure> {
    let (mut done, mut chunk) = (part.metadata()?.len(), vec![0; 1 << 18]);
    if Some(done) != remote.bytes {
        let (mut body, start) = client.read(remote, if Some(done) < remote.bytes { done } else { 0 })?;
        part.set_len(start)?;
        done = start;
        while let count @ 1.. = body.read(&mut chunk).map_err(ureq::Error::from)? {
            part.write_all(&chunk[..count])?;
            done += count as u64;
            report(done, remote.bytes.unwrap_or(done));
        }
    }
    if let Some(bytes) = remote.bytes.filter(|&bytes| bytes != done) {
        return Err(Failure::Passing(format!("{done} of {bytes} bytes arrived")));
    }
    if let Some(wanted) = &remote.sha256 {
        let mut checksum = Sha256::new();
        part.rewind()?;
        while let count @ 1.. = part.read(&mut chunk)? {
            checksum.update(&chunk[..count]);
        }
        if hex(checksum) != *wanted {
            part.set_len(0)?;
            return Err(Failure::Lasting("its checksum does not match".into()));
        }
    }
    Ok(part.sync_data()?)
}

fn hex(checksum: Sha256) -> String {
    checksum.finalize().iter().map(|byte| format!("{byte:02x}")).collect()
}

/// A fault of the local disk.
impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Lasting(error.to_string())
    }
}
