//! The stand-in's answer to each message.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use super::StandIn;
use super::gpu::{self, Buffer, CommandBuffer, Committed, Gpu, Indirect, IndirectCommand, Pass};
use super::shader::Shader;
use crate::backends::metal::api::{Api, Object, Pipeline};
use crate::error::{Result, bail, ensure};
use crate::exec::{Memory, lock};
use crate::models::machine::Running;

struct Queue {
    capacity: usize,
    made: Mutex<Vec<Weak<CommandBuffer>>>,
    committed: Committed,
    _running: Running,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Phase {
    Open,
    Encoding,
    Committed,
}

struct Recorder {
    buffer: Arc<CommandBuffer>,
    queue: Arc<Queue>,
    phase: Mutex<Phase>,
}

impl Recorder {
    fn advance(&self, from: Phase, to: Phase) -> Result<()> {
        let mut phase = lock(&self.phase);
        ensure!(*phase == from, Device, "the command buffer is in phase {phase:?}, not {from:?}");
        *phase = to;
        Ok(())
    }
}

struct Encoder {
    recorder: Arc<Recorder>,
    is_for_blits: bool,
    /// Until encoding has ended.
    pass: Mutex<Option<Pass>>,
}

impl StandIn {
    fn record(
        &self,
        name: &str,
        indirect: Object,
        command: usize,
        set: impl FnOnce(&mut IndirectCommand) -> Result<()>,
    ) {
        self.message(name, || {
            let indirect = self.get::<Indirect>(indirect)?;
            // Beside this and the table of objects, only a pass that has not finished holds it.
            ensure!(Arc::strong_count(&indirect) == 2, Device, "the GPU may be reading the indirect command buffer");
            let mut commands = lock(&indirect.commands);
            let Some(found) = commands.get_mut(command) else { bail!(Device, "there is no command {command}") };
            set(found)?;
            ensure!(found.buffers.keys().all(|&slot| slot < indirect.slots), Device, "the slot is past the last");
            Ok(())
        });
    }

    fn new_encoder(&self, name: &str, command_buffer: Object, is_for_blits: bool) -> Option<Object> {
        self.make(name, || {
            let recorder = self.get::<Recorder>(command_buffer)?;
            recorder.advance(Phase::Open, Phase::Encoding)?;
            Ok(Encoder { recorder, is_for_blits, pass: Mutex::new(Some(Pass::default())) })
        })
    }

    fn encode(&self, name: &str, encoder: Object, add: impl FnOnce(&mut Pass) -> Result<()>) {
        self.message(name, || {
            let encoder = self.get::<Encoder>(encoder)?;
            ensure!(encoder.is_for_blits == (name == "copyFromBuffer"), Device, "the encoder is of the other kind");
            let mut pass = lock(&encoder.pass);
            let Some(pass) = pass.as_mut() else { bail!(Device, "the encoder has ended") };
            add(pass)
        });
    }
}

impl Api for StandIn {
    fn name(&self) -> String {
        format!("a stand-in for an Apple GPU of family {}", self.family)
    }

    fn family(&self) -> u64 {
        self.family
    }

    fn clock(&self) -> Duration {
        gpu::clock()
    }

    unsafe fn release(&self, object: Object) {
        self.message("release", || {
            let is_encoding = self.get::<Encoder>(object).is_ok_and(|encoder| lock(&encoder.pass).is_some());
            let released = lock(&self.objects).remove(&object);
            ensure!(released.is_some() && !is_encoding, Device, "{object:#x} is gone already, or is still encoding");
            Ok(())
        });
    }

    fn new_buffer(&self, bytes: usize) -> Option<Object> {
        let buffer = self.message("newBuffer", || {
            ensure!(bytes > 0, Device, "a buffer cannot be empty");
            Ok(Buffer::new(bytes).ok())
        });
        Some(self.keep(buffer??))
    }

    unsafe fn contents(&self, buffer: Object) -> NonNull<u8> {
        self.message("contents", || self.get::<Buffer>(buffer))
            .and_then(|buffer| buffer.host())
            .unwrap_or(NonNull::dangling())
    }

    unsafe fn gpu_address(&self, buffer: Object) -> u64 {
        self.message("gpuAddress", || self.get::<Buffer>(buffer)).map_or(0, |buffer| buffer.handle())
    }

    fn new_pipeline(&self, source: &str, function: &str) -> Result<Pipeline> {
        ensure!(!self.machine.panel.call_fails("newLibrary"), Compile, "the model was told to fail newLibrary");
        let shader = Shader::new(source, function, self.machine.kernel_of(source.as_bytes())?)?;
        let slots = shader.bindings.iter().map(|binding| binding.slot as u64).collect();
        Ok(Pipeline { most_items: shader.most_items, slots, object: self.keep(shader) })
    }

    fn new_indirect_buffer(&self, commands: usize, slots: usize) -> Option<Object> {
        self.make("newIndirectCommandBuffer", || {
            ensure!(commands > 0 && slots <= 31, Device, "it cannot have {commands} commands of {slots} slots");
            Ok(Indirect { slots, commands: Mutex::new(vec![IndirectCommand::default(); commands]) })
        })
    }

    unsafe fn record_pipeline(&self, indirect: Object, command: usize, pipeline: Object) {
        self.record("setIndirectPipeline", indirect, command, |command| {
            self.get(pipeline).map(|pipeline| command.pipeline = Arc::downgrade(&pipeline))
        });
    }

