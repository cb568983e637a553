//! An instance's queue: its recordings, its timeline and its timestamps.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use ash::vk;

use super::adapter::failed;
use super::context::Context;
use super::recording::{Break, Recording};
use super::stream::{Stream, Timeline};
use crate::error::{Result, ensure};
use crate::exec::kit::{LastError, StagedCopier, lock};
use crate::exec::{Queue, QueueRequest, now};

struct State {
    stream: Stream,
    recordings: Vec<Recording>,
    /// Those that its barriers must order. Leaving transfers out makes them cheaper.
    stages: vk::PipelineStageFlags,
    timeout: Duration,
}

pub(super) struct VulkanQueue {
    state: Mutex<State>,
    timeline: Timeline,
    /// It has one more query than there are timestamps, by which the clocks are compared.
    queries: vk::QueryPool,
    timestamps: u32,
    error: LastError,
    copier: Arc<StagedCopier>,
    context: Arc<Context>,
}

impl VulkanQueue {
    pub fn new(context: &Arc<Context>, copier: &Arc<StagedCopier>, request: &QueueRequest) -> Result<Self> {
        let (stream, stages) = (Stream::new(context, 0)?, vk::PipelineStageFlags::COMPUTE_SHADER);
        let state = Mutex::new(State { stream, recordings: Vec::new(), stages, timeout: Duration::MAX });
        let (timeline, timestamps) = (Timeline::new(context, request.timeline_start)?, request.timestamps as u32);
        let (mut queries, error) = Default::default();
        if timestamps > 0 {
            ensure!(context.has_timestamps, Unsupported, "{} records no times", context.adapter.name);
            let request =
                vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP).query_count(timestamps + 1);
            // SAFETY: the pool is new, and has those queries.
            unsafe {
                queries = context.device.create_query_pool(&request, None).map_err(failed("vkCreateQueryPool"))?;
                context.device.reset_query_pool(queries, 0, timestamps + 1);
            }
        }
        Ok(Self { state, timeline, queries, timestamps, error, copier: copier.clone(), context: context.clone() })
    }

    /// Gives the position of a new recording.
    unsafe extern "C" fn record(&self, words: *const u64, bytes: usize, position: &mut usize) -> i32 {
        // SAFETY: the rule passes a block of words and its length.
        let words = unsafe { std::slice::from_raw_parts(words, bytes / 8) };
        let State { stream, recordings, stages, .. } = &mut *lock(&self.state);
        *position = recordings.len();
        self.error.status(
            Recording::new(stream, words.len(), self.queries)
                .and_then(|mut recording| recording.update(stream, words, stages).map(|()| recordings.push(recording))),
        )
    }

    unsafe extern "C" fn replay(&self, position: usize, words: *const u64, bytes: usize) -> i32 {
        // SAFETY: the rule passes a block of words and its length.
        self.error.status(self.run(position, unsafe { std::slice::from_raw_parts(words, bytes / 8) }))
    }

    fn run(&self, position: usize, words: &[u64]) -> Result<()> {
        let State { stream, recordings, stages, timeout } = &mut *lock(&self.state);
        let recording = &mut recordings[position];
        recording.update(stream, words, stages)?;
        recording.upload(stream)?;
        for (commands, then) in recording.pieces() {
            stream.pending.extend(commands);
            match then {
                Break::None | Break::CopyIn([.., 0]) | Break::CopyOut([.., 0]) => {}
                Break::Submit => _ = stream.submit(None)?,
                Break::Signal(value) => _ = stream.submit(Some((&self.timeline, value)))?,
                // The device cannot reach the host's memory, so the host copies once the device has caught up.
                // SAFETY: the queue rules pass the addresses of regions that have these bytes.
                Break::CopyIn([to, from, bytes]) => stream.finish(*timeout).and_then(|()| unsafe {
                    self.copier.upload(to, std::slice::from_raw_parts(from as *const u8, bytes as usize))
                })?,
                // SAFETY: as above.
                Break::CopyOut([to, from, bytes]) => stream.finish(*timeout).and_then(|()| unsafe {
                    self.copier.download(from, std::slice::from_raw_parts_mut(to as *mut u8, bytes as usize))
                })?,
            }
        }
        Ok(())
    }
}

impl Queue for VulkanQueue {
    fn handle(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }

    fn symbol(&self, name: &str) -> Option<u64> {
        match name {
            "record" => Some(Self::record as *const () as u64),
            "replay" => Some(Self::replay as *const () as u64),
            _ => None,
        }
    }

    fn wait(&self, value: u64, timeout: Duration) -> Result<u64> {
        self.timeline.wait(value, timeout)
    }

    fn drain(&self, timeout: Duration) -> bool {
        // A device that is lost runs nothing any more.
        lock(&self.state).stream.settles(timeout).unwrap_or(true)
    }

    fn set_timeout(&self, timeout: Duration) {
        lock(&self.state).timeout = timeout;
    }

    fn explain(&self, status: i32) -> String {
        self.error.explain(status)
    }

    fn timestamps(&self) -> Result<Vec<Duration>> {
        let (State { stream, timeout, .. }, count) = (&mut *lock(&self.state), self.timestamps as usize);
        if count == 0 {
            return Ok(Vec::new());
        }
        // SAFETY: the pool has that query.
        stream.once(|recorder| unsafe { recorder.timestamp(self.queries, self.timestamps) })?;
        let latest = stream.finish(*timeout).map(|()| now())?;
        let (mut ticks, period) = (vec![0u64; count + 1], self.context.adapter.properties.limits.timestamp_period);
        // SAFETY: the pool has those queries. Those that no command writes are never ready, and are left as they are.
        match unsafe {
            self.context.device.get_query_pool_results(self.queries, 0, &mut ticks, vk::QueryResultFlags::TYPE_64)
        } {
            Ok(()) | Err(vk::Result::NOT_READY) => {}
            Err(status) => return Err(failed("vkGetQueryPoolResults")(status)),
        }
        let ago = |own: u64| Duration::from_nanos((ticks[count].saturating_sub(own) as f64 * f64::from(period)) as u64);
        Ok(ticks[..count].iter().map(|&own| latest.saturating_sub(ago(own))).collect())
    }
}

impl Drop for VulkanQueue {
    fn drop(&mut self) {
        // SAFETY: an instance waits for its replays before it drops its queues.
        unsafe { self.context.device.destroy_query_pool(self.queries, None) };
    }
}
