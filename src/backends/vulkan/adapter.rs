//! Finding a device, and reading what it has.

use std::ffi::CStr;
use std::sync::LazyLock;

use ash::vk;

use super::limits::{Feature, Limits};
use crate::error::{Error, Result, bail, ensure};
use crate::exec::kit::{Library, StatusCodes};
use crate::lower::Warps;

const LOADER_NAMES: [&str; 4] = ["libvulkan.so.1", "libvulkan.so", "vulkan-1.dll", "libvulkan.1.dylib"];
const ADVICE: &str = "install the Vulkan loader and a driver, such as libvulkan1 and mesa-vulkan-drivers";

pub(super) struct Statuses;

impl StatusCodes for Statuses {
    const OUT_OF_MEMORY: &[i32] =
        &[vk::Result::ERROR_OUT_OF_HOST_MEMORY.as_raw(), vk::Result::ERROR_OUT_OF_DEVICE_MEMORY.as_raw()];

    fn explain(&self, status: i32) -> String {
        match vk::Result::from_raw(status) {
            vk::Result::ERROR_DEVICE_LOST => "the device was lost, as when a watchdog resets it; drop all that uses \
                it, and open it again with a smaller `slice=OPERATIONS`"
                .into(),
            status => format!("VK_{status:?}"),
        }
    }
}

/// Makes an error of a failed call's status.
pub(super) fn failed(call: &str) -> impl Fn(vk::Result) -> Error {
    move |status| Statuses.error(call, status.as_raw())
}

/// It stays until the process ends, since drivers do not survive being unloaded.
pub(super) struct Loader {
    pub instance: ash::Instance,
    /// GPUs with memory of their own first, and CPUs last.
    devices: Vec<vk::PhysicalDevice>,
    _library: Library,
}

// SAFETY: it is the system's loader, and each structure outlives the call that it is given to.
static LOADER: LazyLock<Result<Loader>> = LazyLock::new(|| unsafe {
    let library = Library::open(LOADER_NAMES, ADVICE)?;
    let functions = ash::StaticFn { get_instance_proc_addr: library.symbol("vkGetInstanceProcAddr")? };
    let application = vk::ApplicationInfo::default().engine_name(c"uopc").api_version(vk::API_VERSION_1_3);
    let request = vk::InstanceCreateInfo::default().application_info(&application);
    let created = ash::Entry::from_static_fn(functions).create_instance(&request, None);
    let instance = created.map_err(failed(&format!("there is no Vulkan driver ({ADVICE}): vkCreateInstance")))?;
    let mut devices = instance.enumerate_physical_devices().unwrap_or_default();
    devices.sort_by_key(|&device| {
        let kind = instance.get_physical_device_properties(device).device_type;
        (kind == vk::PhysicalDeviceType::CPU, kind != vk::PhysicalDeviceType::DISCRETE_GPU)
    });
    Ok(Loader { instance, devices, _library: library })
});

pub(super) fn count() -> usize {
    LOADER.as_ref().map_or(0, |loader| loader.devices.len())
}

/// A device that is not open yet.
pub(super) struct Adapter {
    pub loader: &'static Loader,
    pub raw: vk::PhysicalDevice,
    /// The device and its driver.
    pub name: String,
    pub properties: vk::PhysicalDeviceProperties,
    pub limits: Limits,
    /// Its subgroups have the size of a warp only where a pipeline asks for that.
    pub asks_for_warps: bool,
}

impl Adapter {
    pub fn find(position: usize) -> Result<Self> {
        let loader = LOADER.as_ref().map_err(Clone::clone)?;
        match loader.devices.get(position) {
            // SAFETY: the device is the instance's.
            Some(&raw) => unsafe { Self::read(loader, raw) },
            None if loader.devices.is_empty() => bail!(Device, "there is no Vulkan device; {ADVICE}"),
            None => bail!(Device, "there is no Vulkan device {position}; they are numbered from 0 to {}", count() - 1),
        }
    }

