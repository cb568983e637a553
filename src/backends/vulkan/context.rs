//! An open device: its queues, and its buffers by their addresses.

use std::collections::BTreeMap;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Mutex};

use ash::vk;

use super::adapter::{Adapter, failed};
use super::limits::Feature;
use crate::error::{Result, bail, ensure};
use crate::exec::Memory;
use crate::exec::kit::lock;

/// A byte of a buffer.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Place {
    pub buffer: vk::Buffer,
    pub offset: u64,
    /// A new buffer may get both the handle and the address of one that was freed.
    serial: u64,
}

pub(super) struct Context {
    pub adapter: Adapter,
    pub device: ash::Device,
    /// Every kernel is given only the address of its arguments.
    pub layout: vk::PipelineLayout,
    /// Each with its family: one for kernels, and then one for transfers if the device has an engine for those.
    pub queues: Vec<(u32, Mutex<vk::Queue>)>,
    pub has_timestamps: bool,
    buffers: Mutex<BTreeMap<u64, Place>>,
    allocations: AtomicU64,
}

impl Context {
    pub fn open(adapter: Adapter) -> Result<Arc<Self>> {
        let (instance, has) = (&adapter.loader.instance, |feature| adapter.limits.has(feature));
        // SAFETY: the device is the instance's.
        let all = unsafe { instance.get_physical_device_queue_family_properties(adapter.raw) };
        let family = |fits: fn(vk::QueueFlags) -> bool| all.iter().position(|family| fits(family.queue_flags));
        let Some(compute) = family(|flags| flags.contains(vk::QueueFlags::COMPUTE)) else {
            bail!(Unsupported, "{} has no queue for kernels", adapter.name)
        };
        let transfer = family(|flags| flags & !vk::QueueFlags::SPARSE_BINDING == vk::QueueFlags::TRANSFER);
        let families: Vec<u32> = [compute].into_iter().chain(transfer).map(|family| family as u32).collect();
        let one_of = |&family| vk::DeviceQueueCreateInfo::default().queue_family_index(family).queue_priorities(&[1.0]);
        let queues: Vec<_> = families.iter().map(one_of).collect();

        let v10 = vk::PhysicalDeviceFeatures::default().shader_int64(true);
        let v10 = v10.shader_float64(has(Feature::Doubles)).shader_int16(has(Feature::Bytes));
        let mut v11 = vk::PhysicalDeviceVulkan11Features::default().storage_buffer16_bit_access(has(Feature::Bytes));
        let mut v12 = vk::PhysicalDeviceVulkan12Features::default()
            .buffer_device_address(true)
            .vulkan_memory_model(true)
            .timeline_semaphore(true)
            .host_query_reset(true)
            .shader_int8(has(Feature::Bytes))
            .storage_buffer8_bit_access(has(Feature::Bytes))
            .shader_float16(has(Feature::Halves))
            .shader_buffer_int64_atomics(has(Feature::Atomics))
            .shader_subgroup_extended_types(has(Feature::Warps));
        let mut sizing = vk::PhysicalDeviceSubgroupSizeControlFeatures::default()
            .subgroup_size_control(true)
            .compute_full_subgroups(true);
        let request = vk::DeviceCreateInfo::default().queue_create_infos(&queues).enabled_features(&v10);
        let (mut request, mut extensions) = (request.push_next(&mut v11).push_next(&mut v12), Vec::new());
        if adapter.asks_for_warps {
            extensions.push(ash::ext::subgroup_size_control::NAME.as_ptr());
            request = request.push_next(&mut sizing);
        }
        // SAFETY: the device has all that is asked for, and the structures outlive the calls.
        unsafe {
            let created = instance.create_device(adapter.raw, &request.enabled_extension_names(&extensions), None);
            let (device, has_timestamps) =
                (created.map_err(failed("vkCreateDevice"))?, all[compute].timestamp_valid_bits > 0);
            let queues = families.iter().map(|&family| (family, device.get_device_queue(family, 0).into())).collect();
            let (layout, buffers, allocations) = Default::default();
            let mut this = Self { adapter, device, layout, queues, has_timestamps, buffers, allocations };
            let address = [vk::PushConstantRange::default().stage_flags(vk::ShaderStageFlags::COMPUTE).size(8)];
            let layout = vk::PipelineLayoutCreateInfo::default().push_constant_ranges(&address);
            this.layout =
                this.device.create_pipeline_layout(&layout, None).map_err(failed("vkCreatePipelineLayout"))?;
            Ok(Arc::new(this))
        }
    }

