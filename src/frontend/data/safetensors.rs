//! The safetensors format.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use safetensors::Dtype;
use safetensors::tensor::{Metadata, TensorInfo};

use super::stored::Source;
use super::{HostTensor, StoredTensor};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::frontend::files::write_atomically;
use crate::uop::Scalar;

/// The format's own limit.
const HEADER_BYTES: u64 = 100_000_000;

const DTYPES: [(Scalar, Dtype); 13] = [
    (Scalar::Bool, Dtype::BOOL),
    (Scalar::I8, Dtype::I8),
    (Scalar::I16, Dtype::I16),
    (Scalar::I32, Dtype::I32),
    (Scalar::I64, Dtype::I64),
    (Scalar::U8, Dtype::U8),
    (Scalar::U16, Dtype::U16),
    (Scalar::U32, Dtype::U32),
    (Scalar::U64, Dtype::U64),
    (Scalar::F16, Dtype::F16),
    (Scalar::BF16, Dtype::BF16),
    (Scalar::F32, Dtype::F32),
    (Scalar::F64, Dtype::F64),
];

fn broken(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Parse, format!("broken safetensors header: {cause}"))
}

pub(super) fn read_header(source: &Arc<Source>) -> Result<BTreeMap<String, StoredTensor>> {
    let length = source.read_number(0, 8)?;
    let is_npy = length.to_le_bytes().starts_with(super::npy::MAGIC);
    ensure!(!is_npy, Parse, "this is a .npy file, whose tensor needs a name: NAME=FILE.npy");
    ensure!(length <= HEADER_BYTES, Parse, "not a safetensors file: its header would have {length} bytes");
    let header: Metadata = serde_json::from_slice(&source.read_header(8, length)?).map_err(broken)?;
    let (start, data) = (8 + length, header.data_len() as u64);
    source.require(start.saturating_add(data), "its data")?;
    ensure!(start + data == source.length, Parse, "{} bytes follow the last tensor", source.length - start - data);
    let tensor = |info: &TensorInfo| StoredTensor {
        source: source.clone(),
        offset: start + info.data_offsets.0 as u64,
        dtype: DTYPES.iter().find(|pair| pair.1 == info.dtype).map(|pair| pair.0).ok_or_else(|| info.dtype.to_string()),
        shape: info.shape.iter().map(|&side| side as u64).collect(),
        big_endian: false,
        column_major: false,
    };
    Ok(header.tensors().into_iter().map(|(name, info)| (name, tensor(info))).collect())
}

/// Writes a safetensors file. If that fails, an earlier file at the path stays whole. `index` is saved as `I64`.
pub fn save_safetensors(path: impl AsRef<Path>, tensors: &BTreeMap<String, HostTensor>) -> Result<()> {
    let path = path.as_ref();
    ensure!(!tensors.contains_key("__metadata__"), Binding, "safetensors keeps the name \"__metadata__\" for itself");
    // The widest come first, so that each is aligned.
    let mut ordered: Vec<(&String, &HostTensor)> = tensors.iter().collect();
    ordered.sort_by_key(|(_, tensor)| std::cmp::Reverse(tensor.dtype().bytes()));
    let mut end = 0;
    let infos = ordered.iter().map(|&(name, tensor)| {
        let dtype = DTYPES.iter().find(|pair| pair.0 == tensor.dtype()).map_or(Dtype::I64, |pair| pair.1);
        let shape = tensor.shape().iter().map(|&side| side as usize).collect();
        end += tensor.bytes().len();
        (name.clone(), TensorInfo { dtype, shape, data_offsets: (end - tensor.bytes().len(), end) })
    });
    let mut header = serde_json::to_vec(&Metadata::new(None, infos.collect()).map_err(broken)?).map_err(broken)?;
    header.resize(header.len().next_multiple_of(8), b' ');
    write_atomically(path, |file| {
        file.write_all(&(header.len() as u64).to_le_bytes())?;
        file.write_all(&header)?;
        ordered.iter().try_for_each(|(_, tensor)| file.write_all(tensor.bytes()))
    })
}
