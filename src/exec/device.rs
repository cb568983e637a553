//! An open device.
#![allow(unsafe_code)]

use std::fmt;
use std::fs::File;
use std::path::Path;
use std::sync::Arc;

use super::allocation::{Allocation, Origin};
use super::allocator::Allocator;
use super::host_memory::MappedFile;
use super::{Buffer, CompileOptions, Compiled, Description, Driver, Image, Memory, Registry};
use crate::error::{Result, ensure};
use crate::lower::Target;
use crate::uop::{DType, Program, limits};

/// An open device: it compiles programs and holds buffers. A clone is the same device.
#[derive(Clone)]
pub struct Device(pub(super) Arc<OpenDevice>);

pub(super) struct OpenDevice {
    name: String,
    description: Description,
    allocator: Allocator,
    driver: Arc<dyn Driver>,
    registry: Registry,
}

impl Device {
    pub(super) fn new(name: &str, driver: Arc<dyn Driver>, registry: Registry) -> Self {
        let description = driver.description();
        let allocator = Allocator::new(driver.clone(), &description.queues);
        Self(Arc::new(OpenDevice { name: name.into(), description, allocator, driver, registry }))
    }

    /// The name that it was opened by.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// What it can do.
    pub fn description(&self) -> &Description {
        &self.0.description
    }

    /// What its kernels are lowered for; `None` if it takes them unlowered.
    pub fn target(&self) -> Option<&Target> {
        self.0.description.target.as_ref()
    }

    /// The registry that it came from, which opens the other devices that a program names.
    pub fn registry(&self) -> &Registry {
        &self.0.registry
    }

    pub(super) fn driver(&self) -> &dyn Driver {
        &*self.0.driver
    }

    pub(super) fn allocator(&self) -> &Allocator {
        &self.0.allocator
    }

    /// Whether its commands can use the memory of `other` as their own.
    pub(crate) fn can_use(&self, other: &Device) -> bool {
        Arc::ptr_eq(&self.0, &other.0) || [self, other].iter().all(|device| device.description().queues.host_memory)
    }

    /// Compiles a program with the usual options.
    pub fn compile(&self, program: &Program) -> Result<Compiled> {
        self.compile_with(program, &CompileOptions::default())
    }

    /// Lowers, encodes and compiles a program. Its buffers lie on this device, unless they name another.
    pub fn compile_with(&self, program: &Program, options: &CompileOptions) -> Result<Compiled> {
        Compiled::new(self, program, options)
    }

    /// A buffer of `size` elements, all zeros.
    pub fn allocate(&self, dtype: DType, size: u64) -> Result<Buffer> {
        let (buffer, zeroed) = self.allocate_unspecified(dtype, size)?;
        if !zeroed {
            buffer.clear()?;
        }
        Ok(buffer)
    }

    /// A buffer, and whether it is all zeros.
    pub(super) fn allocate_unspecified(&self, dtype: DType, size: u64) -> Result<(Buffer, bool)> {
        ensure!(
            self.description().queues.rules.is_some(),
            Unsupported,
            "device {} is read-only: map a file instead",
            self.name()
        );
        ensure!(!dtype.is_vector() && dtype != DType::VOID, Binding, "a buffer holds scalars, not {dtype}");
        ensure!(size <= limits::ELEMENTS, Limit, "{size} elements are past the limit of {}", limits::ELEMENTS);
        let bytes = size as usize * dtype.bytes();
        let (memory, zeroed) = self.allocator().take(bytes)?;
        Ok((Buffer { allocation: Allocation::new(self, memory, Origin::Allocator), bytes: 0..bytes, dtype }, zeroed))
    }

    /// A read-only buffer of `u8` over a whole file, for `disk` and other devices whose memory is the host's.
    /// The file must not be changed or cut short while the buffer lasts.
    pub fn map(&self, path: impl AsRef<Path>) -> Result<Buffer> {
        ensure!(
            self.description().queues.host_memory,
            Unsupported,
            "device {} cannot use a file in place",
            self.name()
        );
        Ok(self.adopt(Box::new(MappedFile::open(path.as_ref())?), Origin::ReadOnly))
    }

    /// Like [`Device::map`], over a part of an open file; `None` where the device or the file does not allow that.
    pub(crate) fn map_part(&self, file: &File, offset: u64, bytes: u64) -> Option<Buffer> {
        let mapped = self.description().queues.host_memory.then(|| MappedFile::part(file, offset, bytes))??;
        Some(self.adopt(Box::new(mapped), Origin::ReadOnly))
    }

    /// A buffer of `u8` over the caller's own memory, which is dropped when no buffer or replay needs it any more.
    ///
    /// # Safety
    ///
    /// The memory's handle must be valid on this device, and nothing but this library may touch the memory while a
    /// replay that uses it is in flight.
    pub unsafe fn wrap(&self, memory: impl Memory + 'static) -> Buffer {
        self.adopt(Box::new(memory), Origin::Foreign)
    }

    pub(super) fn adopt(&self, memory: Box<dyn Memory>, origin: Origin) -> Buffer {
        Buffer { bytes: 0..memory.bytes(), allocation: Allocation::new(self, memory, origin), dtype: DType::U8 }
    }

    /// Loads the kernels of an image, in place of the device that it was built for. It needs no C compiler. Of the
    /// options, only `threads`, `timeline_start`, `communicator` and those on time-outs count.
    ///
    /// # Safety
    ///
    /// An image is machine code and native calls. It must be one that [`Registry::build`] made, unchanged.
    pub unsafe fn load(&self, image: &Image, options: &CompileOptions) -> Result<Compiled> {
        // SAFETY: the caller vouches for it.
        unsafe { image.load(self, options) }
    }

    /// Waits for the caller's own work on it. Do so before dropping a buffer that a non-blocking stream may still read.
    pub fn synchronise(&self) -> Result<()> {
        self.driver().synchronise()
    }

    /// Frees the memory that it keeps for later allocations.
    pub fn release_cached_memory(&self) {
        self.allocator().release();
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Device({})", self.name())
    }
}
