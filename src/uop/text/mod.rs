//! The `.uop` text form, which `docs/text.md` describes. The rule language shares its expressions.

pub(crate) mod args;
pub(crate) mod build;
mod declarations;
pub(crate) mod expr;
mod file;
pub(crate) mod lexer;
pub(crate) mod literal;
mod order;
mod print;
mod print_expr;
pub(crate) mod source;

use std::fmt;

pub(crate) use declarations::{DeclaredOps, declares_op, parse_op_decl, read_meaning, undeclared_calls};
use source::Source;

use super::origins::{File, Origin, Origins};
use super::{Graph, Id, Program};
use crate::error::Result;

/// The version that a `uop 1` or `rules 1` line may state.
const VERSION: u64 = 1;

impl Program {
    /// Reads and verifies a program. `file_name` is only for messages.
    ///
    /// ```
    /// let program = uopc::uop::Program::parse("double.uop", "
    ///     input x: f32[8]
    ///     output y: f32[8]
    ///     kernel double(to: f32[8], from: f32[8]) {
    ///       for i in 8 { to[i] = from[i] * 2 }
    ///     }
    ///     double(y, x)
    /// ")?;
    /// assert_eq!(program.steps().len(), 1);
    /// # Ok::<(), uopc::Error>(())
    /// ```
    pub fn parse(file_name: &str, text: &str) -> Result<Program> {
        let source = Source::new(file_name, text)?;
        let mut graph = Graph::new();
        let (root, spans) = file::parse(&mut graph, source, true).map_err(|fault| source.error(fault))?;
        let (file, mut origins) = (File::new(source), Origins::default());
        spans.into_iter().for_each(|(node, span)| origins.insert(&graph, node, Origin::text(&file, span)));
        Program::verified(graph, root, origins).map_err(|error| error.in_file(file_name))
    }
}

impl fmt::Display for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        print::file(self.graph(), self.root(), f)
    }
}

impl Graph {
    /// Reads a program, a kernel or an expression. Each node is type-checked, but a program is not verified.
    ///
    /// ```
    /// let (graph, root) = uopc::uop::Graph::parse("example", "var x: u8 \n (x + 1) * 2")?;
    /// assert_eq!(graph.display(root).to_string(), "var x: u8\n(x + 1) * 2\n");
    /// # Ok::<(), uopc::Error>(())
    /// ```
    pub fn parse(file_name: &str, text: &str) -> Result<(Graph, Id)> {
        let mut graph = Graph::new();
        let root = graph.read(file_name, text)?;
        Ok((graph, root))
    }

    /// Like [`Graph::parse`], into this graph.
    pub fn read(&mut self, file_name: &str, text: &str) -> Result<Id> {
        let source = Source::new(file_name, text)?;
        file::parse(self, source, false).map(|(root, _)| root).map_err(|fault| source.error(fault))
    }

    /// The node and everything under it, as text that [`Graph::parse`] reads back.
    pub fn display(&self, id: Id) -> impl fmt::Display {
        Shown(move |f: &mut fmt::Formatter<'_>| print::file(self, id, f))
    }

    /// The top of the node on one short line, for messages.
    pub fn brief(&self, id: Id) -> impl fmt::Display {
        print_expr::brief(self, id)
    }
}

struct Shown<F>(F);

impl<F: Fn(&mut fmt::Formatter<'_>) -> fmt::Result> fmt::Display for Shown<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0(f)
    }
}
