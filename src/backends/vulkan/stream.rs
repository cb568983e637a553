//! Command buffers on their way to one of the device's queues.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use ash::vk;

use super::adapter::failed;
use super::context::{Context, Place};
use crate::error::{Result, bail, ensure};
use crate::exec::kit::{CopyEngine, Transfer, lock};

/// How long the host waits for a copy of its own.
const COPY_TIMEOUT: Duration = Duration::from_secs(300);

/// A timeline semaphore.
pub(super) struct Timeline {
    raw: vk::Semaphore,
    context: Arc<Context>,
}

impl Timeline {
    pub fn new(context: &Arc<Context>, start: u64) -> Result<Self> {
        let mut kind =
            vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE).initial_value(start);
        // SAFETY: the structures outlive the call.
        let raw =
            unsafe { context.device.create_semaphore(&vk::SemaphoreCreateInfo::default().push_next(&mut kind), None) };
        Ok(Self { raw: raw.map_err(failed("vkCreateSemaphore"))?, context: context.clone() })
    }

    /// Waits at most `timeout` for `value`, and returns where it is then.
    pub fn wait(&self, value: u64, timeout: Duration) -> Result<u64> {
        let (device, semaphores, values) = (&self.context.device, [self.raw], [value]);
        let request = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
        // SAFETY: the semaphore is live.
        unsafe {
            match device.wait_semaphores(&request, timeout.as_nanos().min(1 << 62) as u64) {
                Ok(()) | Err(vk::Result::TIMEOUT) => device.get_semaphore_counter_value(self.raw),
                Err(status) => Err(status),
            }
        }
        .map_err(failed("a command failed"))
    }
}

impl Drop for Timeline {
    fn drop(&mut self) {
        // SAFETY: its owner has waited for what signals it.
        unsafe { self.context.device.destroy_semaphore(self.raw, None) };
    }
}

pub(super) struct Stream {
    pub context: Arc<Context>,
    /// What the next submission runs.
    pub pending: Vec<vk::CommandBuffer>,
    queue: usize,
    pool: vk::CommandPool,
    /// Counts the submissions that have finished.
    finished: Timeline,
    submitted: u64,
    /// Each is freed once the submission of that number has finished.
    retired: VecDeque<(u64, vk::CommandBuffer)>,
}

impl Stream {
    pub fn new(context: &Arc<Context>, queue: usize) -> Result<Self> {
        let (finished, (pending, submitted, retired)) = (Timeline::new(context, 0)?, Default::default());
        let request = vk::CommandPoolCreateInfo::default().queue_family_index(context.queues[queue].0);
        // SAFETY: the device has a queue of that family.
        let pool =
            unsafe { context.device.create_command_pool(&request, None) }.map_err(failed("vkCreateCommandPool"))?;
        Ok(Self { context: context.clone(), pending, queue, pool, finished, submitted, retired })
    }

    /// A command buffer that can be in flight several times at once.
    pub fn record(&mut self, commands: impl FnOnce(&Recorder)) -> Result<vk::CommandBuffer> {
        let (device, finished) = (&self.context.device, self.finished.wait(0, Duration::ZERO)?);
        let request = vk::CommandBufferAllocateInfo::default().command_pool(self.pool).command_buffer_count(1);
        let usage = vk::CommandBufferBeginInfo::default().flags(vk::CommandBufferUsageFlags::SIMULTANEOUS_USE);
        // SAFETY: the pool is this one's own, and what is freed has finished.
        unsafe {
            let count = self.retired.partition_point(|&(last, _)| last <= finished);
            self.retired.drain(..count).for_each(|(_, old)| device.free_command_buffers(self.pool, &[old]));
            let raw = device.allocate_command_buffers(&request).map_err(failed("vkAllocateCommandBuffers"))?[0];
            device.begin_command_buffer(raw, &usage).map_err(failed("vkBeginCommandBuffer"))?;
            commands(&Recorder { device, raw });
            device.end_command_buffer(raw).map(|()| raw).map_err(failed("vkEndCommandBuffer"))
        }
    }

    /// Frees a command buffer after the next submission.
    pub fn retire(&mut self, old: vk::CommandBuffer) {
        self.retired.push_back((self.submitted + 1, old));
    }

    /// Adds commands to the next submission alone.
    pub fn once(&mut self, commands: impl FnOnce(&Recorder)) -> Result<()> {
        let raw = self.record(commands)?;
        self.pending.push(raw);
        self.retire(raw);
        Ok(())
    }

