//! Reading whole text files within the size limit, and replacing files in one step.

use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Component, Path};

use super::formats::{Format, START_BYTES};
use crate::error::{Error, ErrorKind, Place, Result, bail, ensure};
use crate::exec::scratch::Scratch;
use crate::uop::limits;

const MARK: &[u8] = "\u{feff}".as_bytes();

pub(crate) fn io_error(error: io::Error) -> Error {
    Error::new(ErrorKind::Io, error.to_string()).with_source(error)
}

/// The text of a file, without a byte-order mark. Errors name the file.
pub fn read_text(path: &Path) -> Result<String> {
    read_limited(path).and_then(|bytes| decode(path, bytes)).map_err(|error| error.in_file(path))
}

fn read_limited(path: &Path) -> Result<Vec<u8>> {
    let file = File::open(path).map_err(io_error)?;
    let mut bytes = Vec::new();
    (&file).take(START_BYTES).read_to_end(&mut bytes).map_err(io_error)?;
    if let Some(format) = Format::of(path, &bytes) {
        bail!(Parse, "this is {}", format.name());
    }
    // A pipe states no length, so the read is limited too.
    let mut length = file.metadata().map_err(io_error)?.len();
    if length <= limits::FILE_BYTES {
        bytes.reserve(length as usize + 1);
        file.take(limits::FILE_BYTES).read_to_end(&mut bytes).map_err(io_error)?;
        length = bytes.len() as u64;
    }
    ensure!(
        length <= limits::FILE_BYTES,
        Limit,
        "the file is larger than the limit of {} MiB",
        limits::FILE_BYTES >> 20
    );
    Ok(bytes)
}

fn decode(path: &Path, mut bytes: Vec<u8>) -> Result<String> {
    if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] = bytes[..] {
        bail!(Parse, "the file is UTF-16; save it as UTF-8");
    }
    if bytes.starts_with(MARK) {
        bytes.drain(..MARK.len());
    }
    String::from_utf8(bytes).map_err(|error| {
        let valid = String::from_utf8_lossy(&error.as_bytes()[..error.utf8_error().valid_up_to()]);
        let place = Place::in_text(&path.to_string_lossy(), &valid, valid.len()..valid.len());
        Error::new(ErrorKind::Parse, "the text is not UTF-8").at(place).with_source(error.utf8_error())
    })
}

/// The start of a text that may be as long as the file.
pub(crate) fn excerpt(text: &str) -> String {
    text.char_indices().nth(200).map_or_else(|| text.into(), |(end, _)| format!("{}...", &text[..end]))
}

/// Whether a path that a file names stays under that file's folder, links aside.
pub(crate) fn descends(name: &str) -> bool {
    Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir))
}

/// Whether a path with no links left in it is under a file's folder. A file that is itself a link has two folders.
pub(crate) fn is_beside(file: &Path, real: &Path) -> bool {
    let folders = [
        std::path::absolute(file).ok().and_then(|file| file.parent()?.canonicalize().ok()),
        file.canonicalize().ok().and_then(|file| Some(file.parent()?.to_owned())),
    ];
    folders.iter().flatten().any(|folder| real.starts_with(folder))
}

/// Writes a file under another name and then renames it, so that a failure leaves an earlier file whole.
pub(crate) fn write_atomically(path: &Path, write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<()> {
    let replace = || {
        // A link keeps pointing at the file, and a pipe or a device is written as it is.
        let target = path.canonicalize().or_else(|_| std::path::absolute(path))?;
        let earlier = target.metadata().ok();
        if earlier.as_ref().is_some_and(|earlier| !earlier.is_file()) {
            return write(&mut File::options().write(true).open(path)?);
        }
        let create = |path: &Path| File::create_new(path);
        let folder = target.parent().unwrap_or(&target);
        let file = Scratch::new(|| tempfile::Builder::new().prefix(".uopc-").make_in(folder, create))?;
        let mut buffered = BufWriter::new(file.as_file());
        write(&mut buffered)?;
        buffered.into_inner()?;
        if let Some(earlier) = earlier {
            file.as_file().set_permissions(earlier.permissions())?;
        }
        file.as_file().sync_data()?;
        file.finish(|file| file.persist(&target).map(drop).map_err(|failure| failure.error))
    };
    replace().map_err(|error| io_error(error).context(format!("cannot write {}", path.display())))
}
