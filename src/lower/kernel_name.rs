//! What a kernel is called in errors.

use std::ops::Deref;
use std::sync::Arc;

use crate::error::Error;
use crate::uop::origins::Origin;

/// A kernel's name, and where the user wrote it.
#[derive(Clone)]
pub(super) struct KernelName {
    pub text: Arc<str>,
    pub origin: Origin,
    /// The names of the first kernels that it is made of.
    pub parts: Arc<[Arc<str>]>,
}

const MOST_PARTS: usize = 16;

impl KernelName {
    /// The name of a kernel that is made of two.
    pub fn joined(producer: &Self, consumer: &Self) -> Self {
        let is_enough = producer.len() + consumer.len() > 40 || producer.ends_with(&*consumer.text);
        let text =
            if is_enough { producer.text.clone() } else { format!("{}+{}", producer.text, consumer.text).into() };
        let parts = producer.parts.iter().chain(consumer.parts.iter()).take(MOST_PARTS).cloned().collect();
        Self { text, origin: producer.origin.and(&consumer.origin), parts }
    }

    /// The name of a kernel that is cut out of this one.
    pub fn of_part(&self, part: &str) -> Self {
        Self { text: format!("{} {part}", self.text).into(), ..self.clone() }
    }

    pub fn blame(&self, error: Error) -> Error {
        self.origin.blame(error.context(format!("kernel {:?}", self.text)))
    }
}

impl Deref for KernelName {
    type Target = str;

    fn deref(&self) -> &str {
        &self.text
    }
}

impl std::fmt::Debug for KernelName {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.text.fmt(f)
    }
}
