//! The kernel's compute driver, KFD.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;
use std::sync::{Arc, LazyLock};

use crate::backends::amd::bindings::{constants, structs};
use crate::error::{Error, ErrorKind, Result, ensure};

const DEVICE: &str = "/dev/kfd";
const TOPOLOGY: &str = "/sys/devices/virtual/kfd/kfd/topology/nodes";

const fn request<T>(direction: u32, number: u32) -> u32 {
    direction << 30 | (size_of::<T>() as u32) << 16 | (b'K' as u32) << 8 | number
}

constants! {
    AMDKFD_IOC_CREATE_QUEUE: u32 = request::<CreateQueue>(3, 0x02);
    AMDKFD_IOC_DESTROY_QUEUE: u32 = request::<DestroyQueue>(3, 0x03);
    AMDKFD_IOC_GET_CLOCK_COUNTERS: u32 = request::<Clocks>(3, 0x05);
    AMDKFD_IOC_CREATE_EVENT: u32 = request::<CreateEvent>(3, 0x08);
    AMDKFD_IOC_DESTROY_EVENT: u32 = request::<DestroyEvent>(1, 0x09);
    AMDKFD_IOC_WAIT_EVENTS: u32 = request::<WaitEvents>(3, 0x0c);
    AMDKFD_IOC_ACQUIRE_VM: u32 = request::<AcquireVm>(1, 0x15);
    AMDKFD_IOC_ALLOC_MEMORY_OF_GPU: u32 = request::<Allocate>(3, 0x16);
    AMDKFD_IOC_FREE_MEMORY_OF_GPU: u32 = request::<Free>(1, 0x17);
    AMDKFD_IOC_MAP_MEMORY_TO_GPU: u32 = request::<Map>(3, 0x18);
    AMDKFD_IOC_UNMAP_MEMORY_FROM_GPU: u32 = request::<Map>(3, 0x19);
    KFD_IOC_QUEUE_TYPE_COMPUTE: u32 = 0;
    KFD_IOC_QUEUE_TYPE_SDMA: u32 = 1;
    KFD_MAX_QUEUE_PERCENTAGE: u32 = 100;
    KFD_IOC_EVENT_HW_EXCEPTION: u32 = 3;
    KFD_IOC_EVENT_MEMORY: u32 = 8;
    KFD_IOC_WAIT_RESULT_COMPLETE: u32 = 0;
    VRAM: u32 = 1 << 0, "KFD_IOC_ALLOC_MEM_FLAGS_VRAM";
    GTT: u32 = 1 << 1, "KFD_IOC_ALLOC_MEM_FLAGS_GTT";
    USERPTR: u32 = 1 << 2, "KFD_IOC_ALLOC_MEM_FLAGS_USERPTR";
    UNCACHED: u32 = 1 << 25, "KFD_IOC_ALLOC_MEM_FLAGS_UNCACHED";
    COHERENT: u32 = 1 << 26, "KFD_IOC_ALLOC_MEM_FLAGS_COHERENT";
    NO_SUBSTITUTE: u32 = 1 << 28, "KFD_IOC_ALLOC_MEM_FLAGS_NO_SUBSTITUTE";
    EXECUTABLE: u32 = 1 << 30, "KFD_IOC_ALLOC_MEM_FLAGS_EXECUTABLE";
    WRITABLE: u32 = 1 << 31, "(unsigned)KFD_IOC_ALLOC_MEM_FLAGS_WRITABLE";
}

structs! {
    CreateQueue "struct kfd_ioctl_create_queue_args" {
        ring_base_address: u64, write_pointer_address: u64, read_pointer_address: u64, doorbell_offset: u64,
        ring_size: u32, gpu_id: u32, queue_type: u32, queue_percentage: u32, queue_priority: u32, queue_id: u32,
        eop_buffer_address: u64, eop_buffer_size: u64,
        ctx_save_restore_address: u64, ctx_save_restore_size: u32, ctl_stack_size: u32,
    }
    DestroyQueue "struct kfd_ioctl_destroy_queue_args" { queue_id: u32, pad: u32 }
    Clocks "struct kfd_ioctl_get_clock_counters_args" {
        gpu_clock_counter: u64, cpu_clock_counter: u64, system_clock_counter: u64, system_clock_freq: u64,
        gpu_id: u32, pad: u32,
    }
    CreateEvent "struct kfd_ioctl_create_event_args" {
        event_page_offset: u64, event_trigger_data: u32, event_type: u32, auto_reset: u32, node_id: u32,
        event_id: u32, event_slot_index: u32,
    }
    DestroyEvent "struct kfd_ioctl_destroy_event_args" { event_id: u32, pad: u32 }
    MemoryFault "struct kfd_hsa_memory_exception_data" { failure: [u32; 4], va: u64, gpu_id: u32 }
    EventData "struct kfd_event_data" {
        memory_exception_data: MemoryFault, kfd_event_data_ext: u64, event_id: u32, pad: u32,
    }
    WaitEvents "struct kfd_ioctl_wait_events_args" {
        events_ptr: u64, num_events: u32, wait_for_all: u32, timeout: u32, wait_result: u32,
    }
    AcquireVm "struct kfd_ioctl_acquire_vm_args" { drm_fd: u32, gpu_id: u32 }
    Allocate "struct kfd_ioctl_alloc_memory_of_gpu_args" {
        va_addr: u64, size: u64, handle: u64, mmap_offset: u64, gpu_id: u32, flags: u32,
    }
    Free "struct kfd_ioctl_free_memory_of_gpu_args" { handle: u64 }
    Map "struct kfd_ioctl_map_memory_to_gpu_args" {
        handle: u64, device_ids_array_ptr: u64, n_devices: u32, n_success: u32,
    }
}

