//! The functions that all three kinds of queue supply to their rules.

use std::sync::{Mutex, MutexGuard, PoisonError};

use super::code_object::{CodeObject, Descriptor, Signature};
use crate::error::Result;
use crate::exec::Kernel;

/// No driver has this status. The complaint says what went wrong.
const COMPLAINED: i32 = -1;

pub(super) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// A kernel on a card. Its handle points to itself.
pub(super) struct Loaded {
    /// What a launch names it by.
    entry: u64,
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

/// Carries an error's message past the status of a native call.
#[derive(Default)]
pub(super) struct Complaint(Mutex<Option<String>>);

impl Complaint {
    pub fn status<T>(&self, outcome: Result<T>, result: &mut T) -> i32 {
        let complain = |error: crate::Error| *lock(&self.0) = Some(error.to_string());
        outcome.map(|value| *result = value).map_err(complain).map_or(COMPLAINED, |()| 0)
    }

    pub fn explain(&self, status: i32) -> Option<String> {
        lock(&self.0).take().filter(|_| status == COMPLAINED)
    }

    extern "C" fn checked_entry(
        &self,
        kernel: &Loaded,
        buffers: u64,
        variables: u64,
        items: u64,
        entry: &mut u64,
    ) -> i32 {
        self.status(kernel.signature.check(buffers, variables, items).map(|()| kernel.entry), entry)
    }

    pub fn symbol(&self, name: &str) -> Option<u64> {
        let address = match name {
            "complaint" => std::ptr::from_ref(self).cast(),
            "checked_entry" => Self::checked_entry as *const (),
            "descriptor_word" => Loaded::descriptor_word as *const (),
            _ => return None,
        };
        Some(address as u64)
    }
}