    unsafe fn record_buffer(&self, indirect: Object, command: usize, buffer: Object, offset: usize, slot: usize) {
        self.record("setKernelBuffer", indirect, command, |command| {
            let buffer = self.get::<Buffer>(buffer)?;
            ensure!(offset < buffer.bytes().min(1 << 32), Device, "the offset {offset} is too large");
            command.buffers.insert(slot, (Arc::downgrade(&buffer), offset));
            Ok(())
        });
    }

    unsafe fn record_dispatch(&self, indirect: Object, command: usize, groups: [usize; 3], items: [usize; 3]) {
        self.record("concurrentDispatchThreadgroups", indirect, command, |command| {
            command.sizes = Some([groups, items]);
            Ok(())
        });
    }

    unsafe fn record_barrier(&self, indirect: Object, command: usize) {
        self.record("setBarrier", indirect, command, |command| {
            command.has_barrier = true;
            Ok(())
        });
    }

    fn new_queue(&self, capacity: usize) -> Option<Object> {
        self.make("newCommandQueue", || {
            let committed = Committed::default();
            let _running = self.machine.start(Gpu { family: self.family, committed: committed.clone() })?;
            Ok(Queue { capacity, made: Mutex::default(), committed, _running })
        })
    }

    unsafe fn new_command_buffer(&self, queue: Object) -> Option<Object> {
        self.make("commandBuffer", || {
            let (queue, buffer) = (self.get::<Queue>(queue)?, Arc::<CommandBuffer>::default());
            let mut made = lock(&queue.made);
            made.retain(|other| other.upgrade().is_some_and(|other| other.outcome.get().is_none()));
            ensure!(made.len() < queue.capacity, Device, "the queue is full, and Metal would block");
            made.push(Arc::downgrade(&buffer));
            drop(made);
            Ok(Recorder { buffer, queue, phase: Mutex::new(Phase::Open) })
        })
    }

    unsafe fn commit(&self, command_buffer: Object) {
        self.message("enqueue", || {
            let recorder = self.get::<Recorder>(command_buffer)?;
            recorder.advance(Phase::Open, Phase::Committed)?;
            lock(&recorder.queue.committed).push_back(recorder.buffer.clone());
            Ok(())
        });
    }

    unsafe fn has_completed(&self, command_buffer: Object) -> Result<bool> {
        let recorder = self.get::<Recorder>(command_buffer)?;
        let outcome = recorder.buffer.outcome.get().cloned();
        let is_over = outcome.is_some() || *lock(&recorder.phase) != Phase::Committed;
        self.misuse.get().filter(|_| is_over).cloned().map_or(Ok(()), Err)?;
        Ok(outcome.transpose()?.is_some())
    }

    unsafe fn times(&self, command_buffer: Object) -> [Duration; 2] {
        let recorder = self.message("GPUStartTime", || self.get::<Recorder>(command_buffer));
        recorder.and_then(|recorder| recorder.buffer.outcome.get()?.clone().ok()).unwrap_or_default()
    }

    unsafe fn new_compute_encoder(&self, command_buffer: Object) -> Option<Object> {
        self.new_encoder("computeCommandEncoder", command_buffer, false)
    }

    unsafe fn use_resources(&self, encoder: Object, buffers: &[Object], writes: bool) {
        self.encode("useResources", encoder, |pass| {
            buffers.iter().try_for_each(|&buffer| self.get(buffer).map(|buffer| pass.declared.push((buffer, writes))))
        });
    }

    unsafe fn set_pipeline(&self, encoder: Object, pipeline: Object) {
        self.encode("setComputePipelineState", encoder, |pass| self.get(pipeline).map(|set| pass.pipeline = Some(set)));
    }

    unsafe fn dispatch(&self, encoder: Object, groups: [usize; 3], _: [usize; 3]) {
        self.encode("dispatchThreadgroups", encoder, |pass| {
            ensure!(pass.pipeline.is_some() && groups.contains(&0), Device, "it has no pipeline, or no buffers");
            pass.dispatched.extend(pass.pipeline.clone());
            Ok(())
        });
    }

    unsafe fn execute(&self, encoder: Object, indirect: Object, commands: Range<usize>) {
        self.encode("executeCommandsInBuffer", encoder, |pass| {
            let indirect = self.get::<Indirect>(indirect)?;
            let fits = commands.end <= lock(&indirect.commands).len() && commands.len() <= 0x4000;
            ensure!(fits, Device, "it cannot execute commands {commands:?}");
            pass.ranges.push((indirect, commands));
            Ok(())
        });
    }

    unsafe fn new_blit_encoder(&self, command_buffer: Object) -> Option<Object> {
        self.new_encoder("blitCommandEncoder", command_buffer, true)
    }

    unsafe fn copy(&self, encoder: Object, to: (Object, usize), from: (Object, usize), bytes: usize) {
        self.encode("copyFromBuffer", encoder, |pass| {
            ensure!((to.1 | from.1 | bytes).is_multiple_of(4), Device, "its offsets and size must be multiples of 4");
            let (target, source) = (self.get::<Buffer>(to.0)?, self.get::<Buffer>(from.0)?);
            pass.copies.push([target.handle() + to.1 as u64, source.handle() + from.1 as u64, bytes as u64]);
            pass.declared.extend([(target, true), (source, false)]);
            Ok(())
        });
    }

    unsafe fn end_encoding(&self, encoder: Object) {
        self.message("endEncoding", || {
            let encoder = self.get::<Encoder>(encoder)?;
            let Some(pass) = lock(&encoder.pass).take() else { bail!(Device, "the encoder has ended") };
            lock(&encoder.recorder.buffer.passes).push(pass);
            encoder.recorder.advance(Phase::Encoding, Phase::Open)
        });
    }
}
