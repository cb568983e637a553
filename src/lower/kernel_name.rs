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
}

impl KernelName {
    /// The name of a kernel that is made of two.
    pub fn joined(producer: &Self, consumer: &Self) -> Self {
        let is_enough = producer.len() + consumer.len() > 40 || producer.ends_with(&*consumer.text);
        let text =
            if is_enough { producer.text.clone() } else { format!("{}+{}", producer.text, consumer.text).into() };
        Self { text, origin: producer.origin.and(&consumer.origin) }
    }

    /// The name of a kernel that is cut out of this one.
    pub fn of_part(&self, part: &str) -> Self {
        Self { text: format!("{} {part}", self.text).into(), origin: self.origin.clone() }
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
