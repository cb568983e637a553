//! Where the user wrote a program's kernels, calls and declarations.
//!
//! These lie beside the graph, so equal nodes stay one node and fingerprints do not depend on them.

use std::fmt;
use std::panic::Location;
use std::sync::Arc;

use hashbrown::HashMap;

use super::text::source::{Source, Span};
use super::{Graph, Id};
use crate::error::{Error, Place};

/// How many of a fused kernel's parts are remembered, so that fusing a long chain takes linear time.
const MOST_PARTS: usize = 16;

/// A file that a program was read from.
pub(crate) struct File {
    name: String,
    text: String,
}

impl File {
    pub fn new(source: Source) -> Arc<Self> {
        Arc::new(Self { name: source.name.into(), text: source.text.into() })
    }
}

/// A place whose line and column are worked out only if there is an error.
#[derive(Clone)]
enum Part {
    Text(Arc<File>, Span),
    Caller(&'static Location<'static>),
}

impl Part {
    fn place(&self) -> Place {
        match self {
            Self::Text(file, span) => Source { name: &file.name, text: &file.text }.place(*span),
            Self::Caller(caller) => Place::from(*caller),
        }
    }

    /// Only parts of one program are compared, and it has one file.
    fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Text(_, a), Self::Text(_, b)) => a == b,
            (Self::Caller(a), Self::Caller(b)) => a == b,
            _ => false,
        }
    }
}

/// Where something was written: nowhere that is known, at one place, or for a fused kernel at each of its parts.
#[derive(Clone, Default)]
pub(crate) struct Origin(Arc<[Part]>);

impl Origin {
    pub fn text(file: &Arc<File>, span: Span) -> Self {
        Self([Part::Text(file.clone(), span)].into())
    }

    pub fn caller(caller: &'static Location<'static>) -> Self {
        Self([Part::Caller(caller)].into())
    }

    /// The origin of a kernel that is fused from these two.
    pub fn and(&self, other: &Self) -> Self {
        let new = other.0.iter().filter(|part| !self.0.iter().any(|known| known.is(part)));
        Self(self.0.iter().chain(new).take(MOST_PARTS).cloned().collect())
    }

    pub fn blame(&self, error: Error) -> Error {
        self.0.iter().rev().fold(error, |error, part| error.at(part.place().with_note("fused with this kernel")))
    }
}

/// The origins of nodes by their fingerprints, which they keep when they are copied to another graph.
#[derive(Clone, Default)]
pub(crate) struct Origins(HashMap<u64, Origin>);

impl Origins {
    /// A node that is written twice keeps its first origin.
    pub fn insert(&mut self, graph: &Graph, node: Id, origin: Origin) {
        if !origin.0.is_empty() {
            self.0.entry(graph.fingerprint(node)).or_insert(origin);
        }
    }

    /// Gives an origin to a call, and to its callee.
    pub fn insert_call(&mut self, graph: &Graph, call: Id, origin: &Origin) {
        for &node in [&call].into_iter().chain(graph.sources(call).first()) {
            self.insert(graph, node, origin.clone());
        }
    }

    pub fn get(&self, graph: &Graph, node: Id) -> Origin {
        self.0.get(&graph.fingerprint(node)).cloned().unwrap_or_default()
    }

    /// Points an error at the first node that it is [about](Error::about) which has an origin.
    pub fn locate(&self, mut error: Error) -> Error {
        match error.take_subjects().iter().find_map(|fingerprint| self.0.get(fingerprint)) {
            Some(origin) => origin.blame(error),
            None => error,
        }
    }
}

impl fmt::Debug for Origins {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Origins({} nodes)", self.0.len())
    }
}
