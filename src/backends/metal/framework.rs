//! Apple's Metal framework. Each function is one message, or the few that fill in a descriptor.
#![allow(unsafe_code)]

use std::ops::Range;
use std::ptr::NonNull;
use std::time::Duration;

use objc2::Message;
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::{AnyObject, ProtocolObject};
use objc2_foundation::{NSError, NSRange, NSString};
use objc2_metal::*;

use super::api::{Api, Object, Pipeline};
use crate::error::{Error, ErrorKind, Result, bail, ensure};

// The system's default device is found only where this is linked.
#[link(name = "CoreGraphics", kind = "framework")]
unsafe extern "C" {}

pub(super) struct Framework(Retained<ProtocolObject<dyn MTLDevice>>);

/// The object must be live, and conform to the protocol.
unsafe fn borrow<'a, P: ?Sized>(object: Object) -> &'a ProtocolObject<P> {
    // SAFETY: the caller vouches for it.
    unsafe { &*(object as *const ProtocolObject<P>) }
}

/// Our threads have no pool of their own, and Metal leaves many of its objects to one.
fn kept<T: Message>(make: impl FnOnce() -> Option<Retained<T>>) -> Option<Object> {
    autoreleasepool(|_| Some(Retained::into_raw(make()?) as Object))
}

/// The indirect command buffer must be live, and have that command.
unsafe fn record(indirect: Object, command: usize, set: impl Fn(&ProtocolObject<dyn MTLIndirectComputeCommand>)) {
    autoreleasepool(|_| {
        // SAFETY: the caller vouches for both.
        set(&*unsafe { borrow::<dyn MTLIndirectCommandBuffer>(indirect).indirectComputeCommandAtIndex(command) })
    });
}

fn size([width, height, depth]: [usize; 3]) -> MTLSize {
    MTLSize { width, height, depth }
}

fn refused(error: Retained<NSError>) -> Error {
    Error::new(ErrorKind::Compile, error.localizedDescription().to_string())
}

impl Framework {
    pub fn open() -> Result<Self> {
        let Some(device) = MTLCreateSystemDefaultDevice() else { bail!(Device, "the system has no Metal device") };
        let is_fit = device.supportsFamily(MTLGPUFamily::Apple7) && device.supportsFamily(MTLGPUFamily::Metal3);
        ensure!(is_fit, Unsupported, "{} is not Apple silicon under macOS 13 or later", device.name());
        Ok(Self(device))
    }

    fn pipeline(&self, source: &str, name: &str) -> Result<Pipeline> {
        let (options, descriptor) = (MTLCompileOptions::new(), MTLComputePipelineDescriptor::new());
        // What replaces it needs macOS 15.
        #[allow(deprecated)]
        options.setFastMathEnabled(false);
        let library =
            self.0.newLibraryWithSource_options_error(&NSString::from_str(source), Some(&options)).map_err(refused)?;
        let Some(function) = library.newFunctionWithName(&NSString::from_str(name)) else {
            bail!(Compile, "the source has no such function")
        };
        descriptor.setComputeFunction(Some(&function));
        descriptor.setSupportIndirectCommandBuffers(true);
        let (wanted, mut reflection) = (MTLPipelineOption::BindingInfo, None);
        let pipeline = self
            .0
            .newComputePipelineStateWithDescriptor_options_reflection_error(&descriptor, wanted, Some(&mut reflection))
            .map_err(refused)?;
        let bindings = reflection.map(|reflection| reflection.bindings().to_vec()).unwrap_or_default();
        let buffers = bindings.iter().filter(|binding| binding.r#type() == MTLBindingType::Buffer && binding.isUsed());
        Ok(Pipeline {
            most_items: pipeline.maxTotalThreadsPerThreadgroup() as u64,
            slots: buffers.map(|binding| binding.index() as u64).collect(),
            object: Retained::into_raw(pipeline) as Object,
        })
    }
}

// Each unsafe function passes on its caller's word for its objects.
#[allow(unsafe_op_in_unsafe_fn)]
impl Api for Framework {
    fn name(&self) -> String {
        self.0.name().to_string()
    }

    fn family(&self) -> u64 {
        7 + [MTLGPUFamily::Apple8, MTLGPUFamily::Apple9]
            .map(|family| u64::from(self.0.supportsFamily(family)))
            .iter()
            .sum::<u64>()
    }

    fn clock(&self) -> Duration {
        let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
        // SAFETY: it only writes the time.
        unsafe { libc::clock_gettime(libc::CLOCK_UPTIME_RAW, &mut time) };
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }

    unsafe fn release(&self, object: Object) {
        autoreleasepool(|_| drop(Retained::from_raw(object as *mut AnyObject)));
    }

    fn new_buffer(&self, bytes: usize) -> Option<Object> {
        let options = MTLResourceOptions::StorageModeShared | MTLResourceOptions::HazardTrackingModeTracked;
        (bytes <= self.0.maxBufferLength()).then(|| kept(|| self.0.newBufferWithLength_options(bytes, options)))?
    }

    unsafe fn contents(&self, buffer: Object) -> NonNull<u8> {
        autoreleasepool(|_| borrow::<dyn MTLBuffer>(buffer).contents().cast())
    }

    unsafe fn gpu_address(&self, buffer: Object) -> u64 {
        borrow::<dyn MTLBuffer>(buffer).gpuAddress()
    }

