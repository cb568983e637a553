//! Telling what a file is, so that one of the wrong kind is named as that.

use std::path::Path;

/// How many bytes tell a format.
pub(crate) const START_BYTES: u64 = 64;
/// The format's own limit.
pub(crate) const SAFETENSORS_HEADER_BYTES: u64 = 100_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Safetensors,
    Gguf,
    Npy,
    Zip,
    Onnx,
    Other(&'static str),
}

impl Format {
    /// The format of a file that starts with these bytes, unless it is plain text or unknown.
    pub fn of(path: &Path, start: &[u8]) -> Option<Self> {
        // It has no magic, and the length that it starts with may look like another format's.
        if let Some((length, [b'{', ..])) = start.split_first_chunk()
            && u64::from_le_bytes(*length) <= SAFETENSORS_HEADER_BYTES
        {
            return Some(Self::Safetensors);
        }
        Some(Self::Other(match start {
            [0x93, b'N', b'U', b'M', b'P', b'Y', ..] => return Some(Self::Npy),
            [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => return Some(Self::Zip),
            [b'G', b'G', b'U', b'F', 0..=8, ..] => return Some(Self::Gguf),
            [0x80, 2..=5, ..] => "a Python pickle, such as an old PyTorch checkpoint",
            [0x89, b'H', b'D', b'F', ..] => "an HDF5 file",
            [0x89, b'U', b'O', b'P', b'C', ..] => "a saved executable",
            [0x7f, b'E', b'L', b'F', ..] => "an ELF binary",
            [0x1f, 0x8b, ..] => "a gzip archive",
            [0x28, 0xb5, 0x2f, 0xfd, ..] => "a Zstandard archive",
            [_, _, _, 0, b'T', b'F', b'L', b'3', ..] => "a TensorFlow Lite model",
            // Protocol buffers have no magic either.
            [8, ..] if has_onnx_name(path) => return Some(Self::Onnx),
            // The version of the format, and then the name of a producer or a graph.
            [8, 1..=31, 0x12 | 0x3a, ..] => return Some(Self::Onnx),
            _ if start.starts_with(b"version https://git-lfs") => "a Git LFS pointer, which `git lfs pull` replaces",
            _ if start.get(..14).is_some_and(|start| start.eq_ignore_ascii_case(b"<!doctype html")) => "an HTML page",
            _ => return None,
        }))
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Safetensors => "a safetensors file",
            Self::Gguf => "a GGUF model",
            Self::Npy => "a .npy file",
            Self::Zip => "a zip archive, such as a .npz file or a PyTorch checkpoint",
            Self::Onnx => "an ONNX model",
            Self::Other(name) => name,
        }
    }
}

pub(crate) fn has_onnx_name(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx"))
}
