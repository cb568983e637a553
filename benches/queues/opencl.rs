//! A chain of tiny launches: replayed by uopc, enqueued by hand, and recorded in a `cl_khr_command_buffer`.
#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::ptr::{null, null_mut};

use opencl3::command_queue::CommandQueue;
use opencl3::context::Context;
use opencl3::device::{CL_DEVICE_TYPE_ALL, Device, get_all_devices};
use opencl3::kernel::Kernel;
use opencl3::memory::{Buffer, CL_MEM_READ_WRITE, ClMem};
use opencl3::program::Program;

use crate::{chain_instance, medians};

type Handle = *mut c_void;
type Sizes = *const usize;

const SOURCE: &str = "__kernel void next(__global float *to, __global const float *from) {
    vstore16(vload16(0, from) + 1.0f, 0, to);
}";

/// The signatures are those of version 0.9.0 of the extension, as in PoCL 3.
unsafe fn record(
    loader: &libloading::Library,
    device: &Device,
    queue: Handle,
    kernels: &[Kernel],
) -> Option<impl Fn() -> i32> {
    device.version().ok().filter(|version| {
        version.contains("PoCL") && device.driver_version().is_ok_and(|driver| driver.starts_with("3."))
    })?;
    // SAFETY: each function is given its own signature, and live handles.
    unsafe {
        let find = loader
            .get::<unsafe extern "C" fn(Handle, *const i8) -> Handle>("clGetExtensionFunctionAddressForPlatform")
            .ok()?;
        let find =
            |name: &CStr| Some(find(device.platform().ok()?, name.as_ptr().cast())).filter(|found| !found.is_null());
        let create: extern "C" fn(u32, *const Handle, Handle, Handle) -> Handle =
            std::mem::transmute(find(c"clCreateCommandBufferKHR")?);
        let launch: extern "C" fn(
            Handle,
            Handle,
            Handle,
            Handle,
            u32,
            Sizes,
            Sizes,
            Sizes,
            u32,
            *const u32,
            *mut u32,
            Handle,
        ) -> i32 = std::mem::transmute(find(c"clCommandNDRangeKernelKHR")?);
        let finalise: extern "C" fn(Handle) -> i32 = std::mem::transmute(find(c"clFinalizeCommandBufferKHR")?);
        let enqueue: extern "C" fn(u32, Handle, Handle, u32, Handle, Handle) -> i32 =
            std::mem::transmute(find(c"clEnqueueCommandBufferKHR")?);
        let (buffer, none, mut point) = (create(1, &queue, null_mut(), null_mut()), null_mut(), 0);
        for call in 0..1000 {
            let last = point;
            let (count, before) = if call == 0 { (0, null()) } else { (1, &raw const last) };
            assert_eq!(
                launch(buffer, none, none, kernels[call % 2].get(), 1, null(), &1, &1, count, before, &mut point, none),
                0
            );
        }
        assert_eq!(finalise(buffer), 0);
        Some(move || enqueue(0, none, buffer, 0, none, none))
    }
}

pub fn launches() -> uopc::Result<()> {
    let mut instance = match chain_instance("opencl") {
        Ok(instance) => instance,
        Err(error) => {
            println!("opencl: skipped: {error}");
            return Ok(());
        }
    };
    let device = Device::new(get_all_devices(CL_DEVICE_TYPE_ALL).unwrap()[0]);
    let context = Context::from_device(&device).unwrap();
    let program = Program::create_and_build_from_source(&context, SOURCE, "").unwrap();
    let (queue, kernels) =
        (CommandQueue::create_default(&context, 0).unwrap(), [0, 1].map(|_| Kernel::create(&program, "next").unwrap()));
    // SAFETY: the kernel takes two buffers of 16 floats, and the function has the signature of OpenCL 1.2.
    unsafe {
        let buffers = [0, 1].map(|_| Buffer::<f32>::create(&context, CL_MEM_READ_WRITE, 16, null_mut()).unwrap());
        for (kernel, argument) in [(0, 0), (0, 1), (1, 0), (1, 1)] {
            kernels[kernel].set_arg(argument as u32, &buffers[kernel ^ argument].get()).unwrap();
        }
        let loader = libloading::Library::new("libOpenCL.so.1").unwrap();
        // `opencl3` would ask for an event with each launch, which costs more.
        let enqueue = loader
            .get::<extern "C" fn(Handle, Handle, u32, Sizes, Sizes, Sizes, u32, Handle, Handle) -> i32>(
                "clEnqueueNDRangeKernel",
            )
            .unwrap();
        let finish = |status: i32| {
            assert_eq!((status, queue.finish().is_ok()), (0, true));
            Ok(())
        };
        let launch =
            |call: usize| enqueue(queue.get(), kernels[call % 2].get(), 1, null(), &1, &1, 0, null_mut(), null_mut());
        let mut by_hand = || finish((0..1000).fold(0, |status, call| status | launch(call)));
        let [replayed, plain] = medians(301, [&mut || instance.run(), &mut by_hand])?;
        println!(
            "opencl: a chain of 1,000 launches in {replayed:.0} us, and by hand in {plain:.0} us ({:.2} times)",
            replayed / plain
        );
        if let Some(recorded) = record(&loader, &device, queue.get(), &kernels) {
            let [recorded, plain] = medians(101, [&mut || finish(recorded()), &mut by_hand])?;
            println!("opencl: as a cl_khr_command_buffer it takes {:.2} times as long as by hand", recorded / plain);
        }
    }
    Ok(())
}
