//! One-shot push buffers: a few methods outside any program, which the host waits for.
#![allow(unsafe_code)]

use std::mem::ManuallyDrop;
use std::sync::Arc;
use std::time::Duration;

use super::Gpu;
use super::packets::{RELEASE_WITH_TIME, SEMAPHORE, entry_length, header};
use super::shared::Shared;
use crate::encode::QueueKind;
use crate::error::Result;
use crate::exec::kit::wait_until;

/// Its memory holds a semaphore with its time, and then the push buffer.
const PUSH_BUFFER: usize = 16;
const BYTES: usize = 256;

pub(super) struct OneShot {
    gpu: Arc<dyn Gpu>,
    kind: QueueKind,
    /// It is leaked if the GPU may still use it.
    memory: ManuallyDrop<Shared>,
    sent: u64,
}

impl OneShot {
    pub fn new(gpu: &Arc<dyn Gpu>, kind: QueueKind) -> Result<Self> {
        let memory = Shared::new(&**gpu, BYTES)?;
        memory.write(0, &[0; PUSH_BUFFER]);
        Ok(Self { gpu: gpu.clone(), kind, memory: ManuallyDrop::new(memory), sent: 0 })
    }

    /// Waits for the push of this number.
    pub fn wait(&self, push: u64, timeout: Duration) -> Result<()> {
        wait_until(timeout, format_args!("the {} channel has stopped", self.kind.name()), || {
            Ok(self.memory.load(0) >= push || self.gpu.check().map(|()| false)?)
        })
    }

    /// The GPU's time when the last push finished.
    pub fn time(&self) -> Duration {
        Duration::from_nanos(self.memory.load(8))
    }

    /// Once the last push has finished, puts the methods behind all that the channel has. Returns this push's number.
    ///
    /// # Safety
    ///
    /// The GPU will do what they say.
    pub unsafe fn submit(&mut self, methods: &[u32], timeout: Duration) -> Result<u64> {
        self.wait(self.sent, timeout)?;
        let (address, next) = (self.memory.address(), self.sent + 1);
        let [a, b, c, d] = [address, address >> 32, next, next >> 32].map(|half| half as u32);
        let words = [methods, &[header(SEMAPHORE, 5), a, b, c, d, RELEASE_WITH_TIME]].concat();
        let bytes: Vec<u8> = words.into_iter().flat_map(u32::to_le_bytes).collect();
        assert!(PUSH_BUFFER + bytes.len() <= BYTES, "a one-shot push buffer is a few methods");
        self.memory.write(PUSH_BUFFER, &bytes);
        let entry = (address + PUSH_BUFFER as u64) | entry_length(bytes.len() as u64);
        // SAFETY: the caller vouches for the methods, and the memory stays until the semaphore is released.
        unsafe { self.gpu.channel(self.kind).push_while(entry, timeout, || self.gpu.check()) }?;
        self.sent = next;
        Ok(next)
    }
}

impl Drop for OneShot {
    fn drop(&mut self) {
        if self.memory.load(0) >= self.sent {
            // SAFETY: it is not used again.
            unsafe { ManuallyDrop::drop(&mut self.memory) };
        }
    }
}
