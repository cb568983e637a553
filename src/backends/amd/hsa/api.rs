//! The part of the HSA runtime that is used, opened at run time.

use std::ffi::{CStr, c_char, c_void};
use std::sync::{Arc, LazyLock};

use crate::backends::amd::bindings::{constants, functions, structs};
use crate::error::Result;
use crate::exec::kit::{Library, StatusCodes};

/// Any of the runtime's handles, or an address.
pub(crate) type Handle = u64;
pub(crate) type Status = i32;
pub(crate) type Visitor = unsafe extern "C" fn(Handle, *mut c_void) -> Status;
pub(crate) type ErrorHandler = unsafe extern "C" fn(Status, Handle, *mut c_void);

const BETWEEN_FENCES: u32 = 1 << 8 | 2 << 9 | 2 << 11;

constants! {
    HSA_STATUS_ERROR_OUT_OF_RESOURCES: Status = 0x1008;
    HSA_SYSTEM_INFO_TIMESTAMP: u32 = 2;
    HSA_SYSTEM_INFO_TIMESTAMP_FREQUENCY: u32 = 3;
    HSA_AGENT_INFO_NAME: u32 = 0;
    HSA_AGENT_INFO_DEVICE: u32 = 17;
    HSA_DEVICE_TYPE_CPU: u64 = 0;
    HSA_DEVICE_TYPE_GPU: u64 = 1;
    HSA_AMD_MEMORY_POOL_INFO_SEGMENT: u32 = 0;
    HSA_AMD_MEMORY_POOL_INFO_GLOBAL_FLAGS: u32 = 1;
    HSA_AMD_SEGMENT_GLOBAL: u64 = 0;
    HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_KERNARG_INIT: u64 = 1;
    HSA_AMD_MEMORY_POOL_GLOBAL_FLAG_COARSE_GRAINED: u64 = 4;
    HSA_AMD_AGENT_MEMORY_POOL_INFO_ACCESS: u32 = 0;
    HSA_AMD_MEMORY_POOL_ACCESS_NEVER_ALLOWED: u64 = 0;
    HSA_QUEUE_TYPE_SINGLE: u32 = 1;
    HSA_PROFILE_FULL: u32 = 1;
    HSA_DEFAULT_FLOAT_ROUNDING_MODE_DEFAULT: u32 = 0;
    HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_KERNARG_SEGMENT_SIZE: u32 = 11;
    HSA_EXECUTABLE_SYMBOL_INFO_KERNEL_OBJECT: u32 = 22;

    QUEUE_RING: u64 = 8, "offsetof(hsa_queue_t, base_address)";
    QUEUE_DOORBELL: u64 = 16, "offsetof(hsa_queue_t, doorbell_signal)";
    QUEUE_SIZE: u64 = 24, "offsetof(hsa_queue_t, size)";
    QUEUE_WRITE_INDEX: u64 = 56, "offsetof(amd_queue_t, write_dispatch_id)";
    QUEUE_READ_INDEX: u64 = 128, "offsetof(amd_queue_t, read_dispatch_id)";

    // Every packet waits for the one before it, and has fences for the whole system on both sides.
    DISPATCH: u32 = 2 | BETWEEN_FENCES, "IN_ORDER(HSA_PACKET_TYPE_KERNEL_DISPATCH)";
    BARRIER_AND: u32 = 3 | BETWEEN_FENCES, "IN_ORDER(HSA_PACKET_TYPE_BARRIER_AND)";
    THREE_DIMENSIONS: u32 = 3, "3 << HSA_KERNEL_DISPATCH_PACKET_SETUP_DIMENSIONS";
}

structs! {
    DispatchPacket "hsa_kernel_dispatch_packet_t" {
        header: u16, setup: u16, workgroup_size_x: u16, workgroup_size_y: u16, workgroup_size_z: u16, reserved0: u16,
        grid_size_x: u32, grid_size_y: u32, grid_size_z: u32, private_segment_size: u32, group_segment_size: u32,
        kernel_object: u64, kernarg_address: u64, reserved2: u64, completion_signal: u64,
    }
    BarrierPacket "hsa_barrier_and_packet_t" {
        header: u16, reserved0: u16, reserved1: u32, dep_signal: [u64; 5], reserved2: u64, completion_signal: u64,
    }
}

