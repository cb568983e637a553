//! Command buffers on their way to one of the device's queues.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use ash::vk::{self, AccessFlags as Access, PipelineStageFlags as Stages};

use super::adapter::checked;
use super::context::{Context, Owned, owned};
use crate::error::{Result, ensure};
use crate::exec::kit::{CopyEngine, Transfer, lock};

/// How long the host waits for the device, unless an instance says otherwise.
pub(super) const TIMEOUT: Duration = Duration::from_secs(300);
/// Waking a thread takes a driver tens of µs, so a wait polls first. On a CPU that would take a core from the kernels.
const GPU_POLLS_FOR: Duration = Duration::from_millis(10);

pub(super) type Timeline = Owned<vk::Semaphore>;

impl Timeline {
    pub fn new(context: &Arc<Context>, start: u64) -> Result<Self> {
        let kind = vk::SemaphoreTypeCreateInfo::default().semaphore_type(vk::SemaphoreType::TIMELINE);
        let (request, kind) = (vk::SemaphoreCreateInfo::default(), &mut kind.initial_value(start));
        // SAFETY: the structures outlive the call.
        unsafe { owned!(context, create_semaphore(request.push_next(kind)), destroy_semaphore) }
    }

    /// Waits at most `timeout` for `value`, and returns where it is then.
    pub fn wait(&self, value: u64, timeout: Duration) -> Result<u64> {
        let (device, semaphores, values, start) = (&self.context.device, [self.raw], [value], Instant::now());
        let request = vk::SemaphoreWaitInfo::default().semaphores(&semaphores).values(&values);
        loop {
            // SAFETY: the semaphore is live.
            let reached = unsafe { checked!(device, get_semaphore_counter_value(self.raw)) }?;
            if reached >= value || start.elapsed() >= timeout {
                return Ok(reached);
            } else if start.elapsed() > GPU_POLLS_FOR || self.context.adapter.limits.is_cpu {
                // SAFETY: as above. The next look tells of a device that is lost.
                _ = unsafe { device.wait_semaphores(&request, timeout.min(TIMEOUT).as_nanos() as u64) };
            }
        }
    }
}

/// Later work in the second stages starts after earlier work in the first, and sees what that has written.
pub(super) fn barrier(device: &ash::Device, commands: vk::CommandBuffer, earlier: Stages, later: Stages) {
    let (reads, writes) = match earlier | later {
        Stages::COMPUTE_SHADER => (Access::SHADER_READ, Access::SHADER_WRITE),
        _ => (Access::MEMORY_READ, Access::MEMORY_WRITE),
    };
    let memory = [vk::MemoryBarrier::default().src_access_mask(writes).dst_access_mask(reads | writes)];
    // SAFETY: it is called only while a stream records.
    unsafe { device.cmd_pipeline_barrier(commands, earlier, later, Default::default(), &memory, &[], &[]) };
}

pub(super) struct Stream {
    pub pool: Owned<vk::CommandPool>,
    /// What the next submission runs.
    pub pending: Vec<vk::CommandBuffer>,
    /// Each is freed once the submission after this many has finished.
    pub retired: VecDeque<(u64, vk::CommandBuffer)>,
    pub submitted: u64,
    /// Counts the submissions that have finished.
    finished: Timeline,
    queue: usize,
    /// As a copy engine, the last submission that has used each staging buffer.
    staged: [u64; 2],
}

impl Stream {
    pub fn new(context: &Arc<Context>, queue: usize) -> Result<Self> {
        let (finished, (pending, retired, submitted, staged)) = (Timeline::new(context, 0)?, Default::default());
        let request = vk::CommandPoolCreateInfo::default().queue_family_index(context.queues[queue].0);
        // SAFETY: the device has a queue of that family.
        let pool = unsafe { owned!(context, create_command_pool(request), destroy_command_pool) }?;
        Ok(Self { pool, pending, retired, submitted, finished, queue, staged })
    }

