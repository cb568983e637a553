# Every Rust test, with its outside tools required. This also builds `uopc` for the later steps.
cargo test --locked --no-fail-fast
