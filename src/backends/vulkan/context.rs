//! An open device: its queues, and the objects that are made on it.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::{Arc, Mutex};

use ash::vk::{self, BufferUsageFlags as Usage, MemoryPropertyFlags as Kind};

use super::adapter::{Adapter, checked};
use crate::error::{Result, bail, ensure};
use crate::exec::Memory;
use crate::exec::kit::lock;

pub(super) struct Context {
    pub adapter: Adapter,
    pub device: ash::Device,
    /// Every kernel is given only the address of its arguments.
    pub layout: vk::PipelineLayout,
    /// Each with its family: one for kernels, and then one for transfers if the device has an engine for those.
    pub queues: Vec<(u32, Mutex<vk::Queue>)>,
    pub is_timed: bool,
    /// By their addresses.
    pub buffers: Mutex<BTreeMap<u64, vk::Buffer>>,
}

impl Context {
    pub fn open(adapter: Adapter) -> Result<Arc<Self>> {
        let has = |feature| adapter.limits.has(feature);
        // SAFETY: the device is the instance's.
        let all = unsafe { adapter.instance.get_physical_device_queue_family_properties(adapter.raw) };
        let family = |fits: fn(vk::QueueFlags) -> bool| all.iter().position(|family| fits(family.queue_flags));
        let compute = family(|flags| flags.contains(vk::QueueFlags::COMPUTE));
        let Some(compute) = compute else { bail!(Unsupported, "{} has no queue for kernels", adapter.name) };
        let transfer = family(|flags| flags & !vk::QueueFlags::SPARSE_BINDING == vk::QueueFlags::TRANSFER);
        let families: Vec<u32> = [compute].into_iter().chain(transfer).map(|family| family as u32).collect();
        let one_of = |&family| vk::DeviceQueueCreateInfo::default().queue_family_index(family).queue_priorities(&[1.0]);
        let (queues, is_timed) = (Vec::from_iter(families.iter().map(one_of)), all[compute].timestamp_valid_bits > 0);

        let v10 = vk::PhysicalDeviceFeatures::default().shader_int64(true);
        let v10 = v10.shader_float64(has("doubles")).shader_int16(has("bytes"));
        let mut v11 = vk::PhysicalDeviceVulkan11Features::default().storage_buffer16_bit_access(has("bytes"));
        let mut v12 = vk::PhysicalDeviceVulkan12Features::default().buffer_device_address(true);
        v12 = v12.vulkan_memory_model(true).timeline_semaphore(true).host_query_reset(true);
        v12 = v12.shader_int8(has("bytes")).storage_buffer8_bit_access(has("bytes")).shader_float16(has("halves"));
        v12 = v12.shader_buffer_int64_atomics(has("atomics")).shader_subgroup_extended_types(has("warps"));
        let sizing = vk::PhysicalDeviceSubgroupSizeControlFeatures::default().subgroup_size_control(true);
        let matrices = &mut vk::PhysicalDeviceCooperativeMatrixFeaturesKHR::default().cooperative_matrix(true);
        let (sizing, mut extensions) = (&mut sizing.compute_full_subgroups(true), Vec::new());
        let mut request = vk::DeviceCreateInfo::default().push_next(&mut v11).push_next(&mut v12);
        if adapter.sizes_subgroups {
            extensions.push(ash::ext::subgroup_size_control::NAME.as_ptr());
            request = request.push_next(sizing);
        }
        if has("matrices") {
            extensions.push(ash::khr::cooperative_matrix::NAME.as_ptr());
            request = request.push_next(matrices);
        }
        let request = request.enabled_features(&v10).queue_create_infos(&queues).enabled_extension_names(&extensions);
        let address = [vk::PushConstantRange::default().stage_flags(vk::ShaderStageFlags::COMPUTE).size(8)];
        let arguments = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&address);
        // SAFETY: the device has all that is asked for, and the structures outlive the calls.
        unsafe {
            let device = checked!(adapter.instance, create_device(adapter.raw, &request, None))?;
            let layout = checked!(device, create_pipeline_layout(&arguments, None));
            let layout = layout.inspect_err(|_| device.destroy_device(None))?;
            let queues = families.iter().map(|&family| (family, device.get_device_queue(family, 0).into())).collect();
            Ok(Arc::new(Self { adapter, device, layout, queues, is_timed, buffers: Mutex::default() }))
        }
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: all that was made on the device has held the context, and is gone.
        unsafe {
            self.device.destroy_pipeline_layout(self.layout, None);
            self.device.destroy_device(None);
        }
    }
}