    /// A command buffer that can be in flight several times at once.
    pub fn record(&mut self, write: impl FnOnce(&ash::Device, vk::CommandBuffer)) -> Result<vk::CommandBuffer> {
        let (device, finished) = (&self.pool.context.device, self.finished.wait(0, Duration::ZERO)?);
        let request = vk::CommandBufferAllocateInfo::default().command_pool(self.pool.raw).command_buffer_count(1);
        let usage = vk::CommandBufferBeginInfo::default().flags(vk::CommandBufferUsageFlags::SIMULTANEOUS_USE);
        let count = self.retired.partition_point(|&(before, _)| before < finished);
        // SAFETY: the pool is this one's own, and what is freed has finished.
        unsafe {
            self.retired.drain(..count).for_each(|(_, old)| device.free_command_buffers(self.pool.raw, &[old]));
            let commands = checked!(device, allocate_command_buffers(&request))?[0];
            checked!(device, begin_command_buffer(commands, &usage)).map(|()| write(device, commands))?;
            checked!(device, end_command_buffer(commands)).map(|()| commands)
        }
    }

    /// Adds commands to the next submission alone. They come after all earlier ones, and before all later ones and the host.
    pub fn once(&mut self, write: impl FnOnce(&ash::Device, vk::CommandBuffer)) -> Result<()> {
        let commands = self.record(|device, commands| {
            barrier(device, commands, Stages::ALL_COMMANDS, Stages::ALL_COMMANDS);
            write(device, commands);
            barrier(device, commands, Stages::ALL_COMMANDS, Stages::ALL_COMMANDS | Stages::HOST);
        })?;
        self.retired.push_back((self.submitted, commands));
        self.pending.push(commands);
        Ok(())
    }

    /// Buffers must have these bytes at both addresses until the copy has run.
    pub unsafe fn copy(&mut self, to: u64, from: u64, size: u64) -> Result<()> {
        let buffers = &self.pool.context.buffers;
        let find = |address| lock(buffers).range(..=address).next_back().map(|(start, &raw)| (raw, address - start));
        let [(to, dst_offset), (from, src_offset)] = [to, from].map(|address| find(address).unwrap_or_default());
        let span = [vk::BufferCopy { src_offset, dst_offset, size }];
        // SAFETY: the caller vouches for the spans.
        self.once(|device, commands| unsafe { device.cmd_copy_buffer(commands, from, to, &span) })
    }

    /// Submits what is pending, with a signal after it.
    pub fn submit(&mut self, signal: Option<(&Timeline, u64)>) -> Result<()> {
        let (other, count) = (signal.unwrap_or((&self.finished, 0)), 1 + usize::from(signal.is_some()));
        let (semaphores, values) = ([self.finished.raw, other.0.raw], [self.submitted + 1, other.1]);
        let values = &mut vk::TimelineSemaphoreSubmitInfo::default().signal_semaphore_values(&values[..count]);
        let (Context { device, queues, .. }, pending) = (&*self.pool.context, std::mem::take(&mut self.pending));
        let queue = lock(&queues[self.queue].1);
        let batch = vk::SubmitInfo::default().command_buffers(&pending).signal_semaphores(&semaphores[..count]);
        // SAFETY: the queue is locked, and whoever recorded the commands keeps what they use.
        unsafe { checked!(device, queue_submit(*queue, &[batch.push_next(values)], vk::Fence::null())) }?;
        self.submitted += 1;
        Ok(())
    }

    /// Waits until this many submissions have finished.
    pub fn wait_for(&self, count: u64, timeout: Duration) -> Result<()> {
        ensure!(self.finished.wait(count, timeout)? >= count, Timeout, "the device has not finished after {timeout:?}");
        Ok(())
    }

    /// Submits what is pending, and waits for it.
    pub fn finish(&mut self, timeout: Duration) -> Result<()> {
        self.submit(None).and_then(|()| self.wait_for(self.submitted, timeout))
    }
}

impl Drop for Stream {
    fn drop(&mut self) {
        // The two signals of a submission come in any order, and only the other one may have been waited for.
        _ = self.wait_for(self.submitted, TIMEOUT);
    }
}

// SAFETY: a copy touches its two spans, and has finished with its submission.
unsafe impl CopyEngine for Stream {
    unsafe fn start(&mut self, transfer: Transfer) -> Result<()> {
        // SAFETY: the caller vouches for the spans.
        unsafe { self.copy(transfer.to, transfer.from, transfer.bytes as u64) }?;
        self.submit(None).map(|()| self.staged[transfer.stage] = self.submitted)
    }

    fn wait(&mut self, stage: usize) -> Result<()> {
        self.wait_for(self.staged[stage], TIMEOUT)
    }
}
