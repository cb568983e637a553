//! A batch of commands as command buffers, which are recorded when linking.
//!
//! Kernels read their arguments from a buffer on the device, so new inputs and variables only update that. What a command
//! buffer does hold (a copy's buffers, or the pipeline for misaligned arguments) has it recorded again when that changes.

use ash::vk::{self, PipelineStageFlags as Stages};

use super::context::{Buffer, Context, Place};
use super::limits::MOST_GROUPS;
use super::pipeline::Loaded;
use super::stream::{Recorder, Stream};
use crate::encode::UNBOUND;
use crate::error::{Result, bail, ensure};
use crate::exec::Memory;

/// The first word of each command; see `queue.rules`.
const LAUNCH: u64 = 0;
const INDIRECT_LAUNCH: u64 = 1;
const TRANSFER: u64 = 2;
const COPY_IN: u64 = 3;
const COPY_OUT: u64 = 4;
const BARRIER: u64 = 5;
const TIMESTAMP: u64 = 6;
const SIGNAL: u64 = 7;
/// The most words that one command updates.
const MOST_UPDATED: usize = 8192;

#[derive(Clone, Copy, PartialEq)]
enum Command {
    /// With the word at which its arguments start, and its groups from the `first` on. Without those, the two words
    /// before its arguments say how many there are.
    Launch {
        pipeline: vk::Pipeline,
        arguments: u64,
        first: u32,
        groups: Option<[u32; 3]>,
    },
    Copy {
        to: Place,
        from: Place,
        bytes: u64,
    },
    Barrier(Stages),
    Timestamp(u32),
}

/// What the host does between two command buffers.
#[derive(Clone, Copy)]
pub(super) enum Break {
    None,
    /// Submits, so that no submission runs for long.
    Submit,
    Signal(u64),
    CopyIn([u64; 3]),
    CopyOut([u64; 3]),
}

/// A batch as it is now. Its lists are kept for their room.
#[derive(Default)]
struct Plan {
    commands: Vec<Command>,
    /// Where each piece ends among the commands, and what follows it.
    pieces: Vec<(usize, Break)>,
    arguments: Vec<u64>,
    /// Those since the last submission.
    operations: u64,
    is_copying: bool,
}

impl Plan {
    fn cut(&mut self, then: Break) {
        self.pieces.push((self.commands.len(), then));
        self.operations = if matches!(then, Break::None) { self.operations } else { 0 };
    }

    /// Launches and copies are in separate pieces, so that rebinding a copy leaves the launches as they are.
    fn work(&mut self, context: &Context, command: Option<Command>, operations: u64) {
        let is_copy = !matches!(command, Some(Command::Launch { .. }));
        if self.operations > 0 && self.operations.saturating_add(operations) > context.adapter.limits.slice {
            self.cut(Break::Submit);
        } else if is_copy != self.is_copying {
            self.cut(Break::None);
        }
        (self.operations, self.is_copying) = (self.operations.saturating_add(operations), is_copy);
        self.commands.extend(command);
    }

    fn launch(
        &mut self,
        context: &Context,
        [kind, kernel, operations, sizes @ ..]: [u64; 6],
        own: &[u64],
    ) -> Result<()> {
        // SAFETY: the rule passes a kernel's handle, and kernels outlive the instances that use them.
        let kernel = unsafe { &*(kernel as *const Loaded) };
        let [mut x, y, z] = sizes.map(|size| (size as i64).max(0) as u64);
        x = if kernel.loops_over_groups { x.min(MOST_GROUPS) } else { x };
        ensure!(x.max(y).max(z) <= MOST_GROUPS, Limit, "a launch has over {MOST_GROUPS} groups along an axis");
        self.arguments.extend(&[x | y << 32, z][..if kind == LAUNCH { 0 } else { 2 }]);
        let (pipeline, arguments) = (kernel.pipeline(own)?, self.arguments.len() as u64);
        self.arguments.extend(own);
        let parts = if kind == LAUNCH { operations.div_ceil(context.adapter.limits.slice).max(1).min(x) } else { 1 };
        for part in 0..parts {
            let [first, end] = [part, part + 1].map(|part| (x * part / parts) as u32);
            let groups = (kind == LAUNCH).then_some([end - first, y as u32, z as u32]);
            self.work(context, Some(Command::Launch { pipeline, arguments, first, groups }), operations / parts);
        }
        Ok(())
    }

    fn read(&mut self, context: &Context, mut words: &[u64], stages: &mut Stages) -> Result<()> {
        self.commands.clear();
        self.pieces.clear();
        self.arguments.clear();
        (self.operations, self.is_copying) = (0, false);
        while !words.is_empty() {
            let length = match *words {
                [kind @ (LAUNCH | INDIRECT_LAUNCH), kernel, operations, x, y, z, bytes, ref rest @ ..] => {
                    let Some(own) = rest.get(..bytes as usize / 8) else {
                        bail!(Rewrite, "a launch lacks its arguments")
                    };
                    self.launch(context, [kind, kernel, operations, x, y, z], own).map(|()| 7 + own.len())?
                }
                [TRANSFER, to, from, bytes, ..] => {
                    *stages |= Stages::TRANSFER;
                    let place = |address| context.place(address).filter(|_| address != UNBOUND && bytes > 0);
                    self.work(
                        context,
                        place(to).zip(place(from)).map(|(to, from)| Command::Copy { to, from, bytes }),
                        bytes,
                    );
                    4
                }
                [COPY_IN, to, from, bytes, ..] => (self.cut(Break::CopyIn([to, from, bytes])), 4).1,
                [COPY_OUT, to, from, bytes, ..] => (self.cut(Break::CopyOut([to, from, bytes])), 4).1,
                [BARRIER, ..] => (self.commands.push(Command::Barrier(*stages)), 1).1,
                [TIMESTAMP, index, ..] => (self.commands.push(Command::Timestamp(index as u32)), 2).1,
                [SIGNAL, value, ..] => (self.cut(Break::Signal(value)), 2).1,
                _ => bail!(Rewrite, "no command of Vulkan starts with the word {}", words[0]),
            };
            words = &words[length..];
        }
        self.cut(Break::None);
        // A barrier that stands before the first copy orders that too.
        for command in &mut self.commands {
            if let Command::Barrier(own) = command {
                *own = *stages;
            }
        }
        Ok(())
    }
}