    #[allow(unsafe_op_in_unsafe_fn)]
    unsafe fn read(loader: &'static Loader, raw: vk::PhysicalDevice) -> Result<Self> {
        let (instance, properties) = (&loader.instance, loader.instance.get_physical_device_properties(raw));
        let text = |text: Result<&CStr, _>| text.unwrap_or_default().to_string_lossy().into_owned();
        let device = text(properties.device_name_as_c_str());
        ensure!(properties.api_version >= vk::API_VERSION_1_2, Unsupported, "{device} lacks Vulkan 1.2");
        let extensions = instance.enumerate_device_extension_properties(raw).unwrap_or_default();
        let lists = |name: &CStr| extensions.iter().any(|extension| extension.extension_name_as_c_str() == Ok(name));

        // Each structure is asked for only if the device knows it, and otherwise stays zeros.
        macro_rules! query {
            ($function:ident, $chain:ident, $part:ident, $is_known:expr) => {{
                let mut part = vk::$part::default();
                if $is_known {
                    instance.$function(raw, &mut vk::$chain::default().push_next(&mut part));
                }
                part
            }};
        }
        macro_rules! properties {
            ($($rest:tt)*) => { query!(get_physical_device_properties2, PhysicalDeviceProperties2, $($rest)*) };
        }
        macro_rules! features {
            ($($rest:tt)*) => { query!(get_physical_device_features2, PhysicalDeviceFeatures2, $($rest)*) };
        }
        let sizes_subgroups = lists(ash::ext::subgroup_size_control::NAME);
        let general = properties!(PhysicalDeviceVulkan11Properties, true);
        let floats = properties!(PhysicalDeviceVulkan12Properties, true);
        let sizes = properties!(PhysicalDeviceSubgroupSizeControlProperties, sizes_subgroups);
        let nvidia = properties!(PhysicalDeviceShaderSMBuiltinsPropertiesNV, lists(ash::nv::shader_sm_builtins::NAME));
        let amd = properties!(PhysicalDeviceShaderCoreProperties2AMD, lists(ash::amd::shader_core_properties2::NAME));
        let (v10, v11) = (instance.get_physical_device_features(raw), features!(PhysicalDeviceVulkan11Features, true));
        let v12 = features!(PhysicalDeviceVulkan12Features, true);
        let sizing = features!(PhysicalDeviceSubgroupSizeControlFeatures, sizes_subgroups);

        let needed = [
            ("shaderInt64", v10.shader_int64),
            ("bufferDeviceAddress", v12.buffer_device_address),
            ("vulkanMemoryModel", v12.vulkan_memory_model),
        ];
        needed.iter().try_for_each(|&(feature, has)| {
            ensure!(has == vk::TRUE, Unsupported, "{device} lacks the feature {feature}");
            Ok(())
        })?;

        let (warp, kind) = (Warps::ITEMS as u32, properties.device_type);
        let least_subgroup = if sizes_subgroups { sizes.min_subgroup_size } else { general.subgroup_size };
        let asks_for_warps = sizing.subgroup_size_control & sizing.compute_full_subgroups == vk::TRUE
            && sizes.required_subgroup_size_stages.contains(vk::ShaderStageFlags::COMPUTE)
            && (least_subgroup..=sizes.max_subgroup_size).contains(&warp)
            && least_subgroup < sizes.max_subgroup_size;
        let shuffles = general.subgroup_supported_operations.contains(vk::SubgroupFeatureFlags::SHUFFLE);
        let is_nvidia = floats.driver_id == vk::DriverId::NVIDIA_PROPRIETARY;
        let keeps = |single: u32, double: u32| single & (double | !v10.shader_float64);
        let has = |feature: &Feature| {
            vk::TRUE
                == match feature {
                    Feature::Doubles => v10.shader_float64,
                    Feature::Bytes => {
                        let in_buffers = v11.storage_buffer16_bit_access & v12.storage_buffer8_bit_access;
                        in_buffers & v10.shader_int16 & v12.shader_int8
                    }
                    Feature::Halves => {
                        let rounds = floats.shader_rounding_mode_rte_float16 & floats.shader_denorm_preserve_float16;
                        v12.shader_float16 & rounds & floats.shader_signed_zero_inf_nan_preserve_float16
                    }
                    Feature::Atomics => v12.shader_buffer_int64_atomics,
                    Feature::Warps if shuffles && (asks_for_warps || least_subgroup >= warp) => {
                        v12.shader_subgroup_extended_types
                    }
                    Feature::Warps => vk::FALSE,
                    // Vulkan promises neither. GPUs have a fused instruction, and drivers for CPUs take it apart.
                    Feature::Fma => (kind != vk::PhysicalDeviceType::CPU).into(),
                    Feature::Exp2 => is_nvidia.into(),
                    // NVIDIA's driver honours the mode, but does not report it.
                    Feature::Subnormals if is_nvidia => vk::TRUE,
                    Feature::Subnormals => {
                        keeps(floats.shader_denorm_preserve_float32, floats.shader_denorm_preserve_float64)
                    }
                    Feature::Nearest => {
                        keeps(floats.shader_rounding_mode_rte_float32, floats.shader_rounding_mode_rte_float64)
                    }
                    Feature::Specials => keeps(
                        floats.shader_signed_zero_inf_nan_preserve_float32,
                        floats.shader_signed_zero_inf_nan_preserve_float64,
                    ),
                }
        };
        let (most, counted) = (properties.limits, nvidia.shader_sm_count.max(amd.active_compute_unit_count));
        let limits = Limits {
            items: most.max_compute_work_group_invocations.min(most.max_compute_work_group_size[0]).min(1024).into(),
            shared_bytes: most.max_compute_shared_memory_size.into(),
            multiprocessors: if counted > 0 { counted.into() } else { Limits::generic().multiprocessors },
            largest_buffer: general.max_memory_allocation_size.min(1 << 40),
            // Watchdogs fire after two seconds. This is half a second at 1 TFLOP/s, or at 30 GFLOP/s.
            slice: match kind {
                vk::PhysicalDeviceType::CPU => u64::MAX,
                vk::PhysicalDeviceType::DISCRETE_GPU => 1 << 39,
                _ => 1 << 34,
            },
            features: Feature::ALL.into_iter().filter(has).collect(),
        };
        let name = format!("{device}, {} {}", text(floats.driver_name_as_c_str()), text(floats.driver_info_as_c_str()));
        Ok(Self { loader, raw, name, properties, limits, asks_for_warps })
    }
}
