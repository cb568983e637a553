//! What a cubin's entry points need of their launches. It is read apart from the backend's reading.

use object::{File, Object, ObjectSection, ObjectSymbol, SectionFlags};

use crate::error::{Error, ErrorKind, Result};
use crate::sort::Sort;

#[derive(Default)]
pub(super) struct Program {
    pub text: Vec<u8>,
    /// The constant buffers after the first, by number.
    pub constants: Vec<(usize, Vec<u8>)>,
    /// Where each argument lies in the first, in their order.
    pub arguments: Vec<usize>,
    pub registers: u64,
    pub barriers: u64,
    pub stack_bytes: u64,
    pub shared_bytes: u64,
    pub is_for_unaligned: bool,
}

/// The words of each attribute of this kind that has a length.
fn attributes(section: &[u8], kind: u8) -> Vec<Vec<u32>> {
    let words: Vec<u32> = section.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect();
    let (mut at, mut found) = (0, Vec::new());
    while let Some(&head) = words.get(at) {
        let length = if head as u8 == 4 { (head >> 18) as usize } else { 0 };
        if (head >> 8) as u8 == kind {
            found.push(words.get(at + 1..at + 1 + length).filter(|_| length > 0).map_or(vec![head >> 16], Vec::from));
        }
        at += 1 + length;
    }
    found
}

impl Program {
    /// The entry point of this name, and its other versions.
    pub fn all_in(binary: &[u8], kernel: &str) -> Result<Vec<Self>> {
        let unreadable = || Error::new(ErrorKind::Compile, "the model cannot read the cubin");
        let file = File::parse(binary).map_err(|_| unreadable())?;
        let names = file.sections().filter_map(|section| section.name().ok()?.strip_prefix(".text."));
        names.map(|name| Self::read(&file, name, kernel).ok_or_else(unreadable)).collect()
    }

    fn read(file: &File, name: &str, kernel: &str) -> Option<Self> {
        let data = |name: &str| file.section_by_name(name)?.data().ok();
        let (own, symbol) = (data(&format!(".nv.info.{name}"))?, file.symbol_by_name(name)?.index().0 as u32);
        let of_function = |kind: u8| {
            let found = attributes(data(".nv.info")?, kind).into_iter().find(|words| words[0] == symbol)?;
            found.get(1).map(|&value| u64::from(value))
        };
        let start = *attributes(own, 0x0a).first()?.get(1)? as u16 as usize;
        let mut places: Vec<u32> =
            attributes(own, 0x17).iter().map(|words| words.get(1).copied()).collect::<Option<_>>()?;
        places.order_by_key(|&ordinal_and_offset| ordinal_and_offset as u16);
        let bank = |bank: usize| {
            let contents = data(&format!(".nv.constant{bank}.{name}")).or_else(|| data(&format!(".nv.constant{bank}")));
            Some((bank, contents?.to_vec()))
        };
        let shared = file.symbol_by_name(&format!("{kernel}$shared"));
        let shared = shared.and_then(|symbol| data(".nv.constant3")?.get(symbol.address() as usize..)?.first_chunk());
        let text = file.section_by_name(&format!(".text.{name}"))?;
        let SectionFlags::Elf { sh_flags, .. } = text.flags() else { return None };
        Some(Self {
            text: text.data().ok()?.to_vec(),
            constants: (1..8).filter_map(bank).collect(),
            arguments: places.into_iter().map(|place| start + (place >> 16) as usize).collect(),
            registers: of_function(0x2f)?,
            barriers: attributes(own, 0x4c).first().map_or(sh_flags.0 >> 20 & 31, |words| (words[0] & 255).into()),
            stack_bytes: of_function(0x12)?,
            shared_bytes: shared.map_or(0, |&bytes| u32::from_le_bytes(bytes).into()),
            is_for_unaligned: name != kernel,
        })
    }

    /// Kernels with the same instructions can differ in their constants.
    pub fn identity(&self) -> Vec<u8> {
        self.constants.iter().fold(self.text.clone(), |all, (_, constants)| [&all[..], constants].concat())
    }
}