pub(super) struct Recording {
    plan: Plan,
    /// The commands of each piece as they were recorded, and their command buffer if there are any.
    recorded: Vec<(Vec<Command>, Option<vk::CommandBuffer>)>,
    arguments: Buffer,
    /// What that holds once all that was submitted has run.
    uploaded: Vec<u64>,
    timestamps: vk::QueryPool,
}

impl Recording {
    pub fn new(stream: &Stream, words: usize, timestamps: vk::QueryPool) -> Result<Self> {
        let (arguments, (plan, recorded, uploaded)) =
            (Buffer::new(&stream.context, 8 * words, false)?, Default::default());
        Ok(Self { plan, recorded, arguments, uploaded, timestamps })
    }

    /// Records the pieces that these words change. `stages` are those that the queue's work has been seen to use.
    pub fn update(&mut self, stream: &mut Stream, words: &[u64], stages: &mut Stages) -> Result<()> {
        self.plan.read(&stream.context, words, stages)?;
        self.recorded.resize_with(self.recorded.len().max(self.plan.pieces.len()), Default::default);
        let (mut start, layout) = (0, stream.context.layout);
        for (position, &(end, _)) in self.plan.pieces.iter().enumerate() {
            let commands = &self.plan.commands[std::mem::replace(&mut start, end)..end];
            if self.recorded[position].0 != commands {
                let launches = commands.iter().filter(|command| matches!(command, Command::Launch { .. })).count();
                tracing::debug!(launches, "recording a Vulkan command buffer");
                let new =
                    stream.record(|recorder| commands.iter().for_each(|&one| self.write(recorder, layout, one)))?;
                let (_, old) = std::mem::replace(&mut self.recorded[position], (commands.into(), Some(new)));
                old.into_iter().for_each(|old| stream.retire(old));
            }
        }
        Ok(())
    }

    fn write(&self, recorder: &Recorder, layout: vk::PipelineLayout, command: Command) {
        let Recorder { device, raw } = *recorder;
        // SAFETY: the queue rules have given each command its regions, and it is replayed only while it has those.
        unsafe {
            match command {
                Command::Launch { pipeline, arguments, first, groups } => {
                    let address = (self.arguments.handle() + 8 * arguments).to_le_bytes();
                    device.cmd_bind_pipeline(raw, vk::PipelineBindPoint::COMPUTE, pipeline);
                    device.cmd_push_constants(raw, layout, vk::ShaderStageFlags::COMPUTE, 0, &address);
                    match groups {
                        Some([x, y, z]) => device.cmd_dispatch_base(raw, first, 0, 0, x, y, z),
                        None => device.cmd_dispatch_indirect(raw, self.arguments.raw, 8 * (arguments - 2)),
                    }
                }
                Command::Copy { to, from, bytes } => recorder.copy(to, from, bytes),
                Command::Barrier(stages) => recorder.barrier(stages, stages),
                Command::Timestamp(index) => recorder.timestamp(self.timestamps, index),
            }
        }
    }

    /// Has the next submission start by bringing the arguments on the device up to date.
    pub fn upload(&mut self, stream: &mut Stream) -> Result<()> {
        let new = &self.plan.arguments;
        let differs = |&at: &usize| self.uploaded.get(at) != Some(&new[at]);
        let Some((first, last)) = (0..new.len()).find(differs).zip((0..new.len()).rfind(differs)) else {
            return Ok(());
        };
        let readers = Stages::COMPUTE_SHADER | Stages::DRAW_INDIRECT;
        stream.once(|recorder| {
            recorder.barrier(readers | Stages::TRANSFER, Stages::TRANSFER);
            for (words, at) in new[first..=last].chunks(MOST_UPDATED).zip((first as u64..).step_by(MOST_UPDATED)) {
                let bytes: Vec<u8> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
                // SAFETY: the buffer has room for all words of the batch.
                unsafe { recorder.device.cmd_update_buffer(recorder.raw, self.arguments.raw, 8 * at, &bytes) };
            }
            recorder.barrier(Stages::TRANSFER, readers);
        })?;
        self.uploaded.clone_from(new);
        Ok(())
    }

    /// Each command buffer, with what follows it.
    pub fn pieces(&self) -> impl Iterator<Item = (Option<vk::CommandBuffer>, Break)> {
        self.recorded.iter().zip(&self.plan.pieces).map(|(&(_, raw), &(_, then))| (raw, then))
    }
}
