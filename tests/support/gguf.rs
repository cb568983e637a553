//! Writes GGUF files, whether they are valid or not.

// Each test binary uses a part of this.
#![allow(dead_code)]

/// Some types of metadata.
pub const U32: u32 = 4;
pub const F32: u32 = 6;
pub const TEXT: u32 = 8;
pub const LIST: u32 = 9;

pub fn text(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

pub fn list(kind: u32, count: u64, members: &[u8]) -> Vec<u8> {
    [&kind.to_le_bytes()[..], &count.to_le_bytes(), members].concat()
}

#[derive(Clone, Default)]
pub struct Gguf {
    keys: Vec<Vec<u8>>,
    table: Vec<Vec<u8>>,
    data: Vec<u8>,
}

impl Gguf {
    pub fn key(mut self, key: &str, kind: u32, value: impl AsRef<[u8]>) -> Self {
        self.keys.push([&text(key)[..], &kind.to_le_bytes(), value.as_ref()].concat());
        self
    }

    /// An entry of the table alone. The shape is in row-major order, and `kind` is GGML's number for a type.
    pub fn entry(mut self, name: &str, kind: u32, shape: &[u64], offset: u64) -> Self {
        let sides: Vec<u8> = shape.iter().rev().flat_map(|side| side.to_le_bytes()).collect();
        let [axes, kind] = [shape.len() as u32, kind].map(u32::to_le_bytes);
        self.table.push([&text(name)[..], &axes, &sides, &kind, &offset.to_le_bytes()].concat());
        self
    }

    pub fn tensor(mut self, name: &str, kind: u32, shape: &[u64], bytes: &[u8]) -> Self {
        let offset = self.data.len().next_multiple_of(32);
        self.data.resize(offset, 0);
        self.data.extend(bytes);
        self.entry(name, kind, shape, offset as u64)
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.aligned(32)
    }

    pub fn aligned(&self, alignment: usize) -> Vec<u8> {
        let counts = [&self.table, &self.keys].map(|entries| (entries.len() as u64).to_le_bytes()).concat();
        let mut file = [&b"GGUF\x03\0\0\0"[..], &counts, &self.keys.concat(), &self.table.concat()].concat();
        file.resize(file.len().next_multiple_of(alignment), 0);
        file.extend(&self.data);
        file
    }
}
