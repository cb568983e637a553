//! What a device reports, and the target that follows from it.

use opencl3::device::{CL_DEVICE_TYPE_CPU, CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT, CL_FP_FMA, Device};
use opencl3::error_codes::ClError;

use super::context::failed;
use super::render::{MOST_LANES, OpenClC};
use super::subgroups::Subgroups;
use crate::error::{Result, ensure};
use crate::lower::render::CLike;
use crate::lower::{OpSet, Stage, Target, Warps, library_rules, zero_test_rules};
use crate::uop::{Op, Scalar, Space};

/// On a CPU, locals are private arrays on the stack of one of the driver's threads.
const MOST_PRIVATE_BYTES: u64 = 512 << 10;
/// Room for the alignment of each local, and for what the driver keeps there.
const LOCAL_SLACK: u64 = 1 << 10;

/// How kernels are scheduled.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Style {
    /// Work groups of many items that share local memory, as on a GPU.
    Groups,
    /// One item in each group, which works on wide vectors, as on a CPU.
    Vectors,
}

#[derive(Clone, Debug)]
pub(super) struct Limits {
    /// The device and its driver.
    pub name: String,
    items: u64,
    compute_units: u64,
    local_bytes: u64,
    vector_bytes: u64,
    argument_bytes: u64,
    pub largest_buffer: u64,
    has_fma: bool,
    has_doubles: bool,
    pub rounds_division: bool,
}

impl Limits {
    /// What desktop and phone GPUs all have. Doubles are left to the driver to refuse.
    pub fn portable() -> Self {
        let name = String::new();
        Self {
            name,
            items: 256,
            compute_units: 1,
            local_bytes: 32 << 10,
            vector_bytes: 16,
            argument_bytes: 1024,
            largest_buffer: 128 << 20,
            has_fma: true,
            has_doubles: true,
            rounds_division: false,
        }
    }

    pub fn of(device: &Device) -> Result<(Self, Style)> {
        let query = || -> Result<_, ClError> {
            let floats = device.single_fp_config()?;
            let first_axis = device.max_work_item_sizes()?.first().copied().unwrap_or(1);
            let limits = Self {
                name: format!("{}, {}, driver {}", device.name()?, device.version()?, device.driver_version()?),
                items: device.max_work_group_size()?.min(first_axis) as u64,
                compute_units: device.max_compute_units()?.into(),
                local_bytes: device.local_mem_size()?,
                vector_bytes: 4 * u64::from(device.native_vector_width_float()?).clamp(4, 16),
                argument_bytes: device.max_parameter_size()? as u64,
                largest_buffer: device.max_mem_alloc_size()?,
                has_fma: floats & CL_FP_FMA != 0,
                has_doubles: device.double_fp_config().is_ok_and(|config| config != 0),
                rounds_division: floats & CL_FP_CORRECTLY_ROUNDED_DIVIDE_SQRT != 0,
            };
            let style = if device.dev_type()? & CL_DEVICE_TYPE_CPU != 0 { Style::Vectors } else { Style::Groups };
            Ok((limits, style, device.endian_little()?))
        };
        let (limits, style, little_endian) = query().map_err(failed("clGetDeviceInfo"))?;
        ensure!(little_endian, Unsupported, "{} is big-endian", limits.name);
        Ok((limits, style))
    }
}

pub(super) fn target(style: Style, limits: &Limits, subgroups: Option<&'static Subgroups>) -> Result<Target> {
    let Limits { items, local_bytes, vector_bytes, has_fma, has_doubles, .. } = *limits;
    let (floats, functions) = ([Scalar::F32, Scalar::F64], [Op::Exp2, Op::Log2, Op::Sin]);
    let mut ops = OpSet::basic().with(&functions, &[Scalar::F64]).with(&[Op::Pow], &floats);
    ops = if has_fma { ops.with(&[Op::Fma], &floats) } else { ops.with_emulated(&[Op::Fma], &floats) };
    // `vload_half` and `vstore_half` need no extension. A CPU's driver may do them, and the functions, lane by lane.
    if style == Style::Groups {
        ops = ops.with(&functions, &[Scalar::F32]).with_casts(Scalar::F16, Scalar::F32);
    }
    if !has_doubles {
        ops = ops.without(Scalar::F64);
    }
    let renderer = CLike::new(OpenClC(subgroups));
    let warps = subgroups.map_or(String::new(), |_| format!(",warps,{}", limits.compute_units));
    let target = match style {
        Style::Groups => Target::new(&format!("opencl:groups,{items},{local_bytes}{warps}"), renderer)
            .with_work_groups(items)
            .with_spaces(&[Space::Shared])
            .with_vectors(16, 64)
            .with_local_bytes(local_bytes.saturating_sub(LOCAL_SLACK))
            .with_narrow_indices(),
        Style::Vectors => Target::new(&format!("opencl:vectors,{vector_bytes},{local_bytes}"), renderer)
            .with_threads()
            .with_vectors(vector_bytes, if vector_bytes == 64 { 32 } else { 16 })
            .with_local_bytes(local_bytes.min(MOST_PRIVATE_BYTES))
            .with_cache_bytes(local_bytes.clamp(256 << 10, 1 << 20)),
    };
    let target = match subgroups {
        Some(_) => {
            let warps = Warps::new(limits.compute_units, target.local_bytes());
            target.with_warps(warps).with_spaces(&[Space::Shared, Space::Registers])
        }
        None => target,
    };
    // PoCL's `pow` on eight doubles is wrong for subnormal bases.
    let powers = library_rules()?.filter(|rule| style == Style::Vectors && rule.name() == "pow_f64");
    Ok(target
        .with_most_lanes(MOST_LANES.into())
        // A buffer is a pointer and an offset.
        .with_most_arguments(limits.argument_bytes / 16)
        .with_largest_buffer(limits.largest_buffer)
        .with_ops(ops)
        .with_rules(Stage::Decompose, zero_test_rules() + powers))
}
