//! A discrimination tree: it finds the few patterns that could match all that another does.

use hashbrown::HashMap;

use super::pattern::{Pattern, Shape};
use crate::uop::Op;

#[derive(PartialEq, Eq, Hash)]
enum Symbol {
    Any,
    Literal(String),
    /// With the number of its sources, which follow, unless it takes any number.
    Node(Op, Option<usize>),
}

/// Patterns by their symbols in preorder, each with a number.
#[derive(Default)]
pub(super) struct Generalisations {
    /// From a state and a symbol to the next state. The first is 0.
    edges: HashMap<(usize, Symbol), usize>,
    ends: HashMap<usize, Vec<usize>>,
}

impl Generalisations {
    pub fn insert(&mut self, pattern: &Pattern, number: usize) {
        let (mut state, mut left) = (0, vec![pattern]);
        while let Some(pattern) = left.pop() {
            let symbol = match pattern.layers().last() {
                Some(Shape::Literal(literal)) => Symbol::Literal(literal.to_string()),
                Some(Shape::Node(node, _)) if node.op == Op::Const => Symbol::Any,
                Some(Shape::Node(node, _)) if node.rest.is_some() => Symbol::Node(node.op, None),
                Some(Shape::Node(node, sources)) => {
                    left.extend(sources.iter().map(|source| &**source));
                    Symbol::Node(node.op, Some(sources.len()))
                }
                _ => Symbol::Any,
            };
            let fresh = self.edges.len() + 1;
            state = *self.edges.entry((state, symbol)).or_insert(fresh);
        }
        self.ends.entry(state).or_default().push(number);
    }

    /// The numbers of those that may be as general as this one, rising.
    pub fn of(&self, pattern: &Pattern) -> Vec<usize> {
        let (mut found, mut ways) = (Vec::new(), vec![(0, vec![pattern])]);
        while let Some((state, mut left)) = ways.pop() {
            let Some(pattern) = left.pop() else {
                found.extend(self.ends.get(&state).into_iter().flatten());
                continue;
            };
            let mut symbols: Vec<(Symbol, &[_])> = vec![(Symbol::Any, &[])];
            match pattern.layers().last() {
                Some(Shape::Literal(literal)) => symbols.push((Symbol::Literal(literal.to_string()), &[])),
                Some(Shape::Node(node, sources)) => {
                    symbols.push((Symbol::Node(node.op, None), &[]));
                    symbols.push((Symbol::Node(node.op, Some(sources.len())), sources));
                }
                _ => {}
            }
            for (symbol, sources) in symbols {
                let below = || left.iter().copied().chain(sources.iter().map(|source| &**source)).collect();
                ways.extend(self.edges.get(&(state, symbol)).map(|&next| (next, below())));
            }
        }
        found.sort_unstable();
        found.dedup();
        found
    }
}