    /// The place of an address that a live [`Buffer`] holds.
    pub fn place(&self, address: u64) -> Option<Place> {
        let buffers = lock(&self.buffers);
        buffers.range(..=address).next_back().map(|(start, &first)| Place { offset: address - start, ..first })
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

/// A buffer with memory of its own.
pub(super) struct Buffer {
    pub raw: vk::Buffer,
    memory: vk::DeviceMemory,
    address: u64,
    bytes: usize,
    mapped: usize,
    context: Arc<Context>,
}

impl Buffer {
    /// In the device's memory, or else in the host's, where it is mapped.
    pub fn new(context: &Arc<Context>, bytes: usize, is_on_host: bool) -> Result<Self> {
        use vk::{BufferUsageFlags as Usage, MemoryPropertyFlags as Kind};
        let (device, adapter, (raw, memory, address, mapped)) = (&context.device, &context.adapter, Default::default());
        let most = adapter.limits.largest_buffer;
        ensure!(bytes as u64 <= most, OutOfMemory, "cannot allocate {bytes} bytes: the most in one piece is {most}");
        let mut this = Self { raw, memory, address, bytes, mapped, context: context.clone() };
        let families: Vec<u32> = context.queues.iter().map(|queue| queue.0).collect();
        let usage = Usage::STORAGE_BUFFER | Usage::SHADER_DEVICE_ADDRESS | Usage::INDIRECT_BUFFER;
        // A device with no narrow integers reads whole words.
        let request = vk::BufferCreateInfo::default()
            .size((bytes as u64).next_multiple_of(4))
            .usage(usage | Usage::TRANSFER_SRC | Usage::TRANSFER_DST)
            .sharing_mode(if families.len() > 1 { vk::SharingMode::CONCURRENT } else { vk::SharingMode::EXCLUSIVE })
            .queue_family_indices(&families);
        let visible = Kind::HOST_VISIBLE | Kind::HOST_COHERENT;
        let wanted = if is_on_host { [visible | Kind::HOST_CACHED, visible] } else { [Kind::DEVICE_LOCAL; 2] };
        // SAFETY: the handles are this one's own, and the host writes only the bytes that it has mapped.
        unsafe {
            this.raw = device.create_buffer(&request, None).map_err(failed("vkCreateBuffer"))?;
            let needs = device.get_buffer_memory_requirements(this.raw);
            let types = adapter.loader.instance.get_physical_device_memory_properties(adapter.raw).memory_types;
            let fits = |at: u32, kind| {
                needs.memory_type_bits >> at & 1 == 1 && types[at as usize].property_flags.contains(kind)
            };
            let Some(kind) = wanted.into_iter().find_map(|kind| (0..32).find(|&at| fits(at, kind))) else {
                bail!(Device, "{} has no memory that is {:?}", adapter.name, wanted[1])
            };
            let mut flags = vk::MemoryAllocateFlagsInfo::default().flags(vk::MemoryAllocateFlags::DEVICE_ADDRESS);
            let request = vk::MemoryAllocateInfo::default().allocation_size(needs.size).memory_type_index(kind);
            let allocated = device.allocate_memory(&request.push_next(&mut flags), None);
            this.memory = allocated.map_err(failed(&format!("cannot allocate {bytes} bytes: vkAllocateMemory")))?;
            device.bind_buffer_memory(this.raw, this.memory, 0).map_err(failed("vkBindBufferMemory"))?;
            if is_on_host {
                let mapped = device.map_memory(this.memory, 0, vk::WHOLE_SIZE, vk::MemoryMapFlags::empty());
                this.mapped = mapped.map_err(failed("vkMapMemory"))? as usize;
                (this.mapped as *mut u8).write_bytes(0, bytes);
            }
            this.address = device.get_buffer_device_address(&vk::BufferDeviceAddressInfo::default().buffer(this.raw));
        }
        let first = Place { buffer: this.raw, offset: 0, serial: context.allocations.fetch_add(1, Relaxed) };
        lock(&context.buffers).insert(this.address, first);
        Ok(this)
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
        lock(&self.context.buffers).remove(&self.address);
        // SAFETY: memory is dropped only when no replay uses it.
        unsafe {
            self.context.device.destroy_buffer(self.raw, None);
            self.context.device.free_memory(self.memory, None);
        }
    }
}
