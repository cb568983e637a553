# Every Rust test, with its outside tools required. This also builds `uopc`, the C library and the examples for the later steps.
cargo test --locked --no-fail-fast --workspace
# With the examples, the features are those of the tests, so nothing is compiled again.
cargo build --locked --workspace --lib --examples
