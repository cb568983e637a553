//! Runs kernels on a Qualcomm compute DSP, through Android's FastRPC and ION drivers. It has met no hardware.
#![allow(unsafe_code)]

mod ioctl;
mod ion;
mod listener;

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::sync::{Arc, Mutex};

use ioctl::{Argument, Control, Init, InvokeWithFiles, Request, SelectChannel, invoke, shape, word, words};
use ion::{Ion, IonBuffer, Place};
use listener::Listener;

use super::FASTRPC_BUFFERS;
use super::dialect::MARGIN;
use super::queue::{Loaded, Machine, Work};
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::exec::Memory;
use crate::exec::kit::lock;

const ION_PATH: &str = "/dev/ion";
const RPC_PATH: &str = "/dev/adsprpc-smd";
/// The program that the DSP starts a process with.
const SHELL_PATH: &str = "/dsp/cdsp/fastrpc_shell_3";

const COMPUTE_CHANNEL: u32 = 3;
const QUERY_KERNEL_ALLOCATION: u32 = 3;
const CREATE_PROCESS: u32 = 1;
const LOADER_HANDLE: u32 = 0;
const PROCESS_HANDLE: u32 = 4;
/// The method that `c/entry.c` runs its kernel for.
const RUN_KERNEL: u32 = 2;
const LOG_BYTES: usize = 255;

pub(super) struct FastRpc {
    ion: Arc<Ion>,
    /// One launch runs at a time. There is no session after one has failed.
    session: Mutex<Option<Session>>,
    shell: IonBuffer,
}

/// A process on the DSP.
struct Session {
    device: Arc<File>,
    library: Arc<Mutex<Vec<u8>>>,
}

fn device_error(doing: &str) -> impl Fn(io::Error) -> Error {
    move |error| {
        let kind = if error.kind() == io::ErrorKind::OutOfMemory { ErrorKind::OutOfMemory } else { ErrorKind::Device };
        Error::new(kind, format!("cannot {doing}: {error}"))
    }
}

impl FastRpc {
    pub fn open() -> Result<Self> {
        let ion = Ion::new(File::open(ION_PATH).map_err(device_error(&format!("open {ION_PATH}")))?);
        let program = std::fs::read(SHELL_PATH).map_err(device_error(&format!("read {SHELL_PATH}")))?;
        let shell =
            ion.allocate(program.len().next_multiple_of(4096), 0).map_err(device_error("allocate ION memory"))?;
        // SAFETY: the buffer is new, and at least as long.
        unsafe { std::ptr::copy_nonoverlapping(program.as_ptr(), shell.handle() as *mut u8, program.len()) };
        let this = Self { ion, session: Mutex::new(None), shell };
        let session = this.connect().map_err(device_error(&format!("start a process through {RPC_PATH}")))?;
        Ok(Self { session: Mutex::new(Some(session)), ..this })
    }

    fn connect(&self) -> io::Result<Session> {
        let device = Arc::new(File::options().read(true).custom_flags(libc::O_NONBLOCK).open(RPC_PATH)?);
        let shell_file = self.ion.place(self.shell.handle()).map_or(-1, |place| place.file);
        let (shell, shell_bytes) = (self.shell.handle(), self.shell.bytes() as u32);
        // SAFETY: the only address is the shell's, which outlives the session.
        unsafe {
            SelectChannel { channel: COMPUTE_CHANNEL }.send(&device)?;
            Control { request: QUERY_KERNEL_ALLOCATION, ..Default::default() }.send(&device)?;
            Init { flags: CREATE_PROCESS, shell, shell_bytes, shell_file, ..Default::default() }.send(&device)?;
        }
        let session = Session { device, library: Arc::default() };
        invoke(&session.device, listener::HANDLE, 3, &[], &mut [])?;
        let listener = Listener::new(&session.device, &session.library);
        std::thread::Builder::new().name("uopc-fastrpc".into()).spawn(|| listener.serve())?;
        Ok(session)
    }

