//! An embedder's own context, stream and memory. This needs a GPU.
#![allow(unsafe_code)]

use std::ffi::c_void;
use std::ptr::null_mut;

use libloading::Library;
use uopc::backends::cuda::Cuda;
use uopc::exec::Foreign;
use uopc::uop::DType;
use uopc::{Device, Registry};

use crate::card::{doubled, unfused};

type Handle = *mut c_void;

/// Calls a function of the driver, which must succeed.
macro_rules! call {
    ($driver:expr, $name:literal($($argument:expr => $type:ty),*)) => {
        assert_eq!($driver.get::<unsafe extern "C" fn($($type),*) -> i32>($name).unwrap()($($argument),*), 0, $name)
    };
}

pub fn a_replay_runs_in_order_on_the_callers_stream(_: Device) {
    runs_in_order(true);
}

/// That is the stream for which DLPack's producers make a tensor ready.
pub fn a_replay_runs_in_order_with_the_default_stream(_: Device) {
    runs_in_order(false);
}

pub fn lent_memory_is_checked_by_its_address(device: Device) {
    let mut instance = device.compile_with(&doubled(), &unfused()).unwrap().instantiate().unwrap();
    instance.set_var("n", 4096).unwrap();
    let mut submit = |x: u64, y: u64| {
        for (name, address) in [("x", x), ("y", y)] {
            // SAFETY: each pair is refused, so nothing touches the addresses.
            let buffer = unsafe { device.wrap(Cuda::new().borrow(0, address, 4096 * 4)?) };
            instance.bind(name, &buffer.bitcast(DType::F32)?)?;
        }
        instance.submit()
    };
    assert!(submit(1 << 20, (1 << 20) + 4095 * 4).unwrap_err().to_string().contains("bound to the same memory"));
    assert!(submit(1 << 20, (2 << 20) + 2).unwrap_err().to_string().contains("multiple of 4 bytes"));
}

pub fn the_callers_memory_is_written_and_read(device: Device) {
    let own = device.allocate(DType::I32, 4).unwrap();
    let span = Foreign { handle: own.address().unwrap() + 4, bytes: 8, is_on_host: false };
    // SAFETY: the span lies inside a buffer, which is its owner.
    let lent = unsafe { span.to_buffer(&device, DType::I32, own.clone()) }.unwrap();
    lent.write(&[7i32, 9]).unwrap();
    assert_eq!((lent.read::<i32>().unwrap(), own.read::<i32>().unwrap()), (vec![7, 9], vec![0, 7, 9, 0]));
}

fn runs_in_order(has_stream: bool) {
    const BYTES: usize = 4096 * 4;
    /// Setting this much keeps the stream busy for longer than a replay takes to start.
    const BALLAST: usize = 1 << 30;
    // SAFETY: the calls follow cuda.h, and all that uopc makes is dropped before what it borrows.
    unsafe {
        let driver = Library::new("libcuda.so.1").unwrap();
        let (mut context, mut stream, mut start, mut current): (Handle, Handle, u64, Handle) =
            (null_mut(), null_mut(), 0, null_mut());
        call!(driver, "cuCtxCreate_v2"(&mut context => &mut Handle, 0 => u32, 0 => i32));
        if has_stream {
            call!(driver, "cuStreamCreate"(&mut stream => &mut Handle, 1 => u32));
        }
        call!(driver, "cuMemAlloc_v2"(&mut start => &mut u64, 2 * BYTES + BALLAST => usize));
        let (x, y, ballast) = (start, start + BYTES as u64, start + 2 * BYTES as u64);
        {
            let backend = Cuda::new().with_context(context);
            let backend = if has_stream { backend.with_stream(stream) } else { backend };
            let device = Registry::empty().register(backend.clone()).open("cuda").unwrap();
            let mut instance = device.compile_with(&doubled(), &unfused()).unwrap().instantiate().unwrap();
            for (name, address) in [("x", x), ("y", y)] {
                let buffer = device.wrap(backend.borrow(0, address, BYTES).unwrap());
                instance.bind(name, &buffer.bitcast(DType::F32).unwrap()).unwrap();
            }
            instance.set_var("n", 4096).unwrap();
            for value in [1f32, 2.5, -7.0] {
                let mut got = [0f32; 4096];
                call!(driver, "cuMemsetD8Async"(ballast => u64, 0 => u8, BALLAST => usize, stream => Handle));
                call!(driver, "cuMemsetD32Async"(x => u64, value.to_bits() => u32, 4096 => usize, stream => Handle));
                instance.submit().unwrap();
                call!(driver, "cuMemcpyDtoHAsync_v2"(got.as_mut_ptr() => *mut f32, y => u64, BYTES => usize, stream => Handle));
                call!(driver, "cuStreamSynchronize"(stream => Handle));
                assert!(got == [4.0 * value; 4096]);
                assert!(instance.read::<f32>("y").unwrap() == got);
            }
        }
        // What was lent is still the caller's.
        call!(driver, "cuCtxGetCurrent"(&mut current => &mut Handle));
        assert_eq!(current, context);
        call!(driver, "cuMemFree_v2"(start => u64));
        if has_stream {
            call!(driver, "cuStreamDestroy_v2"(stream => Handle));
        }
        call!(driver, "cuCtxDestroy_v2"(context => Handle));
    }
}
