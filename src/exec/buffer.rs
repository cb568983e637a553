//! Typed spans of device memory.

use std::fmt;
use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, mpsc};

use super::allocation::{Allocation, HostAccess, host_bytes};
use super::{Device, Element, element};
use crate::encode::QueueModel;
use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::uop::DType;

/// The size of each of the two buffers that stage a load.
const STAGING_BYTES: usize = 4 << 20;

/// Elements in a device's memory. A clone is the same memory, which lasts as long as a clone or a replay needs it.
///
/// Reading and writing wait for the replays in flight that conflict with them.
#[derive(Clone)]
pub struct Buffer {
    pub(super) allocation: Arc<Allocation>,
    /// Within the allocation.
    pub(super) bytes: Range<usize>,
    pub(super) dtype: DType,
}

impl Buffer {
    /// The type of its elements.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The number of its elements.
    pub fn size(&self) -> u64 {
        (self.bytes.len() / self.dtype.bytes()) as u64
    }

    /// The device that holds it.
    pub fn device(&self) -> &Device {
        &self.allocation.device
    }

    /// An address space, and its start and end there. A caller may wrap the same memory twice, so the space is the
    /// host, or a device whose handles are addresses, or else one handle of a device.
    pub(super) fn place(&self) -> ((usize, u64), usize, usize) {
        let (device, handle) = (Arc::as_ptr(&self.device().0) as usize, self.allocation.handle);
        let (space, base) = match self.device().description().queues {
            QueueModel { host_memory: true, .. } => ((0, 0), handle as usize),
            QueueModel { handles_are_addresses: true, .. } => ((device, 0), handle as usize),
            _ => ((device, handle), 0),
        };
        (space, base.saturating_add(self.bytes.start), base.saturating_add(self.bytes.end))
    }

    /// Where it starts, in the host's memory or on a device whose handles are addresses. Nothing waits for replays there.
    pub fn address(&self) -> Option<u64> {
        let queues = &self.device().description().queues;
        (queues.host_memory || queues.handles_are_addresses).then(|| self.place().1 as u64)
    }

    /// `size` elements of the same memory, from element `offset` on.
    pub fn view(&self, offset: u64, size: u64) -> Result<Buffer> {
        let whole = self.size();
        ensure!(
            offset.saturating_add(size) <= whole,
            Binding,
            "{size} elements from {offset} on are outside a buffer of {whole}"
        );
        let start = self.bytes.start + offset as usize * self.dtype.bytes();
        Ok(Buffer { bytes: start..start + size as usize * self.dtype.bytes(), ..self.clone() })
    }

    /// The same bytes as elements of another type.
    pub fn bitcast(&self, dtype: DType) -> Result<Buffer> {
        ensure!(!dtype.is_vector() && dtype != DType::VOID, Binding, "a buffer holds scalars, not {dtype}");
        ensure!(self.bytes.len().is_multiple_of(dtype.bytes()), Binding, "{self:?} is no whole number of {dtype}");
        Ok(Buffer { dtype, ..self.clone() })
    }

    /// Sets all its elements.
    pub fn write<T: Element>(&self, elements: &[T]) -> Result<()> {
        check_elements(self.dtype, self.size(), T::DTYPE, elements.len() as u64)?;
        self.write_bytes(element::as_bytes(elements))
    }

    /// Sets all its bytes; elements are little-endian.
    pub fn write_bytes(&self, data: &[u8]) -> Result<()> {
        check_bytes(self.dtype, self.size(), data.len())?;
        if self.dtype == DType::BOOL {
            return self.write_with(|bytes| {
                bytes.copy_from_slice(data);
                Ok(())
            });
        }
        self.allocation.access(true)?.write(self.bytes.start, data)
    }

    /// Lets `fill` set all its bytes, in place where the host can reach them. It must not use this buffer itself.
    pub fn write_with(&self, fill: impl FnOnce(&mut [u8]) -> Result<()>) -> Result<()> {
        self.allocation.access(true)?.fill(self.bytes.clone(), |bytes| {
            let outcome = fill(bytes);
            self.normalise(bytes);
            outcome
        })
    }

    fn normalise(&self, bytes: &mut [u8]) {
        if self.dtype == DType::BOOL {
            element::normalise_bools(bytes);
        }
    }

    /// Sets all its bytes to those of a file from `offset` on.
    pub fn load(&self, file: &File, offset: u64) -> Result<()> {
        let mut access = self.allocation.access(true)?;
        if access.is_direct() || self.bytes.len() <= STAGING_BYTES {
            return access.fill(self.bytes.clone(), |bytes| self.read_file(file, offset, bytes));
        }
        self.load_in_turns(&mut access, file, offset)
    }

