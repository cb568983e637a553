//! Reading whole text files within the size limit.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::uop::limits;

pub(crate) fn io_error(error: io::Error) -> Error {
    Error::new(ErrorKind::Io, error.to_string())
}

/// The text of a file. Errors name the file.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    read_limited(path).and_then(decode).map_err(|error| error.context(path.display()))
}

fn read_limited(path: &Path) -> Result<Vec<u8>> {
    let file = File::open(path).map_err(io_error)?;
    // A pipe states no length, so the read is limited too.
    let mut length = file.metadata().map_err(io_error)?.len();
    let mut bytes = Vec::new();
    if length <= limits::FILE_BYTES {
        bytes.reserve(length as usize + 1);
        length = file.take(limits::FILE_BYTES + 1).read_to_end(&mut bytes).map_err(io_error)? as u64;
    }
    ensure!(
        length <= limits::FILE_BYTES,
        Limit,
        "the file is larger than the limit of {} MiB",
        limits::FILE_BYTES >> 20
    );
    Ok(bytes)
}

fn decode(bytes: Vec<u8>) -> Result<String> {
    if let [0xff, 0xfe, ..] | [0xfe, 0xff, ..] = bytes[..] {
        bail!(Parse, "the file is UTF-16; save it as UTF-8");
    }
    String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = valid.iter().filter(|&&byte| byte == b'\n').count() + 1;
        Error::new(ErrorKind::Parse, format!("line {line}: the text is not UTF-8"))
    })
}
