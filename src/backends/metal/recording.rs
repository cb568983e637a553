//! An indirect command buffer, and what it takes to change and to execute it.
#![allow(unsafe_code)]

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ops::Range;

use super::api::{Object, Owned};
use super::driver::{Buffer, Loaded};
use super::queue::MetalQueue;
use super::render::DIRECT_BUFFERS;
use crate::error::{Result, bail, ensure};
use crate::exec::Memory;

/// The first family whose GPUs find an indirect command's pipeline by themselves.
const FAMILY_OF_THE_M3: u64 = 9;

struct Launch<'a> {
    kernel: &'a Loaded,
    /// Each with whether it is written.
    buffers: Vec<(Object, bool)>,
    /// Where its variables and further buffers lie.
    rest_offset: usize,
}

/// What an encoder must be told of a range of commands.
struct Uses {
    read: Vec<Object>,
    written: Vec<Object>,
    pipelines: BTreeSet<Object>,
}

pub(super) struct Recording<'a> {
    queue: &'a MetalQueue,
    indirect: Owned,
    rest: Buffer,
    launches: BTreeMap<usize, Launch<'a>>,
    /// By the range's first command, until a buffer changes.
    uses: HashMap<usize, Uses>,
}

impl<'a> Recording<'a> {
    pub fn symbol(name: &str) -> Option<u64> {
        Some(match name {
            "new_recording" => Self::create as *const (),
            "release_recording" => Self::release as *const (),
            "set_kernel" => Self::set_kernel as *const (),
            "set_buffer" => Self::set_buffer as *const (),
            "set_variable" => Self::set_variable as *const (),
            "set_sizes" => Self::set_sizes as *const (),
            "execute" => Self::execute as *const (),
            _ => return None,
        } as u64)
    }

    extern "C" fn create(queue: &'a MetalQueue, _: u64, commands: usize, rest_bytes: usize, result: &mut u64) -> i32 {
        let api = &queue.api;
        let create = || {
            let indirect = api.new_indirect_buffer(commands, DIRECT_BUFFERS + 1);
            let (indirect, rest) =
                (Owned::new(api, "newIndirectCommandBuffer", indirect)?, Buffer::new(api, rest_bytes)?);
            Ok(Box::new(Self { queue, indirect, rest, launches: BTreeMap::new(), uses: HashMap::new() }))
        };
        queue.status(create().map(|recording| *result = Box::into_raw(recording) as u64))
    }

    extern "C" fn release(self: Box<Self>) {}

    /// The GPU reads the commands and the variables as it runs them, so earlier replays must have finished.
    fn change(&mut self, change: impl FnOnce(&mut Self) -> Result<()>) -> i32 {
        self.queue.status(self.queue.catch_up().and_then(|()| change(self)))
    }

