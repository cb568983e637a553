//! Assembles PTX with the driver, and loads it.
//!
//! A binary is [`MAGIC`], the length of its launch's needs as eight bytes, those as JSON, the length of a cubin, the cubin,
//! and the PTX that it was made of. Where no device was at hand, or the linker will not do, the cubin is empty, and the PTX is assembled when it is
//! loaded. A binary of version 1 starts at the length of its cubin.
#![allow(unsafe_code)]

use std::ffi::CString;
use std::sync::{Arc, OnceLock};

use super::api::{Handle, INVALID_VALUE, Status, checked, output};
use super::context::Context;
use super::migrate::{needs_in_comments, needs_of};
use super::requirements::{Card, Requirements};
use crate::error::{Error, ErrorKind, Result};
use crate::exec::kit::StatusCodes;
use crate::exec::{Compiler, Kernel};
use crate::uop::{Code, LaunchNeeds};

const MAGIC: &[u8; 8] = b"uopcPTX2";

/// The part that a length announces, and the rest.
fn split_part(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    bytes.split_first_chunk().and_then(|(length, rest)| rest.split_at_checked(u64::from_le_bytes(*length) as usize))
}

/// The needs, the cubin and the source of a binary.
fn parts_of(binary: &[u8]) -> Option<(LaunchNeeds, &[u8], &str)> {
    let (needs, rest) = match binary.strip_prefix(MAGIC) {
        Some(rest) => {
            split_part(rest).and_then(|(needs, rest)| Some((Some(serde_json::from_slice(needs).ok()?), rest)))?
        }
        None => (None, binary),
    };
    let (cubin, source) = split_part(rest).and_then(|(cubin, source)| Some((cubin, str::from_utf8(source).ok()?)))?;
    Some((needs.or_else(|| needs_in_comments(source)).unwrap_or_default(), cubin, source))
}

fn c_string(text: &str) -> Result<CString> {
    CString::new(text).map_err(|_| Error::new(ErrorKind::Compile, "the source holds a zero byte"))
}

pub(super) struct Assembler {
    pub context: Option<Arc<Context>>,
    pub identity: String,
}

impl Compiler for Assembler {
    fn identity(&self) -> Result<String> {
        Ok(self.identity.clone())
    }

    fn compile(&self, code: &Code) -> Result<Vec<u8>> {
        let context = self.context.as_ref().filter(|_| !needs_whole_program(&code.source));
        let cubin = context.map(|context| assemble(context, &code.source)).transpose()?.unwrap_or_default();
        let needs = serde_json::to_vec(&needs_of(code)).unwrap_or_default();
        let [needs_length, length] = [&needs, &cubin].map(|part| (part.len() as u64).to_le_bytes());
        Ok([&MAGIC[..], &needs_length, &needs, &length, &cubin, code.source.as_bytes()].concat())
    }

    fn requirements_of(&self, kernels: &[&Code]) -> String {
        let each = kernels.iter().map(|code| Requirements::of(&code.source, &needs_of(code)));
        each.fold(Requirements::default(), Requirements::and).to_string()
    }
}

/// The driver's linker assembles relocatable code, in which it ignores `setmaxnreg`, and may run `wgmma`s one by one.
/// Only the loader assembles a whole program, and keeps the result in the driver's own cache.
fn needs_whole_program(source: &str) -> bool {
    source.contains(".target sm_90a")
}

/// What the loader is given for a source.
fn image(context: &Context, source: &str) -> Result<Vec<u8>> {
    if needs_whole_program(source) { Ok(c_string(source)?.into_bytes_with_nul()) } else { assemble(context, source) }
}

fn assemble(context: &Context, source: &str) -> Result<Vec<u8>> {
    const ERROR_LOG_AND_ITS_SIZE: [u32; 2] = [5, 6];
    const PTX: u32 = 1;
    let (source, mut log) = (c_string(source)?, vec![0u8; 4096]);
    let mut options = [log.as_mut_ptr() as u64, log.len() as u64 - 1];
    // SAFETY: the options and the log outlive the link, which owns the cubin until it is destroyed.
    let cubin = context.within(|api| unsafe {
        let link = output(|link| (api.create_link)(2, ERROR_LOG_AND_ITS_SIZE.as_ptr(), options.as_mut_ptr(), link))?;
        let (mut start, mut bytes, length) = (std::ptr::null(), 0, source.as_bytes_with_nul().len());
        let added = (api.link_data)(
            link,
            PTX,
            source.as_ptr(),
            length,
            c"kernel".as_ptr(),
            0,
            std::ptr::null(),
            std::ptr::null_mut(),
        );
        let linked = checked(added).and_then(|()| checked((api.complete_link)(link, &mut start, &mut bytes)));
        let cubin = linked.map(|()| std::slice::from_raw_parts(start, bytes).to_vec());
        (api.destroy_link)(link);
        cubin
    });
    cubin.map_err(|status| {
        let log = String::from_utf8_lossy(&log);
        Error::new(
            ErrorKind::Compile,
            format!("{}\n{}", context.api.explain(status), log.trim_end_matches(['\0', '\n'])),
        )
    })
}

