//! What passes and heuristics know about a kernel's loops. Fusion, every scheduler and outside backends read these.
//!
//! | To learn | Ask |
//! |---|---|
//! | how an index moves with each loop | [`Linear`], or [`stride`] for an access |
//! | how wide an access can be, and its constant part | [`Alignments`], [`displaced`] |
//! | a loop's size and kind | [`extent`], [`fixed_count`], [`kind`] |
//! | which loops fill a buffer, and what they compute | [`LoopNest`] |
//! | which loops can run side by side | [`distinct_ranges`] |
//! | whether a reduction is a matrix product or a convolution | [`Contraction`] |
//!
//! ```
//! use uopc::lower::analysis::{Contraction, LoopNest, stride};
//! use uopc::uop::Graph;
//!
//! let (graph, kernel) = Graph::parse("matmul", "
//!     kernel matmul(c: f32[4, 6], a: f32[4, 5], b: f32[5, 6]) {
//!       k = range(5)
//!       for i in 4, j in 6 { c[i * 6 + j] = reduce<add>(a[i * 5 + k] * b[k * 6 + j], k) }
//!     }")?;
//! let nest = LoopNest::of(&graph, graph.sources(kernel)[0]).unwrap();
//! let &[i, j] = &nest.ranges[..] else { panic!() };
//! assert_eq!(stride(&graph, nest.store, i), Some(6));
//!
//! let product = Contraction::under(&graph, nest.store).next().unwrap();
//! assert_eq!(product.own_ranges(&graph, 0, &nest.ranges)[..], [i]);
//! assert_eq!(product.own_ranges(&graph, 1, &nest.ranges)[..], [j]);
//! # Ok::<(), uopc::Error>(())
//! ```

mod accesses;
mod alignment;
mod attention;
mod block_sums;
mod chain;
mod contraction;
mod dependences;
mod facts;
mod linear;
mod masks;
mod nest;
mod ranges;

pub(crate) use accesses::{Uses, cast_load, divided_by, divided_range, expands};
pub use accesses::{by_stride, contiguous_pair, read_stride, stride};
pub use alignment::{Alignments, displaced};
pub(crate) use attention::{Attention, Edge};
pub(crate) use block_sums::BlockSum;
pub(crate) use chain::Chain;
pub use contraction::Contraction;
pub use dependences::distinct_ranges;
pub(crate) use facts::{Facts, conjunction, conjuncts, minimum};
pub use linear::Linear;
pub(crate) use linear::gcd;
pub(crate) use masks::{Masked, identity, negation, solved};
pub use nest::{LoopNest, NestKey, is_unscheduled, loads_under, nodes_under, outer_reductions};
pub(crate) use nest::{is_plain, is_update};
pub(crate) use ranges::is_marked;
pub use ranges::{closed, count, extent, fixed_count, is_uniform, kind, number, points, reads_memory};