functions! {
    /// `libhsa-runtime64`.
    trait Hsa {
        fn hsa_init() -> Status;
        fn hsa_status_string(status: Status, status_string: &mut *const c_char) -> Status;
        fn hsa_system_get_info(attribute: u32, value: *mut c_void) -> Status;
        fn hsa_iterate_agents(callback: Visitor, data: *mut c_void) -> Status;
        fn hsa_agent_get_info(agent: Handle, attribute: u32, value: *mut c_void) -> Status;

        fn hsa_amd_agent_iterate_memory_pools(agent: Handle, callback: Visitor, data: *mut c_void) -> Status;
        fn hsa_amd_memory_pool_get_info(memory_pool: Handle, attribute: u32, value: *mut c_void) -> Status;
        fn hsa_amd_agent_memory_pool_get_info(
            agent: Handle, memory_pool: Handle, attribute: u32, value: *mut c_void,
        ) -> Status;
        fn hsa_amd_memory_pool_allocate(memory_pool: Handle, size: usize, flags: u32, ptr: &mut u64) -> Status;
        fn hsa_amd_memory_pool_free(ptr: u64) -> Status;
        fn hsa_amd_agents_allow_access(num_agents: u32, agents: *const Handle, flags: *const u32, ptr: u64) -> Status;
        fn hsa_amd_memory_lock(
            host_ptr: u64, size: usize, agents: *const Handle, num_agent: i32, agent_ptr: &mut u64,
        ) -> Status;
        fn hsa_amd_memory_unlock(host_ptr: u64) -> Status;
        fn hsa_amd_memory_async_copy(
            dst: u64, dst_agent: Handle, src: u64, src_agent: Handle, size: usize,
            num_dep_signals: u32, dep_signals: *const Handle, completion_signal: Handle,
        ) -> Status;

        fn hsa_signal_create(
            initial_value: i64, num_consumers: u32, consumers: *const Handle, signal: &mut Handle,
        ) -> Status;
        fn hsa_signal_destroy(signal: Handle) -> Status;
        fn hsa_signal_load_scacquire(signal: Handle) -> i64;
        fn hsa_signal_store_screlease(signal: Handle, value: i64) -> ();

        fn hsa_queue_create(
            agent: Handle, size: u32, r#type: u32, callback: ErrorHandler, data: *mut c_void,
            private_segment_size: u32, group_segment_size: u32, queue: &mut Handle,
        ) -> Status;
        fn hsa_queue_destroy(queue: Handle) -> Status;

        fn hsa_code_object_reader_create_from_memory(
            code_object: *const u8, size: usize, code_object_reader: &mut Handle,
        ) -> Status;
        fn hsa_code_object_reader_destroy(code_object_reader: Handle) -> Status;
        fn hsa_executable_create_alt(
            profile: u32, default_float_rounding_mode: u32, options: *const c_char, executable: &mut Handle,
        ) -> Status;
        fn hsa_executable_load_agent_code_object(
            executable: Handle, agent: Handle, code_object_reader: Handle, options: *const c_char,
            loaded_code_object: *mut Handle,
        ) -> Status;
        fn hsa_executable_freeze(executable: Handle, options: *const c_char) -> Status;
        fn hsa_executable_destroy(executable: Handle) -> Status;
        fn hsa_executable_get_symbol_by_name(
            executable: Handle, symbol_name: *const c_char, agent: &Handle, symbol: &mut Handle,
        ) -> Status;
        fn hsa_executable_symbol_get_info(executable_symbol: Handle, attribute: u32, value: *mut c_void) -> Status;

        fn hsa_amd_profiling_set_profiler_enabled(queue: Handle, enable: i32) -> Status;
        fn hsa_amd_profiling_async_copy_enable(enable: bool) -> Status;
        fn hsa_amd_profiling_get_dispatch_time(agent: Handle, signal: Handle, time: &mut [u64; 2]) -> Status;
        fn hsa_amd_profiling_get_async_copy_time(signal: Handle, time: &mut [u64; 2]) -> Status;
    }
}

impl StatusCodes for dyn Hsa + '_ {
    const OUT_OF_MEMORY: &'static [Status] = &[HSA_STATUS_ERROR_OUT_OF_RESOURCES];

    fn explain(&self, status: Status) -> String {
        let mut text = std::ptr::null();
        // SAFETY: on success the runtime gives a static string.
        let text =
            unsafe { (self.hsa_status_string(status, &mut text) == 0).then(|| CStr::from_ptr(text).to_string_lossy()) };
        let text = text.map_or_else(|| format!("HSA status {status:#x}"), String::from);
        self.remark().into_iter().fold(text, |text, remark| format!("{text} ({remark})"))
    }
}

pub(super) fn system() -> Result<Arc<dyn Hsa>> {
    static SYSTEM: LazyLock<Result<Arc<dyn Hsa>>> = LazyLock::new(|| {
        let files = ["libhsa-runtime64.so.1", "/opt/rocm/lib/libhsa-runtime64.so.1"];
        // SAFETY: the library of this name is the HSA runtime, and each type is the one that its header gives.
        Ok(Arc::new(unsafe { Table::bind(Library::open(files, "install ROCm, or a recent libhsa-runtime64-1")?) }?))
    });
    SYSTEM.clone()
}
