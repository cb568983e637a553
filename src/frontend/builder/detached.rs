//! Tensors and values that do not borrow their builder, for bindings to other languages.

use super::tensor::is_tensor;
use super::{Builder, Tensor, Value};
use crate::error::bail;
use crate::uop::Id;

/// A tensor or a value, which means something only to the builder that made it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Detached(Id);

impl Tensor<'_> {
    /// What [`Builder::tensor_of`] takes.
    pub fn detach(self) -> Detached {
        Detached(self.id)
    }
}

impl Value<'_> {
    /// What [`Builder::value_of`] takes.
    pub fn detach(self) -> Detached {
        Detached(self.id)
    }
}

impl Builder {
    /// One of its tensors again.
    #[track_caller]
    pub fn tensor_of(&self, detached: Detached) -> Tensor<'_> {
        Tensor { builder: self, id: self.attach(detached, true) }
    }

    /// One of its values again.
    #[track_caller]
    pub fn value_of(&self, detached: Detached) -> Value<'_> {
        Value { builder: self, id: self.attach(detached, false) }
    }

    #[track_caller]
    fn attach(&self, Detached(id): Detached, as_tensor: bool) -> Id {
        let fits = self.inspect(|graph| id.index() < graph.len() && is_tensor(graph, id) == as_tensor);
        if fits { id } else { self.make("attach", |_| bail!(Invalid, "the builder did not make it")) }
    }
}