    /// Submits what is pending, with a signal after it, and returns the submission's number.
    pub fn submit(&mut self, signal: Option<(&Timeline, u64)>) -> Result<u64> {
        let (other, count) = (signal.unwrap_or((&self.finished, 0)), 1 + usize::from(signal.is_some()));
        let (semaphores, values) = ([self.finished.raw, other.0.raw], [self.submitted + 1, other.1]);
        let mut values = vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(&values[..count]);
        let batch = vk::SubmitInfo::default().command_buffers(&self.pending).signal_semaphores(&semaphores[..count]);
        let queue = lock(&self.context.queues[self.queue].1);
        // SAFETY: the queue is locked, and whoever recorded the commands keeps what they use.
        let outcome =
            unsafe { self.context.device.queue_submit(*queue, &[batch.push_next(&mut values)], vk::Fence::null()) };
        self.pending.clear();
        outcome.map_err(failed("vkQueueSubmit"))?;
        self.submitted += 1;
        Ok(self.submitted)
    }

    /// Whether all that was submitted finishes in time.
    pub fn settles(&self, timeout: Duration) -> Result<bool> {
        Ok(self.finished.wait(self.submitted, timeout)? >= self.submitted)
    }

    /// Submits what is pending, and waits for it.
    pub fn finish(&mut self, timeout: Duration) -> Result<()> {
        self.submit(None)?;
        ensure!(self.settles(timeout)?, Timeout, "the device has not finished after {timeout:?}");
        Ok(())
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // The two signals of a submission come in any order, and only the other one may have been waited for.
        _ = self.settles(COPY_TIMEOUT);
        // SAFETY: nothing is in flight.
        unsafe { self.context.device.destroy_command_pool(self.pool, None) };
    }
}

/// A command buffer while it is recorded.
pub(super) struct Recorder<'a> {
    pub device: &'a ash::Device,
    pub raw: vk::CommandBuffer,
}

impl Recorder<'_> {
    /// Later work in the second stages starts after earlier work in the first, and sees what that has written.
    pub fn barrier(&self, earlier: vk::PipelineStageFlags, later: vk::PipelineStageFlags) {
        let (reads, writes) = (vk::AccessFlags::MEMORY_READ, vk::AccessFlags::MEMORY_WRITE);
        let memory = [vk::MemoryBarrier::default().src_access_mask(writes).dst_access_mask(reads | writes)];
        // SAFETY: the command buffer is being recorded.
        unsafe { self.device.cmd_pipeline_barrier(self.raw, earlier, later, Default::default(), &memory, &[], &[]) };
    }

    /// The pool must have that query, and last until the command has run.
    pub unsafe fn timestamp(&self, pool: vk::QueryPool, index: u32) {
        // SAFETY: the caller vouches for the query.
        unsafe {
            self.device.cmd_reset_query_pool(self.raw, pool, index, 1);
            self.device.cmd_write_timestamp(self.raw, vk::PipelineStageFlags::BOTTOM_OF_PIPE, pool, index);
        }
    }

    /// Both buffers must have these bytes, and last until the copy has run.
    pub unsafe fn copy(&self, to: Place, from: Place, size: u64) {
        let span = vk::BufferCopy { src_offset: from.offset, dst_offset: to.offset, size };
        // SAFETY: the caller vouches for the spans.
        unsafe { self.device.cmd_copy_buffer(self.raw, from.buffer, to.buffer, &[span]) };
    }
}

/// Makes the host's own copies on the transfer queue, where they need not wait behind any replay.
pub(super) struct Copies {
    pub stream: Stream,
    /// The last submission that has used each staging buffer.
    pub last: [u64; 2],
}

// SAFETY: a copy touches its two spans, and has finished with its submission.
unsafe impl CopyEngine for Copies {
    unsafe fn start(&mut self, transfer: Transfer) -> Result<()> {
        let [Some(to), Some(from)] = [transfer.to, transfer.from].map(|address| self.stream.context.place(address))
        else {
            bail!(Device, "a copy reaches outside all buffers")
        };
        self.stream.once(|recorder| {
            // SAFETY: the caller vouches for the spans.
            unsafe { recorder.copy(to, from, transfer.bytes as u64) };
            recorder.barrier(vk::PipelineStageFlags::TRANSFER, vk::PipelineStageFlags::HOST);
        })?;
        self.stream.submit(None).map(|number| self.last[transfer.stage] = number)
    }

    fn wait(&mut self, stage: usize) -> Result<()> {
        let reached = self.stream.finished.wait(self.last[stage], COPY_TIMEOUT)?;
        ensure!(reached >= self.last[stage], Timeout, "a copy has not finished after {COPY_TIMEOUT:?}");
        Ok(())
    }
}
