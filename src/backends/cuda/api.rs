//! The part of NVIDIA's driver API that is used, opened at run time.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::sync::LazyLock;

use crate::error::{Error, Result};
use crate::exec::kit::{Library, StatusCodes, function_table};

/// Any of the driver's opaque pointers, or a device address.
pub(super) type Handle = u64;
pub(super) type Status = i32;

pub(super) const INVALID_VALUE: Status = 1;
pub(super) const NOT_READY: Status = 600;

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

/// `CUtensorMap`.
#[derive(Clone, Copy, Default)]
#[repr(C, align(64))]
pub(super) struct TensorMap([u64; 16]);

/// `CUDA_KERNEL_NODE_PARAMS_v2`.
#[repr(C)]
pub(super) struct KernelNode {
    pub function: Handle,
    pub sizes: [u32; 6],
    pub shared_bytes: u32,
    pub arguments: *const *const u64,
    pub unused: [u64; 3],
}

/// One end of a `CUDA_MEMCPY3D`.
#[repr(C)]
#[derive(Default)]
struct CopyEnd {
    position: [usize; 4],
    memory_type: u32,
    host: u64,
    address: u64,
    unused: [u64; 4],
}

/// `CUDA_MEMCPY3D`.
#[repr(C)]
pub(super) struct CopyNode {
    from: CopyEnd,
    to: CopyEnd,
    extent: [usize; 3],
}

impl CopyNode {
    pub fn new(to: u64, from: u64, bytes: u64) -> Self {
        const UNIFIED: u32 = 4;
        let end = |address| CopyEnd { memory_type: UNIFIED, address, ..CopyEnd::default() };
        Self { from: end(from), to: end(to), extent: [bytes as usize, 1, 1] }
    }
}

/// `CUDA_MEMSET_NODE_PARAMS`.
#[repr(C)]
pub(super) struct SetNode {
    to: u64,
    pitch: usize,
    value: u32,
    element_bytes: u32,
    extent: [usize; 2],
}

impl SetNode {
    pub fn word(to: u64, value: u32) -> Self {
        Self { to, pitch: 4, value, element_bytes: 4, extent: [1, 1] }
    }
}

