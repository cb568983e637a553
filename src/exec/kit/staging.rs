//! Copies to and from a device's memory that the host waits for, double-buffered through pinned memory.
#![allow(unsafe_code)]

use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use super::lock;
use crate::error::{Result, ensure};
use crate::exec::Memory;

/// A copy between a staging buffer and the device's memory.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Transfer {
    /// Which staging buffer it uses: 0 or 1.
    pub stage: usize,
    /// The destination's address on the device.
    pub to: u64,
    /// The source's address on the device.
    pub from: u64,
    /// Never 0, and at most the size of a staging buffer.
    pub bytes: usize,
    /// Whether the staging buffer is the source.
    pub is_upload: bool,
}

/// What makes a device copy. It is given at most one copy at a time for each of the two staging buffers.
///
/// # Safety
///
/// A copy must touch only its two spans, and no longer once a wait for it has returned `Ok`.
pub unsafe trait CopyEngine: Send {
    /// Starts a copy.
    ///
    /// # Safety
    ///
    /// Both spans must be valid until it has finished.
    unsafe fn start(&mut self, transfer: Transfer) -> Result<()>;

    /// Waits for the last copy that used this staging buffer, if there was one.
    fn wait(&mut self, stage: usize) -> Result<()>;

    /// Waits for all copies.
    fn wait_for_all(&mut self) -> Result<()> {
        (0..2).try_for_each(|stage| self.wait(stage))
    }
}

/// A copy engine, and the two buffers that it reaches at their handles and the host directly. The host fills or reads
/// one while the device copies the other.
pub struct Staging {
    engine: Box<dyn CopyEngine>,
    buffers: Vec<Box<dyn Memory>>,
    /// A copy may be under way. Between copies, that is so only after a wait has failed.
    is_busy: bool,
}

impl Staging {
    /// Fails if a buffer is empty, or not on the host.
    pub fn new(engine: Box<dyn CopyEngine>, buffers: [Box<dyn Memory>; 2]) -> Result<Self> {
        let fit = buffers.iter().all(|buffer| buffer.host().is_some() && buffer.bytes() > 0);
        ensure!(fit, Device, "a staging buffer is empty, or not on the host");
        Ok(Self { engine, buffers: buffers.into(), is_busy: false })
    }

    fn chunk_bytes(&self) -> usize {
        self.buffers[0].bytes().min(self.buffers[1].bytes())
    }

    fn on_host(&self, chunk: usize) -> *mut u8 {
        self.buffers[chunk % 2].host().map_or(std::ptr::null_mut(), NonNull::as_ptr)
    }

    /// Starts the copy of one chunk of the span, if it has that many. The chunk's staging buffer must be idle.
    unsafe fn start(&mut self, (address, total): (u64, usize), chunk: usize, is_upload: bool) -> Result<()> {
        let (stage, done) = (chunk % 2, chunk * self.chunk_bytes());
        let bytes = total.saturating_sub(done).min(self.chunk_bytes());
        if bytes == 0 {
            return Ok(());
        }
        let (staged, place) = (self.buffers[stage].handle(), address + done as u64);
        let (to, from) = if is_upload { (place, staged) } else { (staged, place) };
        // SAFETY: the caller vouches for the span, and the staging buffer has room for a chunk.
        unsafe { self.engine.start(Transfer { stage, to, from, bytes, is_upload }) }
    }

    unsafe fn upload(&mut self, address: u64, data: &[u8]) -> Result<()> {
        data.chunks(self.chunk_bytes()).enumerate().try_for_each(|(chunk, bytes)| {
            self.engine.wait(chunk % 2)?;
            // SAFETY: the staging buffer is idle and has room for a chunk, and the caller vouches for the span.
            unsafe {
                self.on_host(chunk).copy_from_nonoverlapping(bytes.as_ptr(), bytes.len());
                self.start((address, data.len()), chunk, true)
            }
        })
    }

    unsafe fn download(&mut self, address: u64, data: &mut [u8]) -> Result<()> {
        let span = (address, data.len());
        // SAFETY: the caller vouches for the span. A staging buffer is read after its wait, and filled again after that.
        unsafe {
            self.start(span, 0, false)?;
            data.chunks_mut(self.chunk_bytes()).enumerate().try_for_each(|(chunk, bytes)| {
                self.start(span, chunk + 1, false)?;
                self.engine.wait(chunk % 2)?;
                bytes.as_mut_ptr().copy_from_nonoverlapping(self.on_host(chunk), bytes.len());
                Ok(())
            })
        }
    }