    fn read_file(&self, file: &File, offset: u64, into: &mut [u8]) -> Result<()> {
        let outcome = read_exact_at(file, into, offset);
        self.normalise(into);
        outcome.map_err(|error| {
            Error::new(ErrorKind::Io, format!("cannot read {} bytes at {offset}: {error}", into.len()))
        })
    }

    /// One staging buffer is filled from the file while the other is copied to the device.
    fn load_in_turns(&self, access: &mut HostAccess, file: &File, offset: u64) -> Result<()> {
        let total = self.bytes.len();
        let pieces =
            move || (0..total).step_by(STAGING_BYTES).map(move |start| (start, STAGING_BYTES.min(total - start)));
        std::thread::scope(|scope| {
            let ((send_empty, empty), (send_full, full)) = (mpsc::channel(), mpsc::channel());
            for _ in 0..2 {
                let mut staging = self.device().driver().allocate_shared(STAGING_BYTES)?;
                ensure!(host_bytes(&mut *staging).len() >= STAGING_BYTES, Device, "shared memory is not on the host");
                _ = send_empty.send(staging);
            }
            let read = move || {
                for ((start, bytes), mut staging) in pieces().zip(empty) {
                    let into = &mut host_bytes(&mut *staging)[..bytes];
                    _ = send_full
                        .send(self.read_file(file, offset.saturating_add(start as u64), into).map(|()| staging));
                }
            };
            if let Err(error) = std::thread::Builder::new().spawn_scoped(scope, read) {
                bail!(Io, "cannot start a thread to read the file: {error}");
            }
            for ((start, bytes), staging) in pieces().zip(full) {
                let mut staging = staging?;
                access.write(self.bytes.start + start, &host_bytes(&mut *staging)[..bytes])?;
                _ = send_empty.send(staging);
            }
            Ok(())
        })
    }

    pub(super) fn clear(&self) -> Result<()> {
        let mut access = self.allocation.access(true)?;
        self.bytes.clone().step_by(STAGING_BYTES).try_for_each(|start| {
            access.fill(start..self.bytes.end.min(start + STAGING_BYTES), |bytes| {
                bytes.fill(0);
                Ok(())
            })
        })
    }

    /// All its elements.
    pub fn read<T: Element>(&self) -> Result<Vec<T>> {
        let are_bits = self.dtype.scalar().is_fp8() && T::DTYPE == DType::U8;
        ensure!(
            are_bits || element::same_layout(self.dtype, T::DTYPE),
            Binding,
            "it holds {}, not {}",
            self.dtype,
            T::DTYPE
        );
        element::collect(self.size() as usize, |bytes| self.read_into(bytes))
    }

    /// All its bytes.
    pub fn read_bytes(&self) -> Result<Vec<u8>> {
        element::collect(self.bytes.len(), |bytes| self.read_into(bytes))
    }

    /// Copies all its bytes into a slice of that size.
    pub fn read_into(&self, bytes: &mut [u8]) -> Result<()> {
        check_bytes(self.dtype, self.size(), bytes.len())?;
        self.allocation.access(false)?.read(self.bytes.start, bytes)
    }
}

pub(super) fn check_elements(dtype: DType, size: u64, given: DType, given_size: u64) -> Result<()> {
    let fits = element::same_layout(dtype, given) && size == given_size;
    ensure!(fits, Binding, "it holds {dtype}[{size}], but {given}[{given_size}] was given");
    Ok(())
}

pub(super) fn check_bytes(dtype: DType, size: u64, given: usize) -> Result<()> {
    let bytes = size * dtype.bytes() as u64;
    ensure!(bytes == given as u64, Binding, "it holds {dtype}[{size}], which is {bytes} bytes, but {given} were given");
    Ok(())
}

#[cfg(unix)]
fn read_exact_at(file: &File, into: &mut [u8], offset: u64) -> std::io::Result<()> {
    std::os::unix::fs::FileExt::read_exact_at(file, into, offset)
}

#[cfg(not(unix))]
fn read_exact_at(mut file: &File, into: &mut [u8], offset: u64) -> std::io::Result<()> {
    std::io::Seek::seek(&mut file, std::io::SeekFrom::Start(offset))?;
    std::io::Read::read_exact(&mut file, into)
}

impl fmt::Debug for Buffer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}] on {}", self.dtype, self.size(), self.device().name())
    }
}
