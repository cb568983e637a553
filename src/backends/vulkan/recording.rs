//! The launches of a batch as command buffers, which are recorded when linking.
//!
//! Kernels read their arguments from a buffer on the device, so new inputs and variables only update that. A command
//! buffer is recorded again only if a binding needs another pipeline, since it is not aligned.

use std::ops::Range;

use ash::vk::{self, PipelineStageFlags as Stages};

use super::context::{Buffer, Context};
use super::limits::MOST_GROUPS;
use super::pipeline::Loaded;
use super::stream::{Stream, barrier};
use crate::error::{Result, ensure};
use crate::exec::Memory;

/// The first word of each command; see `queue.rules`.
const LAUNCH: u64 = 0;
const INDIRECT_LAUNCH: u64 = 1;
const BARRIER: u64 = 2;
const TIMESTAMP: u64 = 3;
/// The most bytes that one command updates.
const MOST_UPDATED: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Command {
    /// With the address of its arguments, its first group, and the number of its groups.
    Launch(vk::Pipeline, u64, u32, [u32; 3]),
    /// With the address of its arguments, and where their buffer has the number of its groups.
    Indirect(vk::Pipeline, u64, vk::Buffer, u64),
    Barrier,
    Timestamp(vk::QueryPool, u32),
}

impl Command {
    /// All that it names must be live whenever it runs, and the arguments must suit the kernel.
    pub unsafe fn write(self, Context { device, layout, .. }: &Context, raw: vk::CommandBuffer) {
        // SAFETY: the caller vouches for it.
        unsafe {
            if let Self::Launch(pipeline, address, ..) | Self::Indirect(pipeline, address, ..) = self {
                device.cmd_bind_pipeline(raw, vk::PipelineBindPoint::COMPUTE, pipeline);
                device.cmd_push_constants(raw, *layout, vk::ShaderStageFlags::COMPUTE, 0, &address.to_le_bytes());
            }
            match self {
                Self::Launch(.., first, [x, y, z]) => device.cmd_dispatch_base(raw, first, 0, 0, x, y, z),
                Self::Indirect(.., buffer, offset) => device.cmd_dispatch_indirect(raw, buffer, offset),
                Self::Barrier => barrier(device, raw, Stages::COMPUTE_SHADER, Stages::COMPUTE_SHADER),
                Self::Timestamp(pool, index) => {
                    device.cmd_reset_query_pool(raw, pool, index, 1);
                    device.cmd_write_timestamp(raw, Stages::BOTTOM_OF_PIPE, pool, index);
                }
            }
        }
    }
}

#[derive(Default)]
pub(super) struct Recording {
    /// The address of the word that a kernel sets if the driver has cut its loops short.
    pub alarm: u64,
    /// The commands of each piece as they were recorded, and their command buffer if there are any.
    pub pieces: Vec<(Vec<Command>, Option<vk::CommandBuffer>)>,
    /// The command that the host carries out after each, and where its words are. With `None` it only submits.
    pub breaks: Vec<Option<(u64, Range<usize>)>>,
    /// The words of the batch, the arguments in those, and what the device has of them once all that was submitted has run.
    known: [Vec<u64>; 3],
}

