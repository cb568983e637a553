//! The ops of the command half, and their typing rules.

use super::{Arg, DType, Graph, Id};

/// A queue command, or a part of a command buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Command {
    /// Appends its sources to a byte stream.
    Words,
}

impl Command {
    pub(super) const ALL: &[Command] = &[Command::Words];

    /// The name in text.
    pub const fn name(self) -> &'static str {
        match self {
            Command::Words => "words",
        }
    }

    /// The dtype of a node whose text gives none.
    pub(super) fn infer(self, _graph: &Graph, _sources: &[Id], _arg: &Arg) -> Option<DType> {
        Some(DType::VOID)
    }

    /// Says what is wrong with a node of this op.
    pub(super) fn check(self, _graph: &Graph, dtype: DType, _sources: &[Id], _arg: &Arg) -> Result<(), String> {
        if dtype == DType::VOID { Ok(()) } else { Err("must be void".into()) }
    }
}
