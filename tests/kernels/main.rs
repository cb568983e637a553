//! Lowering against the evaluator. `UOPC_SEEDS=first..end` replaces each random test's own seeds.

mod barriers;
mod dot_products;
mod edges;
mod floats;
mod forms;
mod fusion;
mod gpu_fusion;
mod harness;
mod integer_products;
mod limits;
mod loops;
mod math;
mod meeting;
mod networks;
mod random;
mod schedules;
mod selection;
mod simplify;
mod streams;
mod tuning;
mod vectors;
mod written;