/// An object of a device, and what destroys it. Whoever owns it drops it only when no command uses it.
pub(super) struct Owned<T: Copy> {
    pub raw: T,
    pub context: Arc<Context>,
    pub destroy: unsafe fn(&ash::Device, T, Option<&vk::AllocationCallbacks>),
}

/// Makes an [`Owned`] by the first function of the device, from its request.
macro_rules! owned {
    ($context:expr, $create:ident($request:expr), $destroy:ident) => {{
        let (context, destroy) = ($context.clone(), ash::Device::$destroy);
        checked!($context.device, $create(&$request, None)).map(|raw| Owned { raw, context, destroy })
    }};
}
pub(super) use owned;

impl<T: Copy> Drop for Owned<T> {
    fn drop(&mut self) {
        // SAFETY: it was made on this device, and is not in use.
        unsafe { (self.destroy)(&self.context.device, self.raw, None) };
    }
}

/// A buffer with memory of its own.
pub(super) struct Buffer {
    pub buffer: Owned<vk::Buffer>,
    memory: Owned<vk::DeviceMemory>,
    address: u64,
    bytes: usize,
    pub mapped: usize,
}

impl Buffer {
    /// In the device's memory, or else in the host's, where it is mapped.
    pub fn new(context: &Arc<Context>, bytes: usize, is_on_host: bool) -> Result<Self> {
        let (Context { device, adapter, .. }, most) = (&**context, context.adapter.limits.largest_buffer);
        ensure!(bytes as u64 <= most, OutOfMemory, "cannot allocate {bytes} bytes: the most in one piece is {most}");
        let families: Vec<u32> = context.queues.iter().map(|queue| queue.0).collect();
        let sharing = if families.len() > 1 { vk::SharingMode::CONCURRENT } else { vk::SharingMode::EXCLUSIVE };
        let request = vk::BufferCreateInfo::default().sharing_mode(sharing).queue_family_indices(&families);
        let usage = Usage::SHADER_DEVICE_ADDRESS | Usage::INDIRECT_BUFFER | Usage::TRANSFER_SRC | Usage::TRANSFER_DST;
        // A device with no narrow integers reads whole words.
        let request = request.size((bytes as u64).next_multiple_of(4)).usage(usage | Usage::STORAGE_BUFFER);
        let visible = Kind::HOST_VISIBLE | Kind::HOST_COHERENT;
        let wanted = if is_on_host { [visible | Kind::HOST_CACHED, visible] } else { [Kind::DEVICE_LOCAL; 2] };
        // SAFETY: the handles are this one's own, and the host writes only the bytes that it has mapped.
        unsafe {
            let (buffer, mut mapped) = (owned!(context, create_buffer(request), destroy_buffer)?, 0);
            let needs = device.get_buffer_memory_requirements(buffer.raw);
            let all = adapter.instance.get_physical_device_memory_properties(adapter.raw).memory_types;
            let usable = (0..32).filter(|at| needs.memory_type_bits >> at & 1 == 1);
            let kind = wanted.iter().find_map(|&own| usable.clone().find(|&at| all[at].property_flags.contains(own)));
            let Some(kind) = kind else { bail!(Device, "{} has no memory that is {:?}", adapter.name, wanted[1]) };
            let mut flags = vk::MemoryAllocateFlagsInfo::default().flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
            let request = vk::MemoryAllocateInfo::default().allocation_size(needs.size).memory_type_index(kind as u32);
            let memory = owned!(context, allocate_memory(request.push_next(&mut flags)), free_memory);
            let memory = memory.map_err(|error| error.context(format!("cannot allocate {bytes} bytes")))?;
            checked!(device, bind_buffer_memory(buffer.raw, memory.raw, 0))?;
            if is_on_host {
                mapped = checked!(device, map_memory(memory.raw, 0, vk::WHOLE_SIZE, Default::default()))? as usize;
                (mapped as *mut u8).write_bytes(0, bytes);
            }
            let address = device.get_buffer_device_address(&vk::BufferDeviceAddressInfo::default().buffer(buffer.raw));
            lock(&context.buffers).insert(address, buffer.raw);
            Ok(Self { buffer, memory, address, bytes, mapped })
        }
    }
}

// SAFETY: it owns the memory.
unsafe impl Memory for Buffer {
    fn handle(&self) -> u64 {
        self.address
    }

    fn bytes(&self) -> usize {
        self.bytes
    }

    fn host(&self) -> Option<NonNull<u8>> {
        NonNull::new(self.mapped as *mut u8)
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        lock(&self.memory.context.buffers).remove(&self.address);
    }
}
