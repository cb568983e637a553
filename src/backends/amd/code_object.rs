//! Reads a kernel's descriptor and the layout of its arguments from a code object.

use object::elf::{EM_AMDGPU, ET_DYN};
use object::read::elf::{ElfFile64, FileHeader, ProgramHeader};
use object::{LittleEndian, Object, ObjectSegment, ObjectSymbol};
use serde::Deserialize;

use super::bindings::constants;
use crate::error::{Error, ErrorKind, Result, bail, ensure};

// A kernel descriptor keeps these fields of the older `amd_kernel_code_t` where they were.
constants! {
    ENTRY_OFFSET: u32 = 16, "offsetof(amd_kernel_code_t, kernel_code_entry_byte_offset)";
    RSRC1: u32 = 48, "offsetof(amd_kernel_code_t, compute_pgm_rsrc1)";
    RSRC2: u32 = 52, "offsetof(amd_kernel_code_t, compute_pgm_rsrc2)";
    PROPERTIES: u32 = 56, "offsetof(amd_kernel_code_t, kernel_code_properties)";
    RSRC1_PRIV: u32 = 1 << 20, "AMD_COMPUTE_PGM_RSRC_ONE_PRIV";
    RSRC2_LDS_SHIFT: u32 = 15, "AMD_COMPUTE_PGM_RSRC_TWO_GRANULATED_LDS_SIZE_SHIFT";
    WANTS_ARGUMENTS: u32 = 1 << 3, "AMD_KERNEL_CODE_PROPERTIES_ENABLE_SGPR_KERNARG_SEGMENT_PTR";
}

/// The fields that only LLVM's documentation gives.
pub(super) const GROUP_BYTES: u32 = 0;
pub(super) const PRIVATE_BYTES: u32 = 4;
pub(super) const RSRC3: u32 = 44;
pub(super) const WAVE_32: u32 = 1 << 10;
const METADATA_NOTE: u32 = 32;
const MOST_IMAGE_BYTES: u64 = 1 << 30;

#[derive(Deserialize)]
struct Metadata {
    #[serde(rename = "amdhsa.kernels")]
    kernels: Vec<Signature>,
    #[serde(rename = "amdhsa.target")]
    target: String,
}

#[derive(Clone, Deserialize)]
pub(super) struct Signature {
    #[serde(rename = ".name")]
    pub name: String,
    #[serde(rename = ".args", default)]
    arguments: Vec<Argument>,
    #[serde(rename = ".kernarg_segment_size")]
    pub argument_bytes: u64,
    #[serde(rename = ".max_flat_workgroup_size")]
    most_items: u64,
}

#[derive(Clone, Deserialize)]
struct Argument {
    #[serde(rename = ".offset")]
    offset: u64,
    #[serde(rename = ".size")]
    bytes: u64,
    #[serde(rename = ".value_kind")]
    kind: String,
}

impl Signature {
    /// Fails unless the kernel takes this many pointers and then this many values, each of 64 bits, and nothing else.
    pub fn check(&self, buffers: u64, variables: u64, items: u64) -> Result<()> {
        let Self { name, arguments, argument_bytes, most_items } = self;
        for (Argument { offset, bytes, kind }, position) in arguments.iter().zip(0..buffers + variables) {
            let wanted = if position < buffers { "global_buffer" } else { "by_value" };
            ensure!(
                (kind.as_str(), *offset, *bytes) == (wanted, 8 * position, 8),
                Invalid,
                "argument {position} of kernel {name:?} is a {kind} of {bytes} bytes at {offset}, \
                 and its launch passes a {wanted} of 8 bytes at {}",
                8 * position
            );
        }
        let (taken, passed) = (arguments.len(), buffers + variables);
        ensure!(
            (taken as u64, *argument_bytes) == (passed, 8 * passed),
            Invalid,
            "kernel {name:?} takes {taken} arguments in {argument_bytes} bytes, and its launch passes {passed}"
        );
        ensure!(items <= *most_items, Invalid, "kernel {name:?} takes groups of up to {most_items} items, not {items}");
        Ok(())
    }
}

