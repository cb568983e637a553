//! The functions that all three kinds of queue supply to their rules.

use super::code_object::{CodeObject, Descriptor, Signature};
use crate::exec::Kernel;
use crate::exec::kit::LastError;

/// The symbol of a queue's [`LastError`]. Saved executables know it by this name.
pub(super) const LAST_ERROR: &str = "complaint";

/// A kernel on a card. Its handle points to itself.
pub(super) struct Loaded {
    /// What a launch names it by.
    pub entry: u64,
    signature: Signature,
    pub descriptor: Descriptor,
    _owner: Box<dyn Send + Sync>,
}

impl Loaded {
    pub fn new(code: CodeObject, entry: u64, owner: impl Send + Sync + 'static) -> Self {
        Self { entry, signature: code.signature, descriptor: code.descriptor, _owner: Box::new(owner) }
    }

    extern "C" fn descriptor_word(&self, offset: u32, word: &mut u64) -> i32 {
        *word = self.descriptor.word(offset).into();
        0
    }
}

impl Kernel for Loaded {
    fn handle(&self) -> u64 {
        std::ptr::from_ref(self) as u64
    }
}

extern "C" fn checked_entry(
    error: &LastError,
    kernel: &Loaded,
    buffers: u64,
    variables: u64,
    items: u64,
    entry: &mut u64,
) -> i32 {
    error.output(kernel.signature.check(buffers, variables, items).map(|()| kernel.entry), entry)
}

pub(super) fn symbol(last_error: &LastError, name: &str) -> Option<u64> {
    let address = match name {
        LAST_ERROR => std::ptr::from_ref(last_error).cast(),
        "checked_entry" => checked_entry as *const (),
        "descriptor_word" => Loaded::descriptor_word as *const (),
        _ => return None,
    };
    Some(address as u64)
}