impl Recording {
    /// Records the pieces that these words change.
    pub fn update(
        &mut self,
        stream: &mut Stream,
        words: &[u64],
        buffer: &Buffer,
        queries: vk::QueryPool,
    ) -> Result<()> {
        // The value of the last signal differs in every replay, and mostly nothing else does.
        let last = self.breaks.last().cloned().flatten().map_or(0..0, |(_, own)| own);
        if last.end == words.len() && self.known[0].starts_with(&words[..last.start]) {
            return Ok(());
        }
        let (context, mut breaks, mut arguments) = (stream.pool.context.clone(), Vec::new(), Vec::new());
        let (slice, mut pieces, mut spent, mut end) = (context.adapter.limits.slice, vec![Vec::new()], 0u64, 0);
        while let &[kind, bytes, ref rest @ ..] = &words[end..] {
            let own = &rest[..rest.len().min(bytes as usize / 8)];
            end += 2 + own.len();
            let commands = match (kind, own) {
                (LAUNCH | INDIRECT_LAUNCH, _) => launch([kind, slice, self.alarm], own, buffer, &mut arguments)?,
                (TIMESTAMP, &[index]) => vec![Command::Timestamp(queries, index as u32)],
                _ => Vec::from_iter((kind == BARRIER).then_some(Command::Barrier)),
            };
            let share = own.get(1).unwrap_or(&0) / commands.len().max(1) as u64;
            for command in commands {
                if spent > 0 && spent.saturating_add(share) > slice {
                    pieces.push(Vec::new());
                    breaks.push(None);
                    spent = 0;
                }
                spent = spent.saturating_add(share);
                pieces[breaks.len()].push(command);
            }
            if kind > TIMESTAMP {
                pieces.push(Vec::new());
                breaks.push(Some((kind, end - own.len()..end)));
            }
        }
        self.pieces.resize_with(self.pieces.len().max(pieces.len()), Default::default);
        for (commands, known) in pieces.into_iter().zip(&mut self.pieces).filter(|(new, known)| *new != known.0) {
            tracing::debug!(commands = commands.len(), "recording a Vulkan command buffer");
            // SAFETY: the queue rules have given each launch its regions, and it is replayed only while it has those.
            let new = stream.record(|_, raw| commands.iter().for_each(|one| unsafe { one.write(&context, raw) }))?;
            let (_, old) = std::mem::replace(known, (commands, Some(new)));
            stream.retired.extend(old.map(|old| (stream.submitted, old)));
        }
        (self.breaks, self.known[0], self.known[1]) = (breaks, words.into(), arguments);
        Ok(())
    }

    /// Has the next submission start by bringing the arguments on the device up to date.
    pub fn upload(&mut self, stream: &mut Stream, buffer: &Buffer) -> Result<()> {
        let [_, new, old] = &mut self.known;
        let mut changed = (0..if new == old { 0 } else { new.len() }).filter(|&at| old.get(at) != Some(&new[at]));
        let Some(first) = changed.next() else { return Ok(()) };
        let span = new[first..=changed.next_back().unwrap_or(first)].iter().flat_map(|word| word.to_le_bytes());
        let (bytes, to) = (Vec::from_iter(span), buffer.buffer.raw);
        old.clone_from(new);
        let parts = bytes.chunks(MOST_UPDATED).zip((8 * first as u64..).step_by(MOST_UPDATED));
        // SAFETY: the buffer has room for all words of the batch.
        stream.once(|own, raw| parts.for_each(|(part, at)| unsafe { own.cmd_update_buffer(raw, to, at, part) }))
    }
}

/// A launch in parts of at most `slice` operations. `all` gains its arguments, after two words of its groups and the alarm.
fn launch([kind, slice, alarm]: [u64; 3], words: &[u64], buffer: &Buffer, all: &mut Vec<u64>) -> Result<Vec<Command>> {
    let &[kernel, operations, x, y, z, ref own @ ..] = words else { return Ok(Vec::new()) };
    // SAFETY: the rule passes a kernel's handle, and kernels outlive the instances that use them.
    let kernel = unsafe { &*(kernel as *const Loaded) };
    let [x, y, z] = [x, y, z].map(|size| (size as i64).max(0) as u64);
    let x = if kernel.binary.loops_over_groups { x.min(MOST_GROUPS) } else { x };
    ensure!(x.max(y).max(z) <= MOST_GROUPS, Limit, "a launch has over {MOST_GROUPS} groups along an axis");
    let (pipeline, offset) = (kernel.pipeline(own)?, 8 * all.len() as u64);
    let (address, parts) = (buffer.handle() + offset + 24, operations.div_ceil(slice).max(1).min(x));
    all.extend([x | y << 32, z, alarm].iter().chain(own));
    let first = |part: u64| (x * part / parts) as u32;
    let part = |at| Command::Launch(pipeline, address, first(at), [first(at + 1) - first(at), y as u32, z as u32]);
    let whole = Command::Indirect(pipeline, address, buffer.buffer.raw, offset);
    Ok(if kind == LAUNCH { (0..parts).map(part).collect() } else { vec![whole] })
}