    fn launch(&self, kernel: &Loaded, buffers: &[u64], variables: &[u64]) -> Result<u64> {
        let (name, count) = (&kernel.name, buffers.len());
        ensure!(
            count <= FASTRPC_BUFFERS,
            Unsupported,
            "FastRPC passes {FASTRPC_BUFFERS} buffers, and {name:?} has {count}"
        );
        let places: Option<Vec<Place>> = buffers.iter().map(|&address| self.ion.place(address)).collect();
        let places = places.ok_or_else(|| Error::new(ErrorKind::Binding, "a buffer is not in ION memory"))?;
        let mut current = lock(&self.session);
        // The DSP may have dropped an idle process. Only opening is tried again: a kernel must not run twice.
        let opened = current.take().and_then(|session| Some((session.open(&kernel.library).ok()?, session)));
        let reopen = || self.connect().and_then(|session| Ok((session.open(&kernel.library)?, session)));
        let (handle, session) = opened.map_or_else(reopen, Ok).map_err(device_error(&format!("load {name:?}")))?;
        let microseconds = session.call(handle, &places, variables).map_err(device_error(&format!("run {name:?}")))?;
        *current = session.close(handle).is_ok().then_some(session);
        Ok(microseconds)
    }
}

impl Session {
    /// Has the DSP's loader read the library, and returns the handle of its `entry`.
    fn open(&self, library: &[u8]) -> io::Result<u32> {
        *lock(&self.library) = library.to_vec();
        let address = format!("file:///{}?entry&_modver=1.0&_dom=cdsp\0", listener::LIBRARY);
        let (sizes, mut result, mut log) = (words(&[address.len() as u32, LOG_BYTES as u32]), [0; 8], [0; LOG_BYTES]);
        invoke(&self.device, LOADER_HANDLE, 0, &[&sizes, address.as_bytes()], &mut [&mut result, &mut log])?;
        let handle = word(&result, 0).filter(|_| word(&result, 1).is_some_and(|status| status as i32 >= 0));
        handle.ok_or_else(|| io::Error::other(String::from_utf8_lossy(&log).trim_end_matches('\0')))
    }

    /// The arguments are those that `c/entry.c` describes.
    fn call(&self, handle: u32, places: &[Place], variables: &[u64]) -> io::Result<u64> {
        let sizes = places.iter().map(|place| place.file_bytes.into());
        let values: Vec<u64> = sizes.chain(variables.iter().copied()).collect();
        let (offsets, mut microseconds) = (places.iter().map(|place| place.offset).collect::<Vec<_>>(), [0u64]);
        let mut arguments =
            vec![Argument::input(&values), Argument::input(&offsets), Argument::output(&mut microseconds)];
        let files: Vec<i32> = arguments.iter().map(|_| -1).chain(places.iter().map(|place| place.file)).collect();
        let attributes: Vec<u32> = files.iter().map(|&file| u32::from(file >= 0)).collect();
        arguments.resize(files.len(), Argument::default());
        let request = InvokeWithFiles {
            handle,
            shape: shape(RUN_KERNEL, 2, 1, places.len() as u32),
            arguments: arguments.as_ptr() as u64,
            files: files.as_ptr() as u64,
            attributes: attributes.as_ptr() as u64,
        };
        // SAFETY: the three arrays are as long as the shape says, and outlive the call with all that they point to.
        unsafe { request.send(&self.device) }.map(|_| microseconds[0])
    }

    fn close(&self, handle: u32) -> io::Result<()> {
        invoke(
            &self.device,
            LOADER_HANDLE,
            1,
            &[&words(&[handle, LOG_BYTES as u32])],
            &mut [&mut [0; 8], &mut [0; LOG_BYTES]],
        )
    }
}

impl Drop for Session {
    /// Ends the process, which also wakes the listener.
    fn drop(&mut self) {
        _ = invoke(&self.device, PROCESS_HANDLE, 2, &[], &mut []);
    }
}

impl Machine for FastRpc {
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(self.ion.allocate(bytes, MARGIN).map_err(device_error("allocate ION memory"))?))
    }

    fn load(&self, name: &str, library: &[u8]) -> Result<Loaded> {
        Ok(Loaded { name: name.into(), library: library.to_vec(), mapped: None })
    }

    fn counter(&self) -> &'static str {
        "device_us"
    }

    fn run(&self, work: &[Work<'_>]) -> Result<u64> {
        let run = |item: &Work<'_>| match *item {
            Work::Launch { kernel, buffers, variables } => self.launch(kernel, buffers, variables),
            Work::Copy { to, from, bytes } => {
                // SAFETY: they are regions of this size, in memory that the host has mapped.
                unsafe { std::ptr::copy(from as *const u8, to as *mut u8, bytes as usize) };
                Ok(0)
            }
        };
        work.iter().map(run).sum()
    }
}
