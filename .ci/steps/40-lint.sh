# Format, lints and documentation. The C header must be what the `header` feature writes.
cargo fmt --all --check
header=$(<capi/include/uopc.h)
cargo clippy --locked --workspace --all-targets --features uopc-capi/header -- -D warnings
diff -u <(echo "$header") capi/include/uopc.h
cargo clippy --locked --no-default-features --all-targets -- -D warnings
cargo check --locked --test outside
RUSTDOCFLAGS="-D warnings" cargo doc --locked --no-deps
if git grep -nE 'feature *= *"' src/uop src/lower src/encode; then
  echo "a Cargo feature must not change what is lowered"
  exit 1
fi

mapfile -t scripts < <(git ls-files '*.py' '*.pyi')
ruff check --no-cache --config python/pyproject.toml "${scripts[@]}"
ruff format --no-cache --config python/pyproject.toml --check "${scripts[@]}"
mypy --config-file python/pyproject.toml --cache-dir "$CARGO_TARGET_DIR/ci/mypy-package" \
  --python-executable "$CARGO_TARGET_DIR/ci/torch/bin/python" python/uopc
mapfile -t benches < <(git ls-files 'benches/*.py')
if ((${#benches[@]})); then
  mypy --ignore-missing-imports --cache-dir "$CARGO_TARGET_DIR/ci/mypy" "${benches[@]}"
fi
