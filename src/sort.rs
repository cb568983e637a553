//! Stable sorts that share one copy of the algorithm.
//!
//! The standard library's are compiled anew for each type and each closure, at about 8 KB of code apiece. They are
//! worth that only in hot loops.

use std::cmp::Ordering;

/// Like the slice's `sort`, `sort_by` and `sort_by_key`.
pub(crate) trait Sort<T> {
    fn order_by(&mut self, compare: impl FnMut(&T, &T) -> Ordering);

    fn order_by_key<K: Ord>(&mut self, mut key: impl FnMut(&T) -> K) {
        self.order_by(|a, b| key(a).cmp(&key(b)));
    }

    fn order(&mut self)
    where
        T: Ord,
    {
        self.order_by(T::cmp);
    }
}

impl<T> Sort<T> for [T] {
    fn order_by(&mut self, mut compare: impl FnMut(&T, &T) -> Ordering) {
        if self.len() > 1 {
            for (position, other) in swaps(self.len(), &mut |a, b| compare(&self[a], &self[b])).into_iter().enumerate()
            {
                self.swap(position, other);
            }
        }
    }
}

/// For each position in turn, the one to swap it with so that all end in order.
#[inline(never)]
fn swaps(count: usize, compare: &mut dyn FnMut(usize, usize) -> Ordering) -> Vec<usize> {
    let mut from: Vec<usize> = (0..count).collect();
    from.sort_by(|&a, &b| compare(a, b));
    for position in 0..count {
        // An element that stood before this position has been swapped away since.
        while from[position] < position {
            from[position] = from[from[position]];
        }
    }
    from
}

#[cfg(test)]
mod tests {
    use super::Sort;

    #[test]
    fn agrees_with_the_stable_sort() {
        // Every list of up to six keys from 0 to 3, and so every pattern of ties.
        for (length, digits) in (0..=6).flat_map(|length| (0..4usize.pow(length)).map(move |digits| (length, digits))) {
            let mut ours: Vec<_> = (0..length).map(|position| (digits >> (2 * position) & 3, position)).collect();
            let mut expected = ours.clone();
            expected.sort_by_key(|&(key, _)| key);
            ours.order_by_key(|&(key, _)| key);
            assert_eq!(ours, expected);
        }
    }
}
