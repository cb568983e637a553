//! NumPy's `.npy` format, versions 1 to 3.

use std::sync::Arc;

use super::stored::Source;
use super::{StoredTensor, element_count};
use crate::error::{Result, bail, ensure};
use crate::uop::Scalar;

pub(super) const MAGIC: &[u8] = b"\x93NUMPY";
const HEADER_BYTES: u64 = 1 << 20;

pub(super) fn read_header(source: Arc<Source>) -> Result<StoredTensor> {
    let start = source.read_header(0, source.length.min(8))?;
    ensure!(start.starts_with(MAGIC), Parse, "not a .npy file");
    let width = match source.read_number(6, 1)? {
        1 => 2,
        2 | 3 => 4,
        version => bail!(Parse, "unknown .npy version {version}"),
    };
    let length = source.read_number(8, width)?;
    ensure!(length <= HEADER_BYTES, Limit, "its header has {length} bytes, past the limit of {HEADER_BYTES}");
    let header = source.read_header(8 + width, length)?;
    // The header is a Python dictionary with three plain entries.
    let header: String = String::from_utf8_lossy(&header).replace('"', "'").split_whitespace().collect();
    let entry = |key: &str| header.split_once(&format!("'{key}':")).map(|(_, value)| value);
    let within = |key, open: char, close: char| Some(entry(key)?.strip_prefix(open)?.split_once(close)?.0);
    let Some(descr) = within("descr", '\'', '\'') else {
        bail!(Parse, "broken .npy header: `descr` names no plain dtype")
    };
    let sides = within("shape", '(', ')').map(|sides| sides.split_terminator(','));
    let shape = sides.and_then(|sides| sides.map(|side| side.trim_end_matches('L').parse().ok()).collect());
    let Some::<Vec<u64>>(shape) = shape else { bail!(Parse, "broken .npy header: `shape` is not a tuple of sizes") };
    let column_major = match entry("fortran_order") {
        Some(value) if value.starts_with("True") => true,
        Some(value) if value.starts_with("False") => false,
        _ => bail!(Parse, "broken .npy header: `fortran_order` is neither True nor False"),
    };
    let dtype = dtype(descr)?;
    let offset = 8 + width + length;
    source.require(element_count(&shape).saturating_mul(dtype.bytes() as u64).saturating_add(offset), "its data")?;
    Ok(StoredTensor { source, offset, dtype: Ok(dtype), shape, big_endian: descr.starts_with('>'), column_major })
}

fn dtype(descr: &str) -> Result<Scalar> {
    Ok(match descr.trim_start_matches(['<', '>', '|', '=']) {
        "b1" | "?" => Scalar::Bool,
        "i1" => Scalar::I8,
        "i2" => Scalar::I16,
        "i4" => Scalar::I32,
        "i8" => Scalar::I64,
        "u1" => Scalar::U8,
        "u2" => Scalar::U16,
        "u4" => Scalar::U32,
        "u8" => Scalar::U64,
        "f2" => Scalar::F16,
        "f4" => Scalar::F32,
        "f8" => Scalar::F64,
        _ => bail!(Unsupported, "dtype {descr:?} is not supported"),
    })
}
