//! The last command to touch each byte of a buffer.

use std::ops::Range;

/// Raises ranges of cells to a value, and finds the greatest value in a range, each in logarithmic time.
#[derive(Clone)]
pub(super) struct Latest {
    /// For each node of a binary tree over the cells: what all its cells were raised to, and what any of them was.
    nodes: Vec<(usize, usize)>,
}

impl Latest {
    pub fn new(cells: usize) -> Self {
        Self { nodes: vec![(0, 0); 2 * cells.next_power_of_two()] }
    }

    /// Visits the nodes that tile the range (`true`), and those above its two ends (`false`).
    fn visit(leaves: usize, cells: &Range<usize>, mut visit: impl FnMut(usize, bool)) {
        let (mut low, mut high) = (cells.start + leaves, cells.end + leaves);
        for end in [low, high - 1] {
            (0..=leaves.ilog2()).for_each(|level| visit(end >> level, false));
        }
        while low < high {
            if low % 2 == 1 {
                visit(low, true);
            }
            if high % 2 == 1 {
                visit(high - 1, true);
            }
            (low, high) = (low.div_ceil(2), high / 2);
        }
    }

    /// Values must never fall from one call to the next.
    pub fn raise(&mut self, cells: &Range<usize>, value: usize) {
        Self::visit(self.nodes.len() / 2, cells, |node, inside| {
            let (all, any) = &mut self.nodes[node];
            (*all, *any) = (if inside { value } else { *all }, value);
        });
    }

    pub fn greatest(&self, cells: &Range<usize>) -> usize {
        let mut greatest = 0;
        Self::visit(self.nodes.len() / 2, cells, |node, inside| {
            let (all, any) = self.nodes[node];
            greatest = greatest.max(if inside { any } else { all });
        });
        greatest
    }
}
