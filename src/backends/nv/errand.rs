//! Small push buffers outside any program, which the host waits for.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use super::Gpu;
use super::memory::Shared;
use super::packets::{RELEASE_WITH_TIME, SEMAPHORE, entry_length, header};
use crate::encode::QueueKind;
use crate::error::{Result, ensure};
use crate::exec::poll;

/// Its memory holds a semaphore with its time, the push buffer, and the caller's own bytes.
const PUSH_BUFFER: usize = 16;
const PAYLOAD: usize = 256;

pub(super) struct Errands {
    gpu: Arc<dyn Gpu>,
    kind: QueueKind,
    /// It is leaked if the GPU may still use it.
    memory: ManuallyDrop<Shared>,
    sent: u64,
}

impl Errands {
    pub fn new(gpu: &Arc<dyn Gpu>, kind: QueueKind, payload_bytes: usize) -> Result<Self> {
        let memory = Shared::new(&**gpu, PAYLOAD + payload_bytes)?;
        memory.write(0, &[0; PUSH_BUFFER]);
        Ok(Self { gpu: gpu.clone(), kind, memory: ManuallyDrop::new(memory), sent: 0 })
    }

    /// The memory, and where the payload starts in it.
    pub fn payload(&self) -> (&Shared, usize) {
        (&self.memory, PAYLOAD)
    }

    /// Waits for the last errand.
    pub fn finish(&self, timeout: Duration) -> Result<()> {
        let is_done = poll(timeout, || Ok(self.memory.load(0) >= self.sent || self.gpu.check().map(|()| false)?))?;
        ensure!(is_done, Timeout, "timed out after {timeout:?}: the {} channel has stopped", self.kind.name());
        Ok(())
    }

    /// Runs the methods behind all that the channel has, and returns the GPU's time when they had finished.
    ///
    /// # Safety
    ///
    /// The GPU will do what they say.
    pub unsafe fn run(&mut self, methods: &[u32], timeout: Duration) -> Result<Duration> {
        self.finish(timeout)?;
        let (address, next) = (self.memory.address(), self.sent + 1);
        let [a, b, c, d] = [address, address >> 32, next, next >> 32].map(|half| half as u32);
        let words = [methods, &[header(SEMAPHORE, 5), a, b, c, d, RELEASE_WITH_TIME]].concat();
        let bytes: Vec<u8> = words.into_iter().flat_map(u32::to_le_bytes).collect();
        assert!(PUSH_BUFFER + bytes.len() <= PAYLOAD, "an errand is a few methods");
        self.memory.write(PUSH_BUFFER, &bytes);
        let entry = (address + PUSH_BUFFER as u64) | entry_length(bytes.len() as u64);
        // SAFETY: the caller vouches for the methods, and the memory stays until the semaphore is released.
        unsafe { self.gpu.channel(self.kind).push_while(entry, timeout, || self.gpu.check()) }?;
        self.sent = next;
        self.finish(timeout)?;
        Ok(Duration::from_nanos(self.memory.load(8)))
    }
}

impl Drop for Errands {
    fn drop(&mut self) {
        if self.memory.load(0) >= self.sent {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.memory) };
        }
    }
}
