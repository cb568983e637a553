//! Reads what a launch must know of a kernel from its cubin.

use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection, ObjectSymbol};

use crate::error::{Error, ErrorKind, Result, bail, ensure};

/// Where the arguments lie in the first constant buffer, 8 bytes each.
pub(super) const ARGUMENTS_START: u64 = 0x160;
/// A thread's local memory ends at 16 MiB, with a part that the system keeps above the stack.
pub(super) const STACK_TOP: u64 = (16 << 20) - KEPT_LOCAL_BYTES;
pub(super) const KEPT_LOCAL_BYTES: u64 = 0x240;
/// The constant buffers that hold a kernel's literals and a module's constants.
pub(super) const BANKS: [u32; 2] = [2, 3];
/// Behind a kernel's name, these name its version for unaligned buffers, and the size of its shared memory.
pub(super) const UNALIGNED_SUFFIX: &str = "$unaligned";
pub(super) const SHARED_SUFFIX: &str = "$shared";

/// Attributes in the `.nv.info` sections.
const PARAM_BANK: u8 = 0x0a;
const REQUIRED_ITEMS: u8 = 0x10;
const STACK_BYTES: u8 = 0x12;
const PARAM: u8 = 0x17;
const REGISTERS: u8 = 0x2f;
const BARRIERS: u8 = 0x4c;

pub(super) struct Cubin<'a>(ElfFile64<'a, LittleEndian>);

pub(super) struct Entry<'a> {
    pub code: &'a [u8],
    /// The contents of [`BANKS`].
    pub banks: [&'a [u8]; 2],
    pub arguments: u64,
    /// The items in a group, if it says.
    pub items: Option<u64>,
    pub registers: u64,
    pub barriers: u64,
    pub stack_bytes: u64,
    /// The shared memory that it declares with a size.
    pub shared_bytes: u64,
}

fn damaged(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Compile, format!("cannot read the cubin: {cause}"))
}

fn number(bytes: &[u8], at: usize, width: usize) -> u64 {
    bytes.iter().skip(at).take(width).rev().fold(0, |number, &byte| number << 8 | u64::from(byte))
}

/// Each record is a format, an attribute and two bytes: its value, or the length of the value that follows.
fn records(mut bytes: &[u8]) -> impl Iterator<Item = (u8, &[u8])> {
    const SIZED: u8 = 4;
    std::iter::from_fn(move || {
        let (head, rest) = bytes.split_at_checked(4)?;
        let (value, rest) =
            if head[0] == SIZED { rest.split_at_checked(number(head, 2, 2) as usize)? } else { (&head[2..], rest) };
        bytes = rest;
        Some((head[1], value))
    })
}

impl<'a> Cubin<'a> {
    pub fn parse(binary: &'a [u8]) -> Result<Self> {
        let file = ElfFile64::parse(binary).map_err(damaged)?;
        for section in file.sections() {
            let name = section.name().map_err(damaged)?;
            let relocated = name.strip_prefix(".rela").or_else(|| name.strip_prefix(".rel"));
            if relocated.is_some_and(|name| name.starts_with(".text") || name.starts_with(".nv.constant")) {
                ensure!(section.size() == 0, Unsupported, "nv loads no global variables and no calls between kernels");
            }
        }
        Ok(Self(file))
    }

    /// Empty if there is none of this name.
    fn section(&self, name: &str) -> Result<&'a [u8]> {
        self.0.section_by_name(name).map_or(Ok(&[]), |section| section.data().map_err(damaged))
    }

    /// The value of one of the module's 32-bit constants.
    pub fn constant(&self, name: &str) -> Option<u64> {
        let symbol = self.0.symbol_by_name(name)?;
        let section = self.0.section_by_index(symbol.section_index()?).ok()?;
        Some(number(section.data().ok()?, symbol.address() as usize, 4))
    }

    pub fn entry(&self, name: &str) -> Result<Option<Entry<'a>>> {
        let (Some(text), Some(symbol)) =
            (self.0.section_by_name(&format!(".text.{name}")), self.0.symbol_by_name(name))
        else {
            return Ok(None);
        };
        let (module, own) = (self.section(".nv.info")?, self.section(&format!(".nv.info.{name}"))?);
        let of_own = |wanted: u8| records(own).filter(move |record| record.0 == wanted).map(|record| record.1);
        let of_module = |wanted: u8| {
            let is_its =
                |&(kind, value): &(u8, &[u8])| kind == wanted && number(value, 0, 4) == symbol.index().0 as u64;
            records(module).find(is_its).map(|(_, value)| number(value, 4, 4))
        };
        let (start, bytes) =
            of_own(PARAM_BANK).next().map_or((ARGUMENTS_START, 0), |bank| (number(bank, 4, 2), number(bank, 6, 2)));
        let is_plain = |param: &[u8]| number(param, 6, 2) == 8 * number(param, 4, 2) && number(param, 8, 4) >> 18 == 8;
        let arguments = of_own(PARAM).count() as u64;
        if start != ARGUMENTS_START || bytes != 8 * arguments || !of_own(PARAM).all(is_plain) {
            bail!(Unsupported, "its arguments must be at most 544, of 8 bytes each, from {ARGUMENTS_START:#x} on");
        }
        // Older cubins count the barriers among the flags of the code's section.
        let flags = text.elf_section_header().sh_flags.get(LittleEndian).0;
        let bank = |bank: u32| match self.section(&format!(".nv.constant{bank}.{name}"))? {
            [] => self.section(&format!(".nv.constant{bank}")),
            own => Ok(own),
        };
        Ok(Some(Entry {
            code: text.data().map_err(damaged)?,
            banks: [bank(BANKS[0])?, bank(BANKS[1])?],
            arguments,
            items: of_own(REQUIRED_ITEMS).next().map(|sizes| [0, 4, 8].map(|at| number(sizes, at, 2)).iter().product()),
            registers: of_module(REGISTERS).ok_or_else(|| damaged("it has no count of registers"))?,
            barriers: of_own(BARRIERS).next().map_or(flags >> 20 & 0x1f, |count| number(count, 0, 1)),
            stack_bytes: of_module(STACK_BYTES).unwrap_or(0),
            shared_bytes: self.0.section_by_name(&format!(".nv.shared.{name}")).map_or(0, |section| section.size()),
        }))
    }
}
