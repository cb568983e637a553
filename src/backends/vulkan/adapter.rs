//! Finding a device, and reading what it has.

use std::ffi::CStr;
use std::sync::LazyLock;

use ash::vk::{self, PhysicalDeviceType as Kind};

use super::limits::Limits;
use crate::error::{Error, ErrorKind, Result, bail, ensure};
use crate::exec::kit::Library;
use crate::lower::Warps;

const LOADER_NAMES: [&str; 4] = ["libvulkan.so.1", "libvulkan.so", "vulkan-1.dll", "libvulkan.1.dylib"];
const ADVICE: &str = "install the Vulkan loader and a driver, such as libvulkan1 and mesa-vulkan-drivers";
const LOST: &str = "the device was lost, as when a watchdog resets it; open it again with a smaller `slice=OPERATIONS`";

pub(super) fn failed(call: &str, status: vk::Result) -> Error {
    let is_full = matches!(status, vk::Result::ERROR_OUT_OF_HOST_MEMORY | vk::Result::ERROR_OUT_OF_DEVICE_MEMORY);
    let cause = if status == vk::Result::ERROR_DEVICE_LOST { LOST.into() } else { format!("{call}: VK_{status:?}") };
    Error::new(if is_full { ErrorKind::OutOfMemory } else { ErrorKind::Device }, cause)
}

/// Calls a function of Vulkan, and makes an error of its status.
macro_rules! checked {
    ($owner:expr, $function:ident $arguments:tt) => {
        $owner.$function $arguments.map_err(|status| $crate::backends::vulkan::adapter::failed(stringify!($function), status))
    };
}
pub(super) use checked;

/// With its devices: GPUs with memory of their own first, and CPUs last. Drivers do not survive being unloaded, so it stays.
type Loaded = (ash::Instance, Vec<vk::PhysicalDevice>, Library);

// SAFETY: it is the system's loader, and each structure outlives the call that it is given to.
pub(super) static INSTANCE: LazyLock<Result<Loaded>> = LazyLock::new(|| unsafe {
    let library = Library::open(LOADER_NAMES, ADVICE)?;
    let functions = ash::StaticFn { get_instance_proc_addr: library.symbol("vkGetInstanceProcAddr")? };
    let application = vk::ApplicationInfo::default().engine_name(c"uopc").api_version(vk::API_VERSION_1_3);
    let request = vk::InstanceCreateInfo::default().application_info(&application);
    let instance = checked!(ash::Entry::from_static_fn(functions), create_instance(&request, None));
    let instance = instance.map_err(|error| error.context(format!("there is no Vulkan driver; {ADVICE}")))?;
    let mut devices = instance.enumerate_physical_devices().unwrap_or_default();
    let kind = |device| instance.get_physical_device_properties(device).device_type;
    devices.sort_by_key(|&device| (kind(device) == Kind::CPU, kind(device) != Kind::DISCRETE_GPU));
    Ok((instance, devices, library))
});

/// A device that is not open yet.
pub(super) struct Adapter {
    pub instance: &'static ash::Instance,
    pub raw: vk::PhysicalDevice,
    /// The device and its driver.
    pub name: String,
    pub properties: vk::PhysicalDeviceProperties,
    pub limits: Limits,
    /// A pipeline can ask for full subgroups of the size of a warp.
    pub sizes_subgroups: bool,
}

impl Adapter {
    pub fn find(position: usize) -> Result<Self> {
        let (instance, devices, _) = INSTANCE.as_ref().map_err(Clone::clone)?;
        let Some(&raw) = devices.get(position) else { bail!(Device, "Vulkan has {} devices here", devices.len()) };
        // SAFETY: the device is the instance's, and is asked only for structures that it knows.
        unsafe { Self::read(instance, raw) }
    }