/// A kernel's 64 bytes that tell a dispatcher how to start it.
#[derive(Clone, Copy)]
pub(super) struct Descriptor([u8; 64]);

impl Descriptor {
    pub fn word(&self, offset: u32) -> u32 {
        let bytes = self.0.get(offset as usize..).and_then(<[u8]>::first_chunk);
        bytes.map_or(0, |bytes| u32::from_le_bytes(*bytes))
    }
}

pub(crate) struct CodeObject<'a> {
    pub(super) file: &'a [u8],
    pub(super) signature: Signature,
    pub(super) descriptor: Descriptor,
    /// Its segments as they lie in memory, and where the kernel's first instruction is among them.
    pub(super) image: Vec<u8>,
    pub(super) entry: u64,
    pub(super) has_relocations: bool,
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Compile, format!("the code object is damaged: {cause}"))
}

impl<'a> CodeObject<'a> {
    pub(super) fn read(file: &'a [u8], name: &str, architecture: &str) -> Result<Self> {
        let elf = ElfFile64::<LittleEndian>::parse(file).map_err(damaged)?;
        let kind = (elf.elf_header().e_machine(LittleEndian), elf.elf_header().e_type(LittleEndian));
        ensure!(kind == (EM_AMDGPU, ET_DYN), Compile, "the binary is no code object for an AMD GPU");
        let Metadata { kernels, target } = metadata(&elf)?;
        let built_for = target.rsplit("--").next().and_then(|rest| rest.split(':').next()).unwrap_or_default();
        ensure!(
            built_for == architecture,
            Unsupported,
            "the code is for {built_for}, and the device is {architecture}"
        );
        let signature = kernels.into_iter().find(|kernel| kernel.name == name);
        let symbol = elf.dynamic_symbols().find(|symbol| symbol.name() == Ok(&format!("{name}.kd")));
        let Some((signature, at)) = signature.zip(symbol.map(|symbol| symbol.address())) else {
            bail!(Compile, "the code object has no kernel {name:?}")
        };
        let image = image(&elf)?;
        let descriptor = image.get(at as usize..).and_then(<[u8]>::first_chunk);
        let descriptor = Descriptor(*descriptor.ok_or_else(|| damaged("the descriptor lies outside it"))?);
        let entry = at.wrapping_add_signed((descriptor.word(ENTRY_OFFSET) as i32).into());
        if entry >= image.len() as u64 || !entry.is_multiple_of(256) {
            return Err(damaged("its entry point is misplaced"));
        }
        let has_relocations = elf.dynamic_relocations().is_some_and(|mut all| all.next().is_some());
        Ok(Self { file, signature, descriptor, image, entry, has_relocations })
    }
}

fn metadata(elf: &ElfFile64<LittleEndian>) -> Result<Metadata> {
    for header in elf.elf_program_headers() {
        for note in header.notes(LittleEndian, elf.data()).map_err(damaged)?.into_iter().flatten() {
            let note = note.map_err(damaged)?;
            if note.name() == b"AMDGPU" && note.n_type(LittleEndian).0 == METADATA_NOTE {
                return rmp_serde::from_slice(note.desc()).map_err(damaged);
            }
        }
    }
    Err(damaged("it has no metadata"))
}

fn image(elf: &ElfFile64<LittleEndian>) -> Result<Vec<u8>> {
    let mut image = Vec::new();
    for segment in elf.segments() {
        let data = segment.data().map_err(damaged)?;
        let end = segment.address().saturating_add(segment.size().max(data.len() as u64));
        ensure!(end <= MOST_IMAGE_BYTES, Limit, "the code object takes over {MOST_IMAGE_BYTES} bytes");
        image.resize(image.len().max(end as usize), 0);
        image[segment.address() as usize..][..data.len()].copy_from_slice(data);
    }
    Ok(image)
}