    fn new_pipeline(&self, source: &str, function: &str) -> Result<Pipeline> {
        autoreleasepool(|_| self.pipeline(source, function))
    }

    fn new_indirect_buffer(&self, commands: usize, slots: usize) -> Option<Object> {
        let (descriptor, options) = (MTLIndirectCommandBufferDescriptor::new(), MTLResourceOptions::StorageModeShared);
        descriptor.setCommandTypes(MTLIndirectCommandType::ConcurrentDispatch);
        descriptor.setInheritBuffers(false);
        descriptor.setInheritPipelineState(false);
        descriptor.setMaxKernelBufferBindCount(slots);
        // SAFETY: any count is allowed; one that is too large gives nothing.
        kept(|| unsafe {
            self.0.newIndirectCommandBufferWithDescriptor_maxCommandCount_options(&descriptor, commands, options)
        })
    }

    unsafe fn record_pipeline(&self, indirect: Object, command: usize, pipeline: Object) {
        record(indirect, command, |command| command.setComputePipelineState(borrow(pipeline)));
    }

    unsafe fn record_buffer(&self, indirect: Object, command: usize, buffer: Object, offset: usize, slot: usize) {
        record(indirect, command, |command| command.setKernelBuffer_offset_atIndex(borrow(buffer), offset, slot));
    }

    unsafe fn record_dispatch(&self, indirect: Object, command: usize, groups: [usize; 3], items: [usize; 3]) {
        record(indirect, command, |command| {
            command.concurrentDispatchThreadgroups_threadsPerThreadgroup(size(groups), size(items));
        });
    }

    unsafe fn record_barrier(&self, indirect: Object, command: usize) {
        record(indirect, command, |command| command.setBarrier());
    }

    fn new_queue(&self, command_buffers: usize) -> Option<Object> {
        kept(|| self.0.newCommandQueueWithMaxCommandBufferCount(command_buffers))
    }

    unsafe fn new_command_buffer(&self, queue: Object) -> Option<Object> {
        kept(|| borrow::<dyn MTLCommandQueue>(queue).commandBuffer())
    }

    unsafe fn commit(&self, command_buffer: Object) {
        autoreleasepool(|_| borrow::<dyn MTLCommandBuffer>(command_buffer).commit());
    }

    unsafe fn has_completed(&self, command_buffer: Object) -> Result<bool> {
        let command_buffer = borrow::<dyn MTLCommandBuffer>(command_buffer);
        let status = command_buffer.status();
        if status == MTLCommandBufferStatus::Error {
            let cause =
                autoreleasepool(|_| command_buffer.error().map(|error| error.localizedDescription().to_string()));
            bail!(Device, "a command buffer failed: {}", cause.unwrap_or_default());
        }
        Ok(status == MTLCommandBufferStatus::Completed)
    }

    unsafe fn times(&self, command_buffer: Object) -> [Duration; 2] {
        let command_buffer = borrow::<dyn MTLCommandBuffer>(command_buffer);
        let seconds = [command_buffer.GPUStartTime(), command_buffer.GPUEndTime()];
        seconds.map(|seconds| Duration::try_from_secs_f64(seconds).unwrap_or_default())
    }

    unsafe fn new_compute_encoder(&self, command_buffer: Object) -> Option<Object> {
        kept(|| borrow::<dyn MTLCommandBuffer>(command_buffer).computeCommandEncoder())
    }

    unsafe fn use_resources(&self, encoder: Object, buffers: &[Object], writes: bool) {
        let usage = if writes { MTLResourceUsage::Read | MTLResourceUsage::Write } else { MTLResourceUsage::Read };
        let resources = NonNull::from(buffers).cast();
        borrow::<dyn MTLComputeCommandEncoder>(encoder).useResources_count_usage(resources, buffers.len(), usage);
    }

    unsafe fn set_pipeline(&self, encoder: Object, pipeline: Object) {
        borrow::<dyn MTLComputeCommandEncoder>(encoder).setComputePipelineState(borrow(pipeline));
    }

    unsafe fn dispatch(&self, encoder: Object, groups: [usize; 3], items: [usize; 3]) {
        borrow::<dyn MTLComputeCommandEncoder>(encoder)
            .dispatchThreadgroups_threadsPerThreadgroup(size(groups), size(items));
    }

    unsafe fn execute(&self, encoder: Object, indirect: Object, commands: Range<usize>) {
        let range = NSRange::new(commands.start, commands.len());
        borrow::<dyn MTLComputeCommandEncoder>(encoder).executeCommandsInBuffer_withRange(borrow(indirect), range);
    }

    unsafe fn new_blit_encoder(&self, command_buffer: Object) -> Option<Object> {
        kept(|| borrow::<dyn MTLCommandBuffer>(command_buffer).blitCommandEncoder())
    }

    unsafe fn copy(&self, encoder: Object, to: (Object, usize), from: (Object, usize), bytes: usize) {
        borrow::<dyn MTLBlitCommandEncoder>(encoder).copyFromBuffer_sourceOffset_toBuffer_destinationOffset_size(
            borrow(from.0),
            from.1,
            borrow(to.0),
            to.1,
            bytes,
        );
    }

    unsafe fn end_encoding(&self, encoder: Object) {
        autoreleasepool(|_| borrow::<dyn MTLCommandEncoder>(encoder).endEncoding());
    }
}