    fn settle(&mut self) -> Result<()> {
        self.engine.wait_for_all().inspect(|()| self.is_busy = false)
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        // The device may still write them.
        if self.is_busy {
            self.buffers.drain(..).for_each(std::mem::forget);
        }
    }
}

/// Makes one device's staged copies, one at a time.
pub struct StagedCopier {
    staging: Mutex<Option<Staging>>,
    open: Box<dyn Fn() -> Result<Staging> + Send + Sync>,
}

impl StagedCopier {
    /// Pinning memory is slow, so `open` is called only by the first copy, and by the next if it has failed.
    pub fn new(open: impl Fn() -> Result<Staging> + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { staging: Mutex::default(), open: Box::new(open) })
    }

    /// Calls `open` now, for an engine that may not be had later.
    pub fn prepare(&self) -> Result<()> {
        self.opened(&mut lock(&self.staging)).map(drop)
    }

    /// Copies to an address, for a queue whose device cannot reach the host's memory.
    ///
    /// # Safety
    ///
    /// The engine must reach that many bytes there, and nothing else may be using them.
    pub unsafe fn upload(&self, address: u64, data: &[u8]) -> Result<()> {
        // SAFETY: the caller vouches for the span.
        self.run(|staging| unsafe { staging.upload(address, data) })
    }

    /// Copies from an address.
    ///
    /// # Safety
    ///
    /// As for [`StagedCopier::upload`].
    pub unsafe fn download(&self, address: u64, data: &mut [u8]) -> Result<()> {
        // SAFETY: the caller vouches for the span.
        self.run(|staging| unsafe { staging.download(address, data) })
    }

    fn opened<'a>(&self, staging: &'a mut Option<Staging>) -> Result<&'a mut Staging> {
        Ok(match staging {
            Some(staging) => staging,
            none => none.insert((self.open)()?),
        })
    }

    /// Leaves no copy under way, unless the device has stopped.
    fn run(&self, copy: impl FnOnce(&mut Staging) -> Result<()>) -> Result<()> {
        let mut guard = lock(&self.staging);
        let staging = self.opened(&mut guard)?;
        if staging.is_busy {
            staging.settle()?;
        }
        staging.is_busy = true;
        copy(staging).and(staging.settle())
    }
}

/// A device's memory, which is read and written through a [`StagedCopier`].
pub struct StagedMemory {
    memory: Box<dyn Memory>,
    copier: Arc<StagedCopier>,
}

impl StagedMemory {
    /// Gives `memory` its [`Memory::read`] and [`Memory::write`].
    ///
    /// # Safety
    ///
    /// Its handle, and those of the staging buffers, must be addresses that the copier's engine reaches.
    pub unsafe fn new(memory: Box<dyn Memory>, copier: &Arc<StagedCopier>) -> Self {
        Self { memory, copier: copier.clone() }
    }

    fn span(&self, offset: usize, bytes: usize) -> Result<u64> {
        ensure!(offset.saturating_add(bytes) <= self.bytes(), Binding, "a copy reaches past the end of an allocation");
        Ok(self.handle() + offset as u64)
    }
}

// SAFETY: it owns the memory.
unsafe impl Memory for StagedMemory {
    fn handle(&self) -> u64 {
        self.memory.handle()
    }

    fn bytes(&self) -> usize {
        self.memory.bytes()
    }

    fn host(&self) -> Option<NonNull<u8>> {
        self.memory.host()
    }

    fn starts_zeroed(&self) -> bool {
        self.memory.starts_zeroed()
    }

    fn write(&self, offset: usize, data: &[u8]) -> Result<()> {
        let address = self.span(offset, data.len())?;
        // SAFETY: the span was checked.
        unsafe { self.copier.upload(address, data) }
    }

    fn read(&self, offset: usize, data: &mut [u8]) -> Result<()> {
        let address = self.span(offset, data.len())?;
        // SAFETY: the span was checked.
        unsafe { self.copier.download(address, data) }
    }
}
