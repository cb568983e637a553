//! The requests of the ION and FastRPC drivers, laid out as on a 64-bit kernel.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;

/// The argument of a request, which the driver both reads and writes.
pub(super) trait Request: Sized {
    const DRIVER: u8;
    const NUMBER: u8;

    /// # Safety
    ///
    /// Each address in it must be valid for what the driver does with it.
    unsafe fn send(mut self, device: &File) -> io::Result<Self> {
        let code = 3 << 30 | (size_of::<Self>() as u32) << 16 | u32::from(Self::DRIVER) << 8 | u32::from(Self::NUMBER);
        // SAFETY: the code states the argument's size, and the caller vouches for its contents.
        let status = unsafe { libc::ioctl(device.as_raw_fd(), code as _, &raw mut self) };
        if status == 0 {
            Ok(self)
        } else {
            Err(io::Error::from_raw_os_error(if status < 0 { errno() } else { status }))
        }
    }
}

fn errno() -> i32 {
    io::Error::last_os_error().raw_os_error().unwrap_or(libc::EIO)
}

macro_rules! requests {
    ($($name:ident $driver:literal $number:literal { $($field:ident: $type:ty),* })*) => {$(
        #[derive(Default)]
        #[repr(C)]
        pub(super) struct $name { $(pub $field: $type),* }

        impl Request for $name {
            const DRIVER: u8 = $driver;
            const NUMBER: u8 = $number;
        }
    )*};
}

requests! {
    IonAllocate b'I' 0 { bytes: u64, alignment: u64, heaps: u32, flags: u32, handle: i32 }
    IonFree b'I' 1 { handle: i32 }
    IonShare b'I' 4 { handle: i32, file: i32 }
    Invoke b'R' 1 { handle: u32, shape: u32, arguments: u64 }
    MapRemote b'R' 2 { file: i32, flags: u32, host_address: u64, bytes: u64, remote_address: u64 }
    Init b'R' 6 { flags: u32, shell: u64, shell_bytes: u32, shell_file: i32, heap: u64, heap_bytes: u32, heap_file: i32 }
    InvokeWithFiles b'R' 7 { handle: u32, shape: u32, arguments: u64, files: u64, attributes: u64 }
    SelectChannel b'R' 8 { channel: u32 }
    Control b'R' 12 { request: u32, values: [u32; 2] }
}

/// One argument of a remote call.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub(super) struct Argument {
    address: u64,
    bytes: u64,
}

impl Argument {
    pub fn input<T>(data: &[T]) -> Self {
        Self { address: if data.is_empty() { 0 } else { data.as_ptr() as u64 }, bytes: size_of_val(data) as u64 }
    }

    pub fn output<T>(data: &mut [T]) -> Self {
        Self { address: data.as_mut_ptr() as u64, bytes: size_of_val(data) as u64 }
    }
}

/// The word that tells the other side a call's method, and how many arguments of each kind it has.
pub(super) const fn shape(method: u32, inputs: u32, outputs: u32, files: u32) -> u32 {
    method << 24 | inputs << 16 | outputs << 8 | files
}

/// Calls a method of a remote object.
pub(super) fn invoke(
    device: &File,
    handle: u32,
    method: u32,
    inputs: &[&[u8]],
    outputs: &mut [&mut [u8]],
) -> io::Result<()> {
    let shape = shape(method, inputs.len() as u32, outputs.len() as u32, 0);
    let inputs = inputs.iter().map(|data| Argument::input(data));
    let arguments: Vec<Argument> = inputs.chain(outputs.iter_mut().map(|data| Argument::output(data))).collect();
    let arguments = if arguments.is_empty() { 0 } else { arguments.as_ptr() as u64 };
    // SAFETY: the arguments are as many as the shape says, and each is a slice that outlives the call.
    unsafe { Invoke { handle, shape, arguments }.send(device) }.map(drop)
}

pub(super) fn words(values: &[u32]) -> Vec<u8> {
    values.iter().flat_map(|value| value.to_le_bytes()).collect()
}

/// Word `position` of some bytes, if they have it.
pub(super) fn word(bytes: &[u8], position: usize) -> Option<u32> {
    bytes.as_chunks().0.get(position).copied().map(u32::from_le_bytes)
}
