//! RGBA 2D images as kernel arguments. An image shares its buffer's memory where the device can do that, and is
//! otherwise a copy that is filled before each launch and stored after one that writes it.

use std::ptr::{null, null_mut};

use opencl3::command_queue::{enqueue_copy_buffer_to_image, enqueue_copy_image_to_buffer};
use opencl3::event::Event;
use opencl3::memory::{
    CL_BUFFER_CREATE_TYPE_REGION, CL_FLOAT, CL_HALF_FLOAT, CL_MEM_OBJECT_IMAGE2D, CL_MEM_READ_WRITE, CL_RGBA,
    create_image, create_sub_buffer,
};
use opencl3::types::{cl_buffer_region, cl_command_queue, cl_image_desc, cl_image_format, cl_mem};

use super::context::Context;
use super::driver::MemObject;
use super::queue::{OpenClQueue, status_of};
use crate::error::{Error, ErrorKind, Result};

/// A line `// image SLOT: DTYPE[HEIGHT, WIDTH, 4]` of a kernel's source.
pub(super) struct ImageParam {
    pub slot: usize,
    pub lane_bytes: usize,
    pub height: usize,
    pub width: usize,
}

impl ImageParam {
    /// Such lines stand first in the source.
    pub fn declared_in(source: &str) -> Result<Vec<Self>> {
        let lines = source.trim_start().lines().map_while(|line| line.trim().strip_prefix("// image "));
        let wrong = |line| {
            Error::new(ErrorKind::Parse, format!("`// image {line}` is not like `// image 0: f16[HEIGHT, WIDTH, 4]`"))
        };
        lines.map(|line| Self::parse(line).ok_or_else(|| wrong(line))).collect()
    }

    fn parse(line: &str) -> Option<Self> {
        let words: Vec<&str> = line.split([':', '[', ',', ']', ' ']).filter(|word| !word.is_empty()).collect();
        let [slot, dtype @ ("f16" | "f32"), height, width, "4"] = words[..] else { return None };
        let lane_bytes = if dtype == "f16" { 2 } else { 4 };
        Some(Self { slot: slot.parse().ok()?, lane_bytes, height: height.parse().ok()?, width: width.parse().ok()? })
    }

    pub fn bytes(&self) -> Option<u64> {
        Some(self.height.checked_mul(self.width)?.checked_mul(4 * self.lane_bytes)? as u64)
    }
}

pub(super) struct Image {
    image: MemObject,
    /// The part of the buffer that it shares, if it does.
    shared: Option<MemObject>,
    buffer: cl_mem,
    offset: usize,
    extent: [usize; 3],
}

fn can_share(context: &Context, offset: usize, texel_bytes: usize, width: usize) -> Option<()> {
    let device = &context.device;
    device.extensions().ok()?.split(' ').find(|&name| name == "cl_khr_image2d_from_buffer")?;
    let starts = [
        device.mem_base_addr_align().ok()? as usize / 8,
        device.image_base_address_alignment().ok()? as usize * texel_bytes,
    ];
    let aligned = starts.iter().all(|&bytes| offset.is_multiple_of(bytes.max(1)));
    (aligned && width.is_multiple_of(device.image_pitch_alignment().ok()?.max(1) as usize)).then_some(())
}

pub(super) unsafe extern "C" fn create(
    queue: &OpenClQueue,
    buffer: cl_mem,
    offset: usize,
    lane_bytes: usize,
    height: usize,
    width: usize,
    result: &mut Option<Box<Image>>,
) -> i32 {
    let (context, pitch) = (&queue.context, 4 * lane_bytes * width);
    let format = cl_image_format {
        image_channel_order: CL_RGBA,
        image_channel_data_type: if lane_bytes == 2 { CL_HALF_FLOAT } else { CL_FLOAT },
    };
    let make = || {
        let region = cl_buffer_region { origin: offset, size: pitch * height };
        let part = can_share(context, offset, 4 * lane_bytes, width).map(|()| {
            // SAFETY: the rule passes a live buffer and a region inside it.
            unsafe {
                create_sub_buffer(buffer, CL_MEM_READ_WRITE, CL_BUFFER_CREATE_TYPE_REGION, (&raw const region).cast())
            }
        });
        let shared = part.transpose()?.map(MemObject);
        let description = cl_image_desc {
            image_type: CL_MEM_OBJECT_IMAGE2D,
            image_width: width,
            image_height: height,
            image_depth: 1,
            image_array_size: 1,
            image_row_pitch: if shared.is_some() { pitch } else { 0 },
            image_slice_pitch: 0,
            num_mip_levels: 0,
            num_samples: 0,
            buffer: shared.as_ref().map_or(null_mut(), |part| part.0),
        };
        // SAFETY: the format and the description are whole, and the context is live.
        let image = MemObject(unsafe {
            create_image(context.raw.get(), CL_MEM_READ_WRITE, &format, &description, null_mut())
        }?);
        Ok(Box::new(Image { image, shared, buffer, offset, extent: [width, height, 1] }))
    };
    status_of(make().map(|image| *result = Some(image)))
}

pub(super) extern "C" fn release(_image: Box<Image>) {}

pub(super) extern "C" fn handle(image: &Image, result: &mut cl_mem) -> i32 {
    *result = image.image.0;
    0
}

pub(super) unsafe extern "C" fn fill(queue: cl_command_queue, image: &Image) -> i32 {
    let Image { image, shared: None, buffer, offset, extent } = image else { return 0 };
    // SAFETY: the buffer is bound to the replay, and holds the image's bytes from the offset on.
    let event = unsafe {
        enqueue_copy_buffer_to_image(queue, *buffer, image.0, *offset, [0; 3].as_ptr(), extent.as_ptr(), 0, null())
    };
    status_of(event.map(Event::new))
}

pub(super) unsafe extern "C" fn store(queue: cl_command_queue, image: &Image) -> i32 {
    let Image { image, shared: None, buffer, offset, extent } = image else { return 0 };
    // SAFETY: as in `fill`.
    let event = unsafe {
        enqueue_copy_image_to_buffer(queue, image.0, *buffer, [0; 3].as_ptr(), extent.as_ptr(), *offset, 0, null())
    };
    status_of(event.map(Event::new))
}
