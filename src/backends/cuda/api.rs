//! The part of NVIDIA's driver API that is used, opened at run time.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_char, c_void};
use std::sync::LazyLock;

use libloading::Library;

use super::tensor_map::TensorMap;
use crate::error::{Error, ErrorKind, Result};

/// Any of the driver's opaque pointers, or a device address.
pub(super) type Handle = u64;
pub(super) type Status = i32;

pub(super) const INVALID_VALUE: Status = 1;
const OUT_OF_MEMORY: Status = 2;
pub(super) const NOT_READY: Status = 600;

const LIBRARY: &str = if cfg!(windows) { "nvcuda.dll" } else { "libcuda.so.1" };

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

macro_rules! functions {
    ($($field:ident $symbol:literal ($($argument:ty),*);)*) => {
        pub(super) struct Api {
            $(pub $field: unsafe extern "C" fn($($argument),*) -> Status,)*
            _library: Library,
        }

        impl Api {
            unsafe fn bind(library: Library) -> Result<Self> {
                let missing = |symbol: &str| {
                    Error::new(ErrorKind::Device, format!("{LIBRARY} lacks {symbol}; install a driver for CUDA 12.3 or later"))
                };
                // SAFETY: each type is the one that cuda.h gives the symbol.
                unsafe { Ok(Self { $($field: *library.get($symbol).map_err(|_| missing($symbol))?,)* _library: library }) }
            }
        }
    };
}

functions! {
    init "cuInit" (u32);
    version "cuDriverGetVersion" (&mut i32);
    error_name "cuGetErrorName" (Status, &mut *const c_char);
    error_text "cuGetErrorString" (Status, &mut *const c_char);
    device_count "cuDeviceGetCount" (&mut i32);
    device "cuDeviceGet" (&mut i32, i32);
    device_name "cuDeviceGetName" (*mut u8, i32, i32);
    device_attribute "cuDeviceGetAttribute" (&mut i32, i32, i32);
    retain_context "cuDevicePrimaryCtxRetain" (&mut Handle, i32);
    release_context "cuDevicePrimaryCtxRelease_v2" (i32);
    push_context "cuCtxPushCurrent_v2" (Handle);
    pop_context "cuCtxPopCurrent_v2" (&mut Handle);
    context_device "cuCtxGetDevice" (&mut i32);
    allocate "cuMemAlloc_v2" (&mut Handle, usize);
    free "cuMemFree_v2" (Handle);
    allocate_pinned "cuMemHostAlloc" (&mut *mut u8, usize, u32);
    free_pinned "cuMemFreeHost" (*mut u8);
    copy "cuMemcpyAsync" (u64, u64, usize, Handle);
    create_stream "cuStreamCreate" (&mut Handle, u32);
    destroy_stream "cuStreamDestroy_v2" (Handle);
    finish_stream "cuStreamSynchronize" (Handle);
    query_stream "cuStreamQuery" (Handle);
    wait_event "cuStreamWaitEvent" (Handle, Handle, u32);
    create_event "cuEventCreate" (&mut Handle, u32);
    destroy_event "cuEventDestroy_v2" (Handle);
    record_event "cuEventRecord" (Handle, Handle);
    query_event "cuEventQuery" (Handle);
    finish_event "cuEventSynchronize" (Handle);
    elapsed "cuEventElapsedTime" (&mut f32, Handle, Handle);
    create_link "cuLinkCreate_v2" (u32, *const u32, *mut u64, &mut Handle);
    link_data "cuLinkAddData_v2" (Handle, u32, *const c_char, usize, *const c_char, u32, *const u32, *mut u64);
    complete_link "cuLinkComplete" (Handle, &mut *const u8, &mut usize);
    destroy_link "cuLinkDestroy" (Handle);
    load_module "cuModuleLoadData" (&mut Handle, *const c_void);
    unload_module "cuModuleUnload" (Handle);
    function "cuModuleGetFunction" (&mut Handle, Handle, *const c_char);
    set_function_attribute "cuFuncSetAttribute" (Handle, i32, i32);
    launch "cuLaunchKernel" (Handle, u32, u32, u32, u32, u32, u32, u32, Handle, *const *const u64, u64);
    encode_map "cuTensorMapEncodeTiled" (&mut TensorMap, u32, u32, u64, &[u64; 3], &[u64; 2], &[u32; 3], &[u32; 3], u32, u32, u32, u32);
    create_graph "cuGraphCreate" (&mut Handle, u32);
    destroy_graph "cuGraphDestroy" (Handle);
    add_kernel "cuGraphAddKernelNode_v2" (&mut Handle, Handle, *const Handle, usize, &KernelNode);
    add_copy "cuGraphAddMemcpyNode" (&mut Handle, Handle, *const Handle, usize, &CopyNode, Handle);
    add_empty "cuGraphAddEmptyNode" (&mut Handle, Handle, *const Handle, usize);
    add_edges "cuGraphAddDependencies_v2" (Handle, &Handle, &Handle, &[u8; 8], usize);
    instantiate "cuGraphInstantiateWithFlags" (&mut Handle, Handle, u64);
    destroy_instance "cuGraphExecDestroy" (Handle);
    set_kernel "cuGraphExecKernelNodeSetParams_v2" (Handle, Handle, &KernelNode);
    set_copy "cuGraphExecMemcpyNodeSetParams" (Handle, Handle, &CopyNode, Handle);
    set_enabled "cuGraphNodeSetEnabled" (Handle, Handle, u32);
    launch_graph "cuGraphLaunch" (Handle, Handle);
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
            let absent = |_| Error::new(ErrorKind::Device, format!("cannot open {LIBRARY}; install NVIDIA's driver"));
            // SAFETY: the library of this name is NVIDIA's driver.
            let api = unsafe { Api::bind(Library::new(LIBRARY).map_err(absent)?)? };
            // SAFETY: it takes no pointers.
            checked(unsafe { (api.init)(0) }).map_err(api.failed("cuInit"))?;
            Ok(api)
        });
        API.as_ref().map_err(Clone::clone)
    }

    /// The driver's name for a status, and its explanation.
    pub fn explain(&self, status: Status) -> String {
        let [name, text] = [self.error_name, self.error_text].map(|lookup| {
            let mut text = std::ptr::null();
            // SAFETY: on success the driver gives a static string.
            unsafe { (lookup(status, &mut text) == 0).then(|| CStr::from_ptr(text).to_string_lossy()) }
        });
        name.zip(text).map_or_else(|| format!("CUDA error {status}"), |(name, text)| format!("{name} ({text})"))
    }

    pub fn failed<'a>(&'a self, action: &'a str) -> impl Fn(Status) -> Error + 'a {
        move |status| {
            let kind = if status == OUT_OF_MEMORY { ErrorKind::OutOfMemory } else { ErrorKind::Device };
            Error::new(kind, format!("{action}: {}", self.explain(status)))
        }
    }
}