    #[allow(unsafe_op_in_unsafe_fn)]
    unsafe fn read(instance: &'static ash::Instance, raw: vk::PhysicalDevice) -> Result<Self> {
        let properties = instance.get_physical_device_properties(raw);
        let text = |text: Result<&CStr, _>| text.unwrap_or_default().to_string_lossy().into_owned();
        let device = text(properties.device_name_as_c_str());
        ensure!(properties.api_version >= vk::API_VERSION_1_2, Unsupported, "{device} lacks Vulkan 1.2");
        let extensions = instance.enumerate_device_extension_properties(raw).unwrap_or_default();
        let lists = |name: &CStr| extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name));

        // A structure that the device does not know stays zeros.
        macro_rules! query {
            ($function:ident, $chain:ident; $($name:ident: $part:ident $(if $extension:expr)?),*) => {
                $(let mut $name = vk::$part::default();
                if true $(&& lists($extension))? { instance.$function(raw, &mut vk::$chain::default().push_next(&mut $name)) })*
            };
        }
        query!(get_physical_device_properties2, PhysicalDeviceProperties2;
            general: PhysicalDeviceVulkan11Properties, floats: PhysicalDeviceVulkan12Properties,
            sizes: PhysicalDeviceSubgroupSizeControlProperties if ash::ext::subgroup_size_control::NAME,
            nvidia: PhysicalDeviceShaderSMBuiltinsPropertiesNV if ash::nv::shader_sm_builtins::NAME,
            amd: PhysicalDeviceShaderCoreProperties2AMD if ash::amd::shader_core_properties2::NAME);
        query!(get_physical_device_features2, PhysicalDeviceFeatures2;
            v11: PhysicalDeviceVulkan11Features, v12: PhysicalDeviceVulkan12Features,
            sizing: PhysicalDeviceSubgroupSizeControlFeatures if ash::ext::subgroup_size_control::NAME);
        let v10 = instance.get_physical_device_features(raw);
        let needed = v10.shader_int64 & v12.buffer_device_address & v12.vulkan_memory_model == vk::TRUE;
        ensure!(needed, Unsupported, "{device} lacks shaderInt64, bufferDeviceAddress or vulkanMemoryModel");
        let (warp, kind) = (Warps::ITEMS as u32, properties.device_type);
        let least = if sizes.min_subgroup_size > 0 { sizes.min_subgroup_size } else { general.subgroup_size };
        let sizes_subgroups = sizing.subgroup_size_control & sizing.compute_full_subgroups == vk::TRUE
            && sizes.required_subgroup_size_stages.contains(vk::ShaderStageFlags::COMPUTE)
            && (least..=sizes.max_subgroup_size).contains(&warp);
        let shuffles = general.subgroup_supported_operations.contains(vk::SubgroupFeatureFlags::SHUFFLE);
        let is_nvidia = u32::from(floats.driver_id == vk::DriverId::NVIDIA_PROPRIETARY);
        let keeps = |single: u32, double: u32| single & (double | !v10.shader_float64);
        let narrow = v10.shader_int16 & v12.shader_int8;
        let subnormals = keeps(floats.shader_denorm_preserve_float32, floats.shader_denorm_preserve_float64);
        let rounds_halves = floats.shader_rounding_mode_rte_float16 & floats.shader_denorm_preserve_float16;
        let specials = floats.shader_signed_zero_inf_nan_preserve_float32;
        let features = [
            ("doubles", v10.shader_float64),
            ("bytes", v11.storage_buffer16_bit_access & v12.storage_buffer8_bit_access & narrow),
            ("halves", v12.shader_float16 & rounds_halves & floats.shader_signed_zero_inf_nan_preserve_float16),
            ("atomics", v12.shader_buffer_int64_atomics),
            ("warps", u32::from(shuffles && (sizes_subgroups || least >= warp)) & v12.shader_subgroup_extended_types),
            // The shape that kernels use, 16 by 8 by 16, is NVIDIA's.
            ("matrices", is_nvidia & u32::from(lists(ash::khr::cooperative_matrix::NAME))),
            // Vulkan promises neither. GPUs have a fused instruction, and drivers for CPUs take it apart.
            ("fma", (kind != Kind::CPU).into()),
            ("exp2", is_nvidia),
            // NVIDIA's driver does not report the mode, but honours it in all but `Fma`.
            ("subnormals", subnormals | is_nvidia),
            ("tiny", subnormals),
            ("nearest", keeps(floats.shader_rounding_mode_rte_float32, floats.shader_rounding_mode_rte_float64)),
            ("specials", keeps(specials, floats.shader_signed_zero_inf_nan_preserve_float64)),
        ];
        let (most, counted) = (properties.limits, nvidia.shader_sm_count.max(amd.active_compute_unit_count));
        let limits = Limits {
            items: most.max_compute_work_group_invocations.min(most.max_compute_work_group_size[0]).min(1024).into(),
            shared_bytes: most.max_compute_shared_memory_size.into(),
            multiprocessors: if counted > 0 { counted.into() } else { Limits::generic().multiprocessors },
            largest_buffer: general.max_memory_allocation_size.min(1 << 40),
            // Watchdogs fire after two seconds. This is half a second at 1 TFLOP/s, or at 30 GFLOP/s.
            slice: if kind == Kind::DISCRETE_GPU { 1 << 39 } else { 1 << 34 },
            is_cpu: kind == Kind::CPU,
            counts_passes: floats.driver_id == vk::DriverId::MESA_LLVMPIPE && properties.driver_version >> 22 < 26,
            features: features.into_iter().filter(|feature| feature.1 == vk::TRUE).map(|feature| feature.0).collect(),
        };
        let name = format!("{device}, {} {}", text(floats.driver_name_as_c_str()), text(floats.driver_info_as_c_str()));
        Ok(Self { instance, raw, name, properties, limits, sizes_subgroups })
    }
}
