//! Serves the calls that the DSP makes back to the host. That is how its loader reads a library.
#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{Cursor, Read, Seek, SeekFrom};
use std::os::unix::fs::MetadataExt;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::ioctl::{self, MapRemote, Request, shape, word, words};
use crate::exec::kit::lock;

/// The remote object that hands out the DSP's calls.
pub(super) const HANDLE: u32 = 3;
/// The name under which the DSP is given a kernel's library.
pub(super) const LIBRARY: &str = "uopc_kernel";

const NEXT_CALL: u32 = 4;
const MESSAGE_BYTES: usize = 64 << 10;
const NO_STATUS: u32 = u32::MAX;

const GREET: u32 = shape(0, 2, 2, 0);
const MAP: u32 = shape(2, 1, 1, 0);
const CLOSE: u32 = shape(3, 1, 0, 0);
const READ: u32 = shape(4, 1, 2, 0);
const SEEK: u32 = shape(9, 1, 0, 0);
const OPEN: u32 = shape(19, 5, 1, 0);
const STAT: u32 = shape(31, 2, 1, 0);

trait Stream: Read + Seek + Send {}
impl<T: Read + Seek + Send> Stream for T {}

pub(super) struct Listener {
    device: Weak<File>,
    /// The library that is being opened.
    library: Arc<Mutex<Vec<u8>>>,
    files: BTreeMap<u32, Box<dyn Stream>>,
}

/// The inputs of a call, and room for its outputs.
type Buffers<'a> = (Vec<&'a [u8]>, Vec<Vec<u8>>);

/// A message is a list of buffers, each after its length and aligned to 8 bytes. Outputs come with only a length.
fn unpack(message: &[u8], shape: u32) -> Option<Buffers<'_>> {
    let (mut at, mut inputs, mut outputs) = (0, Vec::new(), Vec::new());
    for _ in 0..(shape >> 16) & 255 {
        let (bytes, start) = (word(message.get(at..)?, 0)? as usize, (at + 4).next_multiple_of(8));
        inputs.push(message.get(start..start + bytes)?);
        at = start + bytes;
    }
    for position in 0..(shape >> 8) & 255 {
        let bytes = word(message.get(at..)?, position as usize)? as usize;
        outputs.push((bytes <= 1 << 24).then(|| vec![0; bytes])?);
    }
    Some((inputs, outputs))
}

fn pack(outputs: &[Vec<u8>]) -> Vec<u8> {
    let mut message = Vec::new();
    for output in outputs {
        message.extend((output.len() as u32).to_le_bytes());
        message.resize(message.len().next_multiple_of(8), 0);
        message.extend(output);
    }
    message
}

fn text(bytes: &[u8]) -> Option<&str> {
    std::ffi::CStr::from_bytes_until_nul(bytes).ok()?.to_str().ok()
}

fn fill(output: &mut [u8], bytes: &[u8]) -> Option<()> {
    output.get_mut(..bytes.len()).map(|start| start.copy_from_slice(bytes))
}

impl Listener {
    pub fn new(device: &Arc<File>, library: &Arc<Mutex<Vec<u8>>>) -> Self {
        Self { device: Arc::downgrade(device), library: library.clone(), files: BTreeMap::new() }
    }

    /// Each request carries the answer to the call before it. It ends once the session has.
    pub fn serve(mut self) {
        let (mut context, mut status, mut answer) = (0, NO_STATUS, Vec::new());
        let (mut head, mut message) = ([0; 16], vec![0; MESSAGE_BYTES]);
        while let Some(device) = self.device.upgrade() {
            let reply = words(&[context, status, answer.len() as u32, MESSAGE_BYTES as u32]);
            if ioctl::invoke(&device, HANDLE, NEXT_CALL, &[&reply, &answer], &mut [&mut head, &mut message]).is_err() {
                drop(device);
                std::thread::sleep(Duration::from_millis(10));
                continue;
            }
            let shape = word(&head, 2).unwrap_or(0);
            let (inputs, mut outputs) = unpack(&message, shape).unwrap_or_default();
            status = self.call(&device, shape, &inputs, &mut outputs).map_or(1, |()| 0);
            (context, answer) = (word(&head, 0).unwrap_or(0), pack(&outputs));
        }
    }

    /// `None` tells the DSP that the call has failed.
    fn call(&mut self, device: &File, shape: u32, inputs: &[&[u8]], outputs: &mut [Vec<u8>]) -> Option<()> {
        let number = |position| word(inputs.first()?, position);
        match (shape, outputs) {
            (GREET, _) => Some(()),
            (OPEN, [descriptor]) => {
                let file: Box<dyn Stream> = match text(inputs[3])? {
                    LIBRARY => Box::new(Cursor::new(lock(&self.library).clone())),
                    path => Box::new(File::open(path).ok()?),
                };
                let unused = self.files.last_key_value().map_or(3, |(last, _)| last + 1);
                self.files.insert(unused, file);
                fill(descriptor, &words(&[unused]))
            }
            (CLOSE, _) => self.files.remove(&number(0)?).map(drop),
            (SEEK, _) => {
                let offset = i64::from(number(1)? as i32);
                let places = [SeekFrom::Start(offset as u64), SeekFrom::Current(offset), SeekFrom::End(offset)];
                self.files.get_mut(&number(0)?)?.seek(*places.get(number(2)? as usize)?).ok().map(drop)
            }
            (READ, [counts, data]) => {
                let count = self.files.get_mut(&number(0)?)?.read(data.get_mut(..number(1)? as usize)?).ok()?;
                fill(counts, &words(&[count as u32, (count == 0).into()]))
            }
            (STAT, [fields]) => {
                let file = std::fs::metadata(text(inputs[1])?).ok()?;
                let head =
                    [0, file.dev(), file.ino(), file.nlink() << 32 | u64::from(file.mode()), file.rdev(), file.size()];
                let times = [file.atime(), 0, file.mtime(), 0, file.ctime(), 0].map(|time| time as u64);
                fill(
                    fields,
                    [head, times].concat().into_iter().flat_map(u64::to_le_bytes).collect::<Vec<_>>().as_slice(),
                )
            }
            (MAP, [addresses]) => {
                let bytes = u64::from(number(6)?) | u64::from(number(7)?) << 32;
                // SAFETY: the request holds no address of the host.
                let mapped =
                    unsafe { MapRemote { file: -1, flags: number(2)?, bytes, ..Default::default() }.send(device) };
                fill(addresses, [0, mapped.ok()?.remote_address].map(u64::to_le_bytes).as_flattened())
            }
            _ => {
                tracing::warn!("the DSP has made the unknown call {shape:#x}");
                None
            }
        }
    }
}
