//! The part of the HIP runtime that is used, opened at run time.
#![allow(non_snake_case)]

use std::ffi::{CStr, c_char};
use std::sync::{Arc, LazyLock};

use crate::backends::amd::bindings::{constants, functions, structs};
use crate::error::Result;
use crate::exec::kit::{Library, StatusCodes};

/// Any of the runtime's opaque pointers, or an address.
pub(crate) type Handle = u64;
pub(crate) type Status = i32;

constants! {
    hipErrorOutOfMemory: Status = 2;
    hipErrorInvalidDeviceFunction: Status = 98;
    hipErrorNotReady: Status = 600;
    hipErrorPeerAccessAlreadyEnabled: Status = 704;
    hipDeviceAttributeCanUseStreamWaitValue: u32 = 10013;
    hipMemcpyHostToDevice: u32 = 1;
    hipMemcpyDeviceToHost: u32 = 2;
    hipMemcpyDeviceToDevice: u32 = 3;
    hipMallocSignalMemory: u32 = 2;
    hipHostMallocPortable: u32 = 1;
    hipStreamDefault: u32 = 0;
    hipStreamWaitValueGte: u32 = 0;
    hipEventDefault: u32 = 0;
    hipEventDisableTiming: u32 = 2;
    BUFFER_POINTER: u32 = 1, "(size_t)HIP_LAUNCH_PARAM_BUFFER_POINTER";
    BUFFER_SIZE: u32 = 2, "(size_t)HIP_LAUNCH_PARAM_BUFFER_SIZE";
    END_OF_LIST: u32 = 3, "(size_t)HIP_LAUNCH_PARAM_END";
    // Later runtimes keep this layout under the function's plain name.
    PROPERTIES_BYTES: usize = 792, "sizeof(hipDeviceProp_t)";
    ARCHITECTURE_NAME: usize = 396, "offsetof(hipDeviceProp_t, gcnArchName)";
}

structs! {
    KernelNode "hipKernelNodeParams" {
        blockDim: [u32; 3], extra: u64, func: Handle, gridDim: [u32; 3], kernelParams: u64, sharedMemBytes: u32,
    }
}

functions! {
    /// `libamdhip64`.
    trait Hip {
        fn hipGetErrorName(hip_error: Status) -> *const c_char;
        fn hipGetDeviceCount(count: &mut i32) -> Status;
        fn hipSetDevice(deviceId: i32) -> Status;
        fn hipGetDeviceProperties(prop: *mut u8, deviceId: i32) -> Status;
        fn hipDeviceGetAttribute(pi: &mut i32, attr: u32, deviceId: i32) -> Status;
        fn hipDeviceCanAccessPeer(canAccessPeer: &mut i32, deviceId: i32, peerDeviceId: i32) -> Status;
        fn hipDeviceEnablePeerAccess(peerDeviceId: i32, flags: u32) -> Status;

        fn hipMalloc(ptr: &mut u64, size: usize) -> Status;
        fn hipExtMallocWithFlags(ptr: &mut u64, sizeBytes: usize, flags: u32) -> Status;
        fn hipFree(ptr: u64) -> Status;
        fn hipHostMalloc(ptr: &mut u64, size: usize, flags: u32) -> Status;
        fn hipHostFree(ptr: u64) -> Status;
        fn hipMemcpyAsync(dst: u64, src: u64, sizeBytes: usize, kind: u32, stream: Handle) -> Status;

        fn hipStreamCreateWithFlags(stream: &mut Handle, flags: u32) -> Status;
        fn hipStreamDestroy(stream: Handle) -> Status;
        fn hipStreamQuery(stream: Handle) -> Status;
        fn hipStreamWaitValue64(stream: Handle, ptr: u64, value: u64, flags: u32, mask: u64) -> Status;
        fn hipStreamWriteValue64(stream: Handle, ptr: u64, value: u64, flags: u32) -> Status;

        fn hipEventCreateWithFlags(event: &mut Handle, flags: u32) -> Status;
        fn hipEventDestroy(event: Handle) -> Status;
        fn hipEventRecord(event: Handle, stream: Handle) -> Status;
        fn hipEventQuery(event: Handle) -> Status;
        fn hipEventElapsedTime(ms: &mut f32, start: Handle, stop: Handle) -> Status;

        fn hipModuleLoadData(module: &mut Handle, image: *const u8) -> Status;
        fn hipModuleUnload(module: Handle) -> Status;
        fn hipModuleGetFunction(function: &mut Handle, module: Handle, kname: *const c_char) -> Status;
        fn hipModuleLaunchKernel(
            f: Handle, gridDimX: u32, gridDimY: u32, gridDimZ: u32, blockDimX: u32, blockDimY: u32, blockDimZ: u32,
            sharedMemBytes: u32, stream: Handle, kernelParams: *const u64, extra: *const u64,
        ) -> Status;

        fn hipGraphCreate(pGraph: &mut Handle, flags: u32) -> Status;
        fn hipGraphDestroy(graph: Handle) -> Status;
        fn hipGraphAddKernelNode(
            pGraphNode: &mut Handle, graph: Handle, pDependencies: *const Handle, numDependencies: usize,
            pNodeParams: *const u8,
        ) -> Status;
        fn hipGraphInstantiate(
            pGraphExec: &mut Handle, graph: Handle, pErrorNode: *mut Handle, pLogBuffer: *mut c_char, bufferSize: usize,
        ) -> Status;
        fn hipGraphExecKernelNodeSetParams(hGraphExec: Handle, node: Handle, pNodeParams: *const u8) -> Status;
        fn hipGraphExecDestroy(graphExec: Handle) -> Status;
        fn hipGraphLaunch(graphExec: Handle, stream: Handle) -> Status;
    }
}

impl StatusCodes for dyn Hip + '_ {
    const OUT_OF_MEMORY: &'static [Status] = &[hipErrorOutOfMemory];

    fn explain(&self, status: Status) -> String {
        // SAFETY: the runtime gives a static string for any status.
        let name = unsafe { CStr::from_ptr(self.hipGetErrorName(status)) }.to_string_lossy().into();
        self.remark().into_iter().fold(name, |name, remark| format!("{name} ({remark})"))
    }
}

pub(super) fn system() -> Result<Arc<dyn Hip>> {
    static SYSTEM: LazyLock<Result<Arc<dyn Hip>>> = LazyLock::new(|| {
        let files = [
            "libamdhip64.so",
            "libamdhip64.so.7",
            "libamdhip64.so.6",
            "libamdhip64.so.5",
            "/opt/rocm/lib/libamdhip64.so",
        ];
        // SAFETY: the library of this name is the HIP runtime, and each type is the one that its header gives.
        Ok(Arc::new(unsafe { Table::bind(Library::open(files, "install ROCm, or a recent libamdhip64")?) }?))
    });
    SYSTEM.clone()
}
