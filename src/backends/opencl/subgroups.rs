//! Whether a device's subgroups can serve as warps, and how its kernels shuffle among them.

use opencl3::command_queue::CommandQueue;
use opencl3::kernel::Kernel;
use opencl3::memory::{Buffer, CL_MEM_WRITE_ONLY, ClMem};
use opencl3::types::CL_BLOCKING;

use super::context::Context;
use crate::lower::Warps;

/// One way to shuffle.
#[derive(Debug)]
pub(super) struct Subgroups {
    extension: &'static str,
    /// What a kernel must say before it shuffles.
    pub attribute: &'static str,
    /// The body of `uint shuffle_xor(uint word, uint mask)`.
    body: &'static str,
}

/// Intel's compiler picks a size for each kernel unless it is told one. NVIDIA's has no subgroups, but takes PTX.
static KINDS: [Subgroups; 3] = [
    Subgroups {
        extension: "cl_intel_required_subgroup_size",
        attribute: " __attribute__((intel_reqd_sub_group_size(32)))",
        body: "return intel_sub_group_shuffle_xor(word, mask);",
    },
    Subgroups {
        extension: "cl_khr_subgroup_shuffle",
        attribute: "",
        body: "return sub_group_shuffle_xor(word, mask);",
    },
    Subgroups {
        extension: "cl_nv_device_attribute_query",
        attribute: "",
        body: r#"asm volatile("shfl.sync.bfly.b32 %0, %0, %1, 31, -1;" : "+r"(word) : "r"(mask)); return word;"#,
    },
];

impl Subgroups {
    /// OpenCL promises neither the size of subgroups nor which items they have, so a kernel has to show that.
    pub fn of(context: &Context) -> Option<&'static Self> {
        let extensions = context.device.extensions().ok()?;
        let mut listed = KINDS.iter().filter(|kind| extensions.split(' ').any(|own| own == kind.extension));
        listed.find(|kind| kind.shuffles_in_warps(context) == Some(true))
    }

    pub fn function(&self) -> String {
        format!("uint shuffle_xor(uint word, uint mask) {{ {} }}", self.body)
    }

    fn shuffles_in_warps(&self, context: &Context) -> Option<bool> {
        const ITEMS: usize = 2 * Warps::ITEMS as usize;
        let (function, attribute, mask) = (self.function(), self.attribute, Warps::ITEMS as u32 - 1);
        let source = format!(
            "{function}\n__kernel __attribute__((reqd_work_group_size({ITEMS}, 1, 1))){attribute}\n\
             void probe(__global uint *to) {{ to[get_local_id(0)] = shuffle_xor(get_local_id(0), {mask}); }}"
        );
        let (kernel, mut others) = (Kernel::create(&context.build_source(&source).ok()?, "probe").ok()?, [0u32; ITEMS]);
        // SAFETY: the kernel writes a word for each item, which the buffer has, and the read waits for it.
        unsafe {
            let queue = CommandQueue::create(&context.raw, context.device.id(), 0).ok()?;
            let buffer = Buffer::<u32>::create(&context.raw, CL_MEM_WRITE_ONLY, ITEMS, std::ptr::null_mut()).ok()?;
            kernel.set_arg(0, &buffer.get()).ok()?;
            queue.enqueue_nd_range_kernel(kernel.get(), 1, std::ptr::null(), &ITEMS, &ITEMS, &[]).ok()?;
            queue.enqueue_read_buffer(&buffer, CL_BLOCKING, 0, &mut others, &[]).ok()?;
        }
        Some(others.into_iter().zip(0..).all(|(other, item)| other == item ^ mask))
    }
}
