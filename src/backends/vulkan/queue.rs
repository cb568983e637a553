//! An instance's queue: its recordings, its timeline and its timestamps.

use std::slice::{from_raw_parts, from_raw_parts_mut};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use ash::vk;

use super::adapter::checked;
use super::context::{Buffer, Context, Owned, owned};
use super::recording::{Command, Recording};
use super::stream::{Stream, TIMEOUT, Timeline};
use crate::error::{ErrorKind, Result, bail, ensure};
use crate::exec::kit::{LastError, StagedCopier, lock};
use crate::exec::{Memory, Queue, QueueRequest, now};

/// The first word of each command that is not recorded; see `queue.rules`.
const SIGNAL: u64 = 4;
const TRANSFER: u64 = 5;
const COPY_IN: u64 = 6;
const COPY_OUT: u64 = 7;

pub(super) struct VulkanQueue {
    state: Mutex<(Stream, Vec<(Recording, Buffer)>)>,
    timeout: Mutex<Duration>,
    timeline: Timeline,
    /// It has one more query than there are timestamps, by which the clocks are compared.
    queries: Owned<vk::QueryPool>,
    timestamps: u32,
    error: LastError,
    copier: Arc<StagedCopier>,
    /// See [`Recording::alarm`]. Only a driver that counts passes needs it.
    alarm: Option<Buffer>,
}

impl VulkanQueue {
    pub fn new(context: &Arc<Context>, copier: Arc<StagedCopier>, request: &QueueRequest) -> Result<Self> {
        let (timeline, timestamps) = (Timeline::new(context, request.timeline_start)?, request.timestamps as u32);
        ensure!(timestamps == 0 || context.is_timed, Unsupported, "{} records no times", context.adapter.name);
        let (state, error) = (Mutex::new((Stream::new(context, 0)?, Vec::new())), LastError::default());
        let alarm = context.adapter.limits.counts_passes.then(|| Buffer::new(context, 8, true)).transpose()?;
        let request = vk::QueryPoolCreateInfo::default().query_type(vk::QueryType::TIMESTAMP);
        // SAFETY: the pool is new, and has those queries.
        unsafe {
            let queries = owned!(context, create_query_pool(request.query_count(timestamps + 1)), destroy_query_pool)?;
            context.device.reset_query_pool(queries.raw, 0, timestamps + 1);
            Ok(Self { state, timeout: TIMEOUT.into(), timeline, queries, timestamps, error, copier, alarm })
        }
    }

    /// Gives the position of a new recording.
    unsafe extern "C" fn record(&self, words: *const u64, bytes: usize, position: &mut usize) -> i32 {
        // SAFETY: the rule passes a block of words and its length.
        let (words, (stream, all)) = (unsafe { from_raw_parts(words, bytes / 8) }, &mut *lock(&self.state));
        *position = all.len();
        self.error.status(Buffer::new(&self.queries.context, bytes, false).and_then(|buffer| {
            let mut recording = Recording::default();
            recording.alarm = self.alarm.as_ref().map_or(0, Buffer::handle);
            recording.update(stream, words, &buffer, self.queries.raw).map(|()| all.push((recording, buffer)))
        }))
    }

    unsafe extern "C" fn replay(&self, position: usize, words: *const u64, bytes: usize) -> i32 {
        // SAFETY: the rule passes a block of words and its length.
        self.error.status(self.run(position, unsafe { from_raw_parts(words, bytes / 8) }))
    }

    fn run(&self, position: usize, words: &[u64]) -> Result<()> {
        let ((stream, recordings), copier) = (&mut *lock(&self.state), &self.copier);
        let (recording, buffer) = &mut recordings[position];
        recording.update(stream, words, buffer, self.queries.raw).and_then(|()| recording.upload(stream, buffer))?;
        let mut pieces = recording.pieces.iter().map(|piece| piece.1);
        for then in recording.breaks.iter().map(|then| then.clone().map(|(kind, own)| (kind, &words[own]))) {
            stream.pending.extend(pieces.next().flatten());
            // The device cannot reach the host's memory, so the host copies once the device has caught up.
            if let Some((COPY_IN | COPY_OUT, _)) = then {
                stream.finish(*lock(&self.timeout))?;
            }
            // SAFETY: the queue rules pass the addresses of regions that have these bytes.
            unsafe {
                match then {
                    None => stream.submit(None),
                    Some((SIGNAL, &[value])) => stream.submit(Some((&self.timeline, value))),
                    Some((_, &[_, _, 0])) => Ok(()),
                    Some((TRANSFER, &[to, from, size])) => stream.copy(to, from, size),
                    Some((COPY_IN, &[to, from, size])) => copier.upload(to, from_raw_parts(from as _, size as _)),
                    Some((COPY_OUT, &[to, at, size])) => copier.download(at, from_raw_parts_mut(to as _, size as _)),
                    Some((kind, _)) => bail!(Rewrite, "no command of Vulkan starts with the word {kind}"),
                }?;
            }
        }
        stream.pending.extend(pieces.next().flatten());
        Ok(())
    }
}

impl Queue for VulkanQueue {
    fn handle(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }

    fn symbol(&self, name: &str) -> Option<u64> {
        let functions = [("record", Self::record as *const ()), ("replay", Self::replay as *const ())];
        functions.into_iter().find_map(|(own, function)| (own == name).then_some(function as u64))
    }

    fn wait(&self, value: u64, timeout: Duration) -> Result<u64> {
        let reached = self.timeline.wait(value, timeout)?;
        // SAFETY: the buffer is mapped, and has that word.
        let is_cut =
            self.alarm.as_ref().is_some_and(|alarm| unsafe { (alarm.mapped as *const u32).read_volatile() } != 0);
        ensure!(!is_cut, Limit, "this lavapipe has ended an item's loops after 65535 passes; Mesa 26 does not");
        Ok(reached)
    }

    fn drain(&self, timeout: Duration) -> bool {
        let (stream, ..) = &*lock(&self.state);
        // A device that is lost runs nothing any more.
        !stream.wait_for(stream.submitted, timeout).is_err_and(|error| error.kind() == ErrorKind::Timeout)
    }

    fn set_timeout(&self, timeout: Duration) {
        *lock(&self.timeout) = timeout;
    }

    fn explain(&self, status: i32) -> String {
        self.error.explain(status)
    }

    fn timestamps(&self) -> Result<Vec<Duration>> {
        let ((stream, _), Owned { raw: pool, context, .. }) = (&mut *lock(&self.state), &self.queries);
        // SAFETY: the pool has that query.
        stream.once(|_, raw| unsafe { Command::Timestamp(*pool, self.timestamps).write(context, raw) })?;
        let (latest, limits) = (stream.finish(TIMEOUT).map(|()| now())?, &context.adapter.properties.limits);
        let ticks = |index: u32| {
            let (mut one, flags) = ([0u64], vk::QueryResultFlags::TYPE_64);
            // SAFETY: the pool has that query. One that no command writes is never ready, and has no time.
            unsafe { checked!(context.device, get_query_pool_results(*pool, index, &mut one, flags)) }.map(|()| one[0])
        };
        let (last, period) = (ticks(self.timestamps)?, f64::from(limits.timestamp_period));
        let ago = |own: u64| Duration::from_nanos((last.saturating_sub(own) as f64 * period) as u64);
        Ok((0..self.timestamps).map(|index| latest.saturating_sub(ago(ticks(index).unwrap_or(0)))).collect())
    }
}