/// It is loaded as a library, since the driver assembles those side by side, and plain modules one at a time.
struct Module {
    context: Arc<Context>,
    raw: Handle,
    function: Handle,
}

impl Module {
    unsafe fn load(context: &Arc<Context>, name: &str, cubin: &[u8], shared_bytes: u32) -> Result<Self> {
        const MOST_DYNAMIC_SHARED_BYTES: i32 = 8;
        let (name, aligned) = (c_string(name)?, cubin.to_vec());
        // SAFETY: the caller vouches for the cubin.
        context.attempt("loading the kernel", |api| unsafe {
            let raw = output(|raw| (api.load_library)(raw, aligned.as_ptr().cast(), 0, 0, 0, 0, 0, 0))?;
            let mut module = Self { context: context.clone(), raw, function: 0 };
            let own = output(|own| (api.library_module)(own, raw))?;
            module.function = output(|function| (api.function)(function, own, name.as_ptr()))?;
            checked((api.set_function_attribute)(module.function, MOST_DYNAMIC_SHARED_BYTES, shared_bytes as i32))?;
            Ok(module)
        })
    }
}

impl Drop for Module {
    fn drop(&mut self) {
        // SAFETY: it is this one's own library.
        unsafe { self.context.release(self.context.api.unload_library, self.raw) };
    }
}

pub(super) struct Loaded {
    name: String,
    pub needs: LaunchNeeds,
    module: Module,
    unaligned: OnceLock<Result<Module>>,
}

impl Loaded {
    pub unsafe fn new(context: &Arc<Context>, card: &Card, name: &str, binary: &[u8]) -> Result<Self> {
        let (needs, cubin, source) =
            parts_of(binary).ok_or_else(|| Error::new(ErrorKind::Compile, "the binary is cut short or damaged"))?;
        Requirements::of(source, &needs).check(card)?;
        // SAFETY: the caller vouches for the binary.
        let load = |cubin: &[u8]| unsafe { Module::load(context, name, cubin, needs.shared_bytes) };
        // A cubin for another architecture does not load, but its PTX may.
        let loaded = (!cubin.is_empty()).then(|| load(cubin).ok()).flatten();
        let module = loaded.map_or_else(|| load(&image(context, source)?), Ok)?;
        Ok(Self { name: name.into(), needs, module, unaligned: OnceLock::new() })
    }

    pub fn are_aligned(&self, arguments: &[u64]) -> bool {
        self.needs.aligned.iter().all(|&position| arguments.get(position).is_none_or(|address| address % 16 == 0))
    }

    /// The function that suits these arguments. The one for unaligned buffers is assembled when it is first needed.
    pub fn function(&self, arguments: &[u64]) -> Result<Handle, Status> {
        if self.are_aligned(arguments) {
            return Ok(self.module.function);
        }
        let Self { name, needs, module: Module { context, .. }, .. } = self;
        // SAFETY: the source came with the binary that was vouched for.
        let load = || unsafe { Module::load(context, name, &image(context, &needs.unaligned)?, needs.shared_bytes) };
        self.unaligned.get_or_init(load).as_ref().map(|module| module.function).map_err(|error| {
            tracing::error!("kernel {name:?}, for unaligned buffers: {error}");
            INVALID_VALUE
        })
    }
}

impl Kernel for Loaded {
    fn handle(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::uop::TensorMap;

    const VERSION_1: &str = "// uopc: shared 4096\n// uopc: waits\n// uopc: aligned 0 2\n// uopc: map 2 8 64 512 128 64\n\
        .version 8.1\n/* uopc: unaligned\n.version 8.0\n*/\n";

    #[test]
    fn a_binary_of_version_1_says_the_same_as_a_new_one() {
        let old = [&3u64.to_le_bytes()[..], b"bin", VERSION_1.as_bytes()].concat();
        let (needs, cubin, source) = parts_of(&old).unwrap();
        assert_eq!((cubin, source), (&b"bin"[..], VERSION_1));
        assert_eq!((needs.shared_bytes, needs.starts_early, needs.loops_over_groups), (4096, true, false));
        assert_eq!((&needs.aligned[..], &*needs.unaligned), (&[0, 2][..], ".version 8.0\n"));
        assert_eq!(needs.tensor_maps, [TensorMap::new(2, [8, 64, 512], 128, 64)]);
        let (assembler, mut typed) = (Assembler { context: None, identity: String::new() }, Code::new("k", "", vec![]));
        typed.needs = needs.clone();
        for code in [Code::new("k", VERSION_1, vec![]), typed] {
            let binary = assembler.compile(&code).unwrap();
            assert_eq!(parts_of(&binary).unwrap().0, needs);
            assert!(parts_of(&binary[..20]).is_none());
        }
    }
}
