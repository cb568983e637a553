# The crate type-checks for Apple silicon, where the Metal backend has its framework. Only with --full.
((FULL)) || exit 0
target=aarch64-apple-darwin
if [[ ! -d "$(rustc --print target-libdir --target $target)" ]]; then
  toolchain="$CARGO_TARGET_DIR/ci/apple"
  [[ -x "$toolchain/bin/cargo" ]] || micromamba create -y -q -p "$toolchain" -c conda-forge rust=1.96.0 "rust-std-$target=1.96.0"
  export PATH="$toolchain/bin:$PATH"
fi

# The C code under `hub` needs Apple's SDK.
features=$(sed -n 's/^default = \[\(.*\)\]/\1/p' Cargo.toml | tr -d '" ' | tr , '\n' | grep -vx hub | paste -sd,)
CARGO_TARGET_DIR="$CARGO_TARGET_DIR/ci/apple-build" cargo check --locked --target $target --no-default-features --features "$features"
