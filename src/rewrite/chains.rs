//! Patterns that find their terms anywhere in a chain of one op, such as `sum(a, b, rest...)`.

use super::pattern::{Registers, Shape, Test, Variant};
use crate::uop::{Graph, Id, Op, Sources};

/// A longer chain has what is left of it as one term, which keeps rewriting linear in time.
const MOST_TERMS: usize = 64;
/// The terms that one pattern may try at one node.
const MOST_TRIES: usize = 1 << 16;

/// The op of the chain that has this name.
pub(super) fn op_named(name: &str) -> Option<Op> {
    Some(match name {
        "sum" => Op::Add,
        "product" => Op::Mul,
        "all" => Op::And,
        "any" => Op::Or,
        _ => return None,
    })
}

/// What a chain of no terms is.
pub(super) fn identity(graph: &mut Graph, op: Op, like: Id) -> Id {
    let dtype = graph.dtype(like);
    match op {
        Op::Add => graph.float(dtype, -0.0),
        Op::Mul => graph.int(dtype, 1),
        Op::And => graph.int(dtype, -1),
        _ => graph.int(dtype, 0),
    }
}

/// From left to right. A node with another op is a chain of one term.
fn terms(graph: &Graph, op: Op, chain: Id) -> Sources {
    let (mut found, mut pending) = (Sources::new(), Sources::new());
    let mut next = Some(chain);
    while let Some(id) = next {
        next = match *graph.sources(id) {
            [a, b] if graph.op(id) == op && found.len() + pending.len() + 2 <= MOST_TERMS => {
                pending.push(a);
                Some(b)
            }
            _ => {
                found.push(id);
                pending.pop()
            }
        };
    }
    found.reverse();
    found
}

/// Whether a chain has a term with the wanted op, or is too long to tell.
fn has_term(graph: &Graph, [op, wanted]: [Op; 2], mut chain: Id, room: &mut usize) -> bool {
    while graph.op(chain) == op && *room > 0 {
        *room -= 1;
        let sources = graph.sources(chain);
        if has_term(graph, [op, wanted], sources[1], room) {
            return true;
        }
        chain = sources[0];
    }
    *room == 0 || graph.op(chain) == wanted
}

impl Variant {
    /// A quick test that spares most nodes the search: whether a chain at the root has the op of its first term.
    pub(super) fn may_match(&self, graph: &Graph, root: Id) -> bool {
        let Shape::Chain(chain, terms) = &self.pattern.shape else { return true };
        let Some(Shape::Node(term, _)) = terms[0].layers().last() else { return true };
        graph.may_have(&[term.op]) && has_term(graph, [chain.op, term.op], root, &mut (MOST_TERMS - 1))
    }

    /// The terms of the chain in this register that no check has taken.
    pub(super) fn terms_left(&self, graph: &Graph, registers: &[Id], chain: u16) -> Sources {
        let Test::Chain { op, .. } = self.checks[usize::from(chain)].test else { return Sources::new() };
        let mut left = terms(graph, op, registers[usize::from(chain)]);
        for (check, id) in self.checks.iter().zip(registers).skip(chain.into()) {
            if matches!(check.test, Test::Term(own) if own == chain)
                && let Some(position) = left.iter().position(|term| term == id)
            {
                left.remove(position);
            }
        }
        left
    }

    /// Calls `end` at the end of each way to choose terms: with all registers if it matches, and otherwise with those
    /// of the checks that passed and the node at which the next has failed.
    pub(super) fn search(&self, graph: &Graph, root: Id, end: &mut impl FnMut(&Registers, Option<Id>)) {
        self.search_on(graph, root, &mut Registers::new(), &mut (0..MOST_TRIES), end);
    }

    fn search_on(
        &self,
        graph: &Graph,
        root: Id,
        registers: &mut Registers,
        tries: &mut std::ops::Range<usize>,
        end: &mut impl FnMut(&Registers, Option<Id>),
    ) {
        for check in &self.checks[registers.len()..] {
            let id = check.node(graph, root, registers);
            let passes = match check.test {
                Test::Term(chain) => {
                    let (left, taken) = (self.terms_left(graph, registers, chain), registers.len());
                    if left.is_empty() {
                        end(registers, Some(id));
                    }
                    for (position, &term) in left.iter().enumerate() {
                        if !left[..position].contains(&term) && tries.next().is_some() {
                            registers.push(term);
                            self.search_on(graph, root, registers, tries, end);
                            registers.truncate(taken);
                        }
                    }
                    return;
                }
                Test::Chain { op, exactly } => exactly.is_none_or(|count| terms(graph, op, id).len() == count),
                _ => check.passes(graph, id, registers),
            };
            if !passes {
                return end(registers, Some(id));
            }
            registers.push(id);
        }
        end(registers, None);
    }
}
