//! What a card or a loader sees of a code object.

use std::sync::Mutex;

use object::{Object, ObjectSegment, ObjectSymbol};

use super::number;
use crate::error::{Error, ErrorKind, Result, ensure};
use crate::exec::{Memory, lock};
use crate::models::machine::Machine;
use crate::models::space::Block;
use crate::models::twin::{HostKernel, Launch};

/// A kernel descriptor, as LLVM's guide to AMDGPU lays it out.
#[derive(Clone, PartialEq)]
pub(super) struct Descriptor {
    pub group_bytes: u64,
    pub private_bytes: u64,
    pub argument_bytes: u64,
    pub entry_offset: u64,
    /// The resource registers 1, 2 and 3.
    pub resources: [u64; 3],
    pub has_waves_of_32: bool,
}

impl Descriptor {
    pub fn new(bytes: &[u8]) -> Self {
        let word = |at: usize| number(&bytes[at..at + 4]);
        Self {
            group_bytes: word(0),
            private_bytes: word(4),
            argument_bytes: word(8),
            entry_offset: number(&bytes[16..24]),
            resources: [word(48), word(52), word(44)],
            has_waves_of_32: bytes[57] & 4 != 0,
        }
    }
}

#[derive(PartialEq)]
pub(super) struct Kernel {
    pub instructions: Vec<u8>,
    pub descriptor: Descriptor,
    /// Where the descriptor is in the image.
    pub offset: u64,
}

pub(super) struct Binary {
    pub image: Vec<u8>,
    symbols: Vec<(String, u64, u64)>,
}

impl Binary {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let failed = |error: object::Error| Error::new(ErrorKind::Device, format!("no code object: {error}"));
        let (file, mut image) =
            (object::read::elf::ElfFile64::<object::Endianness>::parse(bytes).map_err(failed)?, Vec::new());
        const GFX1100: u8 = 0x41;
        ensure!(bytes[48] == GFX1100, Device, "the code is not for gfx1100");
        for segment in file.segments() {
            image.resize(segment.address() as usize, 0);
            image.extend(segment.data().map_err(failed)?);
        }
        let symbols = file
            .dynamic_symbols()
            .filter_map(|symbol| Some((symbol.name().ok()?.into(), symbol.address(), symbol.size())));
        Ok(Self { image, symbols: symbols.collect() })
    }

    /// Puts its image on the card.
    pub fn load(&self, machine: &Machine) -> Result<Block> {
        let block = machine.space.allocate(self.image.len())?;
        machine.space.write(block.handle(), &self.image).map(|()| block)
    }

    pub fn kernel(&self, name: &str) -> Result<Kernel> {
        let find = |wanted: &str| {
            let found = self.symbols.iter().find(|symbol| symbol.0 == wanted);
            let found =
                found.and_then(|&(_, at, bytes)| Some((at, self.image.get(at as usize..(at + bytes) as usize)?)));
            found.ok_or_else(|| Error::new(ErrorKind::Device, format!("the code object has no symbol {wanted:?}")))
        };
        let (offset, descriptor) = find(&format!("{name}.kd"))?;
        Ok(Kernel { instructions: find(name)?.1.to_vec(), descriptor: Descriptor::new(descriptor), offset })
    }
}

/// The kernels that have been built. A card is told a kernel's needs in registers, and these say what they are.
#[derive(Default)]
pub(super) struct Catalogue(Mutex<Vec<Kernel>>);

impl Catalogue {
    /// Gives its instructions.
    pub fn add(&self, kernel: Kernel) -> Vec<u8> {
        let (mut kernels, instructions) = (lock(&self.0), kernel.instructions.clone());
        if !kernels.contains(&kernel) {
            kernels.push(kernel);
        }
        instructions
    }

    /// Those of the kernels whose instructions are at this address, the latest first.
    pub fn descriptors(&self, machine: &Machine, address: u64) -> Vec<Descriptor> {
        let kernels = lock(&self.0);
        let found = kernels.iter().rev().filter(|kernel| machine.space.holds(address, &kernel.instructions));
        found.map(|kernel| kernel.descriptor.clone()).collect()
    }
}

/// A launch that has begun. It reads its arguments only when it runs.
pub(super) struct Dispatch {
    pub kernel: HostKernel,
    pub arguments: u64,
    pub argument_bytes: u64,
    pub groups: [u64; 3],
    pub items: [u64; 3],
}

impl Dispatch {
    pub fn launch(&self, machine: &Machine) -> Result<Launch> {
        ensure!(self.arguments.is_multiple_of(16), Device, "the arguments at {:#x} are not aligned", self.arguments);
        launch(&machine.space.read(self.arguments, self.argument_bytes)?, self.groups, self.items)
    }

    pub fn run(&self, machine: &Machine) -> Result<()> {
        self.kernel.run(&machine.space, &self.launch(machine)?)
    }
}

pub(super) fn launch(arguments: &[u8], groups: [u64; 3], items: [u64; 3]) -> Result<Launch> {
    let is_flat = groups[1..] == [1, 1] && items[1..] == [1, 1];
    ensure!(is_flat, Device, "a kernel reads only the first axis, and was sent {groups:?} groups of {items:?}");
    ensure!(groups[0] * items[0] < 1 << 32, Device, "a grid has 2^32 items or more");
    Ok(Launch {
        arguments: arguments.chunks(8).map(number).collect(),
        groups: groups[0],
        items: items[0],
        most_groups: None,
    })
}
