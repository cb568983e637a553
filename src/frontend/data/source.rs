//! An open file of tensors, and where in it one of them lies.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use zip::ZipArchive;

use super::{HostTensor, zeroed};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::exec::lock;
use crate::frontend::files::io_error;
use crate::frontend::formats::{Format, START_BYTES};

#[derive(Debug)]
pub(crate) struct Source {
    pub path: PathBuf,
    pub file: Mutex<File>,
    pub length: u64,
}

impl Source {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        // Opening a pipe would wait for its writer.
        let metadata = path.metadata().map_err(io_error)?;
        ensure!(metadata.is_file(), Io, "it is not a regular file");
        let file = Mutex::new(File::open(path).map_err(io_error)?);
        Ok(Arc::new(Self { path: path.into(), file, length: metadata.len() }))
    }

    pub fn format(&self) -> Result<Option<Format>> {
        Ok(Format::of(&self.path, &self.read_header(0, self.length.min(START_BYTES))?))
    }

    /// Gives `read` the file from this offset on.
    pub fn read_from<T>(&self, offset: u64, read: impl FnOnce(&mut File) -> io::Result<T>) -> io::Result<T> {
        let mut file = lock(&self.file);
        file.seek(SeekFrom::Start(offset))?;
        read(&mut file)
    }

    pub fn read_header(&self, offset: u64, length: u64) -> Result<Vec<u8>> {
        require(self.length, offset.saturating_add(length), "its header")?;
        let mut bytes = zeroed(length)?;
        self.read_from(offset, |file| file.read_exact(&mut bytes)).map_err(io_error).map(|()| bytes)
    }
}

/// Checks that a file of this length reaches as far as `what` needs.
pub(super) fn require(length: u64, end: u64, what: &str) -> Result<()> {
    ensure!(end <= length, Parse, "the file is cut short: it has {length} bytes, and {what} needs {end}");
    Ok(())
}

pub(super) fn broken_archive(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Parse, format!("broken zip archive: {cause}"))
}

/// Where a tensor's elements start.
#[derive(Clone, Debug)]
pub(super) struct Place {
    pub source: Arc<Source>,
    /// The source as an archive, and the position of the member that `offset` counts in.
    pub member: Option<(Arc<Mutex<ZipArchive<File>>>, usize)>,
    pub offset: u64,
    /// The elements, where the file has them in another form.
    pub decoded: Option<Arc<HostTensor>>,
}

impl Place {
    pub fn at(source: Arc<Source>, offset: u64) -> Self {
        Self { source, member: None, offset, decoded: None }
    }

    pub fn read(&self, memory: &mut [u8]) -> Result<()> {
        if let Some(tensor) = &self.decoded {
            memory.copy_from_slice(tensor.bytes());
            return Ok(());
        }
        let Some((archive, position)) = &self.member else {
            return self.source.read_from(self.offset, |file| file.read_exact(memory)).map_err(io_error);
        };
        let mut archive = lock(archive);
        let mut member = archive.by_index(*position).map_err(broken_archive)?;
        io::copy(&mut member.by_ref().take(self.offset), &mut io::sink())
            .and_then(|_| member.read_exact(memory))
            // The checksum is tested at the member's end.
            .and_then(|()| io::copy(&mut member, &mut io::sink()))
            .map(drop)
            .map_err(broken_archive)
    }
}