    fn launch(&mut self, command: usize) -> Result<&mut Launch<'a>> {
        let Some(launch) = self.launches.get_mut(&command) else { bail!(Invalid, "command {command} has no kernel") };
        Ok(launch)
    }

    /// Writes the argument of this number, which has no slot.
    fn write_rest(&mut self, command: usize, number: usize, value: u64) -> Result<()> {
        let launch = self.launch(command)?;
        let at = launch.rest_offset + 8 * (number - launch.buffers.len().min(DIRECT_BUFFERS));
        let Some(start) = self.rest.host().filter(|_| at + 8 <= self.rest.bytes()) else {
            bail!(Invalid, "command {command} has no argument {number}")
        };
        // SAFETY: the word is inside the buffer, which the GPU is not reading.
        unsafe { start.add(at).cast().write_unaligned(value) };
        Ok(())
    }

    extern "C" fn set_kernel(
        &mut self,
        command: usize,
        kernel: &'a Loaded,
        buffers: usize,
        variables: usize,
        rest_offset: usize,
    ) -> i32 {
        self.change(|this| {
            let (direct, has_rest) = (buffers.min(DIRECT_BUFFERS), buffers > DIRECT_BUFFERS || variables > 0);
            if let Some(slot) = kernel.slots.iter().find(|&&slot| slot as usize >= direct + usize::from(has_rest)) {
                bail!(Invalid, "kernel {:?} uses buffer {slot}, which its call does not fill", kernel.name);
            }
            let (api, indirect) = (&this.queue.api, this.indirect.object);
            // SAFETY: the objects are live, and the rules number the commands and lay out the rest.
            unsafe {
                api.record_pipeline(indirect, command, kernel.pipeline.object);
                api.record_barrier(indirect, command);
                if has_rest {
                    api.record_buffer(indirect, command, this.rest.handle(), rest_offset, direct);
                }
            }
            this.launches.insert(command, Launch { kernel, buffers: vec![(0, false); buffers], rest_offset });
            Ok(())
        })
    }

    /// The buffer must be live for as long as it is set.
    unsafe extern "C" fn set_buffer(
        &mut self,
        command: usize,
        number: usize,
        buffer: Object,
        offset: usize,
        writes: u64,
    ) -> i32 {
        self.change(|this| {
            this.launch(command)?.buffers[number] = (buffer, writes != 0);
            this.uses.clear();
            let api = &this.queue.api;
            if number >= DIRECT_BUFFERS {
                // SAFETY: the caller vouches for the buffer.
                return this.write_rest(command, number, unsafe { api.gpu_address(buffer) } + offset as u64);
            }
            ensure!(offset >> 32 == 0, Limit, "an indirect command cannot reach a view that starts past 4 GiB");
            // SAFETY: as above.
            unsafe { api.record_buffer(this.indirect.object, command, buffer, offset, number) };
            Ok(())
        })
    }

    extern "C" fn set_variable(&mut self, command: usize, number: usize, value: u64) -> i32 {
        self.change(|this| this.write_rest(command, number, value))
    }

    extern "C" fn set_sizes(&mut self, command: usize, gx: i64, gy: i64, gz: i64, ix: i64, iy: i64, iz: i64) -> i32 {
        let [groups, items] = [[gx, gy, gz], [ix, iy, iz]].map(|sizes| sizes.map(|size| size.max(0) as usize));
        self.change(|this| {
            let Loaded { name, most_items, .. } = this.launch(command)?.kernel;
            let fits = items.into_iter().fold(1, usize::saturating_mul) as u64 <= *most_items
                && (0..3).all(|axis| groups[axis].saturating_mul(items[axis]) >> 32 == 0);
            ensure!(
                fits,
                Limit,
                "kernel {name:?} cannot have {groups:?} groups of {items:?}; a group has at most {most_items}"
            );
            // SAFETY: the object is live, and the rules number the commands.
            unsafe { this.queue.api.record_dispatch(this.indirect.object, command, groups, items) };
            Ok(())
        })
    }

    fn uses_of(&self, commands: Range<usize>) -> Uses {
        let (mut buffers, mut pipelines) = (BTreeMap::from([(self.rest.handle(), false)]), BTreeSet::new());
        for (_, launch) in self.launches.range(commands) {
            launch.buffers.iter().for_each(|&(buffer, writes)| *buffers.entry(buffer).or_default() |= writes);
            pipelines.insert(launch.kernel.pipeline.object);
        }
        let only = |wanted: bool| buffers.iter().filter(|buffer| *buffer.1 == wanted).map(|buffer| *buffer.0).collect();
        Uses { read: only(false), written: only(true), pipelines }
    }

    /// Every buffer and size of these commands must have been set.
    unsafe extern "C" fn execute(&mut self, first: usize, count: usize) -> i32 {
        if !self.uses.contains_key(&first) {
            self.uses.insert(first, self.uses_of(first..first + count));
        }
        let (queue, api, uses) = (self.queue, &self.queue.api, &self.uses[&first]);
        // SAFETY: the queue passes a live command buffer, and the caller vouches for the commands.
        queue.status(queue.encode(|command_buffer| unsafe {
            let encoder = Owned::new(api, "computeCommandEncoder", api.new_compute_encoder(command_buffer))?;
            api.use_resources(encoder.object, &uses.read, false);
            if !uses.written.is_empty() {
                api.use_resources(encoder.object, &uses.written, true);
            }
            // An M1 or M2 faults on a pipeline that only indirect commands name. An empty dispatch makes it resident.
            for &pipeline in uses.pipelines.iter().filter(|_| queue.family < FAMILY_OF_THE_M3) {
                api.set_pipeline(encoder.object, pipeline);
                api.dispatch(encoder.object, [0; 3], [0; 3]);
            }
            api.execute(encoder.object, self.indirect.object, first..first + count);
            api.end_encoding(encoder.object);
            Ok(())
        }))
    }
}