function_table! {
    pub(super) struct Api {
        fn init(u32) -> Status = "cuInit";
        fn version(&mut i32) -> Status = "cuDriverGetVersion";
        fn error_name(Status, &mut *const c_char) -> Status = "cuGetErrorName";
        fn error_text(Status, &mut *const c_char) -> Status = "cuGetErrorString";
        fn device_count(&mut i32) -> Status = "cuDeviceGetCount";
        fn device(&mut i32, i32) -> Status = "cuDeviceGet";
        fn device_name(*mut u8, i32, i32) -> Status = "cuDeviceGetName";
        fn device_attribute(&mut i32, i32, i32) -> Status = "cuDeviceGetAttribute";
        fn retain_context(&mut Handle, i32) -> Status = "cuDevicePrimaryCtxRetain";
        fn release_context(i32) -> Status = "cuDevicePrimaryCtxRelease_v2";
        fn push_context(Handle) -> Status = "cuCtxPushCurrent_v2";
        fn pop_context(&mut Handle) -> Status = "cuCtxPopCurrent_v2";
        fn finish_context() -> Status = "cuCtxSynchronize";
        fn context_device(&mut i32) -> Status = "cuCtxGetDevice";
        fn allocate(&mut Handle, usize) -> Status = "cuMemAlloc_v2";
        fn free(Handle) -> Status = "cuMemFree_v2";
        fn allocate_pinned(&mut Handle, usize, u32) -> Status = "cuMemHostAlloc";
        fn free_pinned(Handle) -> Status = "cuMemFreeHost";
        fn copy(u64, u64, usize, Handle) -> Status = "cuMemcpyAsync";
        fn clear(u64, u8, usize, Handle) -> Status = "cuMemsetD8Async";
        fn reach_peer(Handle, u32) -> Status = "cuCtxEnablePeerAccess";
        fn begin_capture(Handle, u32) -> Status = "cuStreamBeginCapture_v2";
        fn end_capture(Handle, &mut Handle) -> Status = "cuStreamEndCapture";
        fn create_stream(&mut Handle, u32) -> Status = "cuStreamCreate";
        fn destroy_stream(Handle) -> Status = "cuStreamDestroy_v2";
        fn finish_stream(Handle) -> Status = "cuStreamSynchronize";
        fn query_stream(Handle) -> Status = "cuStreamQuery";
        fn wait_event(Handle, Handle, u32) -> Status = "cuStreamWaitEvent";
        fn create_event(&mut Handle, u32) -> Status = "cuEventCreate";
        fn destroy_event(Handle) -> Status = "cuEventDestroy_v2";
        fn record_event(Handle, Handle) -> Status = "cuEventRecord";
        fn query_event(Handle) -> Status = "cuEventQuery";
        fn finish_event(Handle) -> Status = "cuEventSynchronize";
        fn elapsed(&mut f32, Handle, Handle) -> Status = "cuEventElapsedTime";
        fn create_link(u32, *const u32, *mut u64, &mut Handle) -> Status = "cuLinkCreate_v2";
        fn link_data(Handle, u32, *const c_char, usize, *const c_char, u32, *const u32, *mut u64) -> Status = "cuLinkAddData_v2";
        fn complete_link(Handle, &mut *const u8, &mut usize) -> Status = "cuLinkComplete";
        fn destroy_link(Handle) -> Status = "cuLinkDestroy";
        fn load_library(&mut Handle, *const c_void, usize, usize, u32, usize, usize, u32) -> Status = "cuLibraryLoadData";
        fn unload_library(Handle) -> Status = "cuLibraryUnload";
        fn library_module(&mut Handle, Handle) -> Status = "cuLibraryGetModule";
        fn function(&mut Handle, Handle, *const c_char) -> Status = "cuModuleGetFunction";
        fn set_function_attribute(Handle, i32, i32) -> Status = "cuFuncSetAttribute";
        fn launch(Handle, u32, u32, u32, u32, u32, u32, u32, Handle, *const *const u64, u64) -> Status = "cuLaunchKernel";
        fn encode_map(&mut TensorMap, u32, u32, u64, &[u64; 3], &[u64; 2], &[u32; 3], &[u32; 3], u32, u32, u32, u32) -> Status = "cuTensorMapEncodeTiled";
        fn create_graph(&mut Handle, u32) -> Status = "cuGraphCreate";
        fn destroy_graph(Handle) -> Status = "cuGraphDestroy";
        fn add_kernel(&mut Handle, Handle, *const Handle, usize, &KernelNode) -> Status = "cuGraphAddKernelNode_v2";
        fn add_copy(&mut Handle, Handle, *const Handle, usize, &CopyNode, Handle) -> Status = "cuGraphAddMemcpyNode";
        fn add_empty(&mut Handle, Handle, *const Handle, usize) -> Status = "cuGraphAddEmptyNode";
        fn add_child(&mut Handle, Handle, *const Handle, usize, Handle) -> Status = "cuGraphAddChildGraphNode";
        fn add_set(&mut Handle, Handle, *const Handle, usize, &SetNode, Handle) -> Status = "cuGraphAddMemsetNode";
        fn add_edges(Handle, &Handle, &Handle, &[u8; 8], usize) -> Status = "cuGraphAddDependencies_v2";
        fn instantiate(&mut Handle, Handle, u64) -> Status = "cuGraphInstantiateWithFlags";
        fn destroy_instance(Handle) -> Status = "cuGraphExecDestroy";
        fn set_kernel(Handle, Handle, &KernelNode) -> Status = "cuGraphExecKernelNodeSetParams_v2";
        fn set_copy(Handle, Handle, &CopyNode, Handle) -> Status = "cuGraphExecMemcpyNodeSetParams";
        fn set_enabled(Handle, Handle, u32) -> Status = "cuGraphNodeSetEnabled";
        fn launch_graph(Handle, Handle) -> Status = "cuGraphLaunch";
    }
}

pub(super) fn checked(status: Status) -> Result<(), Status> {
    if status == 0 { Ok(()) } else { Err(status) }
}

/// The value that a call writes through its first argument.
pub(super) fn output<T: Default>(call: impl FnOnce(&mut T) -> Status) -> Result<T, Status> {
    let mut value = T::default();
    checked(call(&mut value)).map(|()| value)
}

impl Api {
    /// The initialised driver.
    pub fn get() -> Result<&'static Api> {
        static API: LazyLock<Result<Api>> = LazyLock::new(|| {
            // SAFETY: the library of this name is NVIDIA's driver, and each type is the one that cuda.h gives.
            let api =
                unsafe { Api::bind(Library::open([LIBRARY], "install NVIDIA's driver for CUDA 12.3 or later")?)? };
            // SAFETY: it takes no pointers.
            api.check("cuInit", unsafe { (api.init)(0) })?;
            Ok(api)
        });
        API.as_ref().map_err(Clone::clone)
    }

    pub fn failed<'a>(&'a self, action: &'a str) -> impl Fn(Status) -> Error + 'a {
        move |status| self.error(action, status)
    }
}

impl StatusCodes for Api {
    /// `CUDA_ERROR_OUT_OF_MEMORY`.
    const OUT_OF_MEMORY: &[Status] = &[2];

    /// The driver's name for a status, and its explanation.
    fn explain(&self, status: Status) -> String {
        let [name, text] = [self.error_name, self.error_text].map(|lookup| {
            let mut text = std::ptr::null();
            // SAFETY: on success the driver gives a static string.
            unsafe { (lookup(status, &mut text) == 0).then(|| CStr::from_ptr(text).to_string_lossy()) }
        });
        name.zip(text).map_or_else(|| format!("CUDA error {status}"), |(name, text)| format!("{name} ({text})"))
    }
}