/// A card, as the driver's topology lists it.
#[derive(Clone)]
pub(crate) struct Node {
    pub gpu_id: u32,
    /// Lines of a name and a number.
    pub properties: String,
    /// The descriptor of its open render node.
    pub render_node: i32,
}

pub(super) fn property(properties: &str, name: &str) -> Option<u64> {
    properties.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(' ')?.parse().ok())
}

/// The system calls that reach the driver.
pub(crate) trait Kfd: Send + Sync {
    fn nodes(&self) -> Vec<Node>;

    /// The arguments must be the request's.
    unsafe fn ioctl(&self, request: u32, arguments: *mut u8) -> io::Result<()>;

    /// Maps a part of a render node, or else of the driver's own file, over these addresses, which must be unused.
    unsafe fn map(&self, render_node: Option<i32>, offset: u64, address: u64, bytes: usize) -> io::Result<()>;

    /// More about a fault than its event tells, where the implementation knows more.
    fn remark(&self) -> Option<String> {
        None
    }
}

struct Linux {
    device: File,
    nodes: Vec<(Node, File)>,
}

/// The driver ties a process to the first render node that it is given for a card, so those stay open.
pub(super) fn system() -> Result<Arc<dyn Kfd>> {
    static SYSTEM: LazyLock<Result<Arc<dyn Kfd>>> = LazyLock::new(|| Ok(Arc::new(Linux::open()?)));
    SYSTEM.clone()
}

impl Linux {
    fn open() -> Result<Self> {
        let open = |path: &str| File::options().read(true).write(true).open(path);
        let device = open(DEVICE).map_err(|error| {
            let advice = "it needs Linux with an AMD GPU, the amdgpu driver, and a user in group `render`";
            Error::new(ErrorKind::Device, format!("cannot open {DEVICE}: {error}; {advice}"))
        })?;
        let folders = (0..).map(|number| Path::new(TOPOLOGY).join(number.to_string())).take_while(|path| path.is_dir());
        let nodes = folders.filter_map(|folder| {
            let read = |name: &str| std::fs::read_to_string(folder.join(name)).ok();
            let (gpu_id, properties) =
                (read("gpu_id")?.trim().parse().ok().filter(|&id| id != 0)?, read("properties")?);
            let file = open(&format!("/dev/dri/renderD{}", property(&properties, "drm_render_minor")?)).ok()?;
            Some((Node { gpu_id, properties, render_node: file.as_raw_fd() }, file))
        });
        let nodes: Vec<_> = nodes.collect();
        ensure!(!nodes.is_empty(), Device, "{TOPOLOGY} lists no GPU whose render node in /dev/dri can be opened");
        Ok(Self { device, nodes })
    }
}

impl Kfd for Linux {
    fn nodes(&self) -> Vec<Node> {
        self.nodes.iter().map(|(node, _)| node.clone()).collect()
    }

    unsafe fn ioctl(&self, request: u32, arguments: *mut u8) -> io::Result<()> {
        // SAFETY: the caller vouches for the arguments.
        let status = unsafe { libc::ioctl(self.device.as_raw_fd(), request as _, arguments) };
        if status < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
    }

    unsafe fn map(&self, render_node: Option<i32>, offset: u64, address: u64, bytes: usize) -> io::Result<()> {
        let (access, flags) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED | libc::MAP_FIXED);
        let file = render_node.unwrap_or(self.device.as_raw_fd());
        // SAFETY: the caller has set the addresses aside.
        let mapped = unsafe { libc::mmap(address as _, bytes, access, flags, file, offset as _) };
        if mapped == libc::MAP_FAILED { Err(io::Error::last_os_error()) } else { Ok(()) }
    }
}
