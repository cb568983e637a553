# No text rule of the core or of any device is refuted. One is unchecked only if it gives an op with no meaning, which the
# conformance suite runs, or matches a reduction, a hint or tiles, which the tests compare with the evaluator.
# A rule that is exact on every one of its inputs counts as proved.
#
#   prove LEAST_PERCENT_PROVED ARGUMENTS...
prove() {
  uopc prove "${@:2}" | awk -v least="$1" '
    { sub(/: rests on [a-z_ ]+,/, ":") }
    /has no meaning to compare|this `(reduce|prefetch|tile\.[a-z]+|async\.[a-z]+|group\.effect)` is beyond the prover/ { next }
    { print }
    /\): / { rules++ } /\): (proved|tested exactly, on all )/ { proved++ } /\): unchecked/ { unchecked++ }
    END { print proved " of " rules " proved"; exit !(rules > 0 && !unchecked && proved * 100 >= rules * least) }'
}

prove 90 --timeout 20

mapfile -t devices < <(uopc devices | awk '{ print "--device=" $1 }')
prove 60 --timeout $((FULL ? 30 : 2)) "${devices[@]}" --device=x86:{avx2,avx512vnni} --device=cuda:sm_80 --device=llvm:gfx1100

if ((FULL)); then
  # No mutant of the built-in rules that the evaluator refutes is called proved.
  cargo test --locked --workspace --test rewrite -- --ignored --exact mutants::all
  # The fuzz targets still build.
  cargo check --target-dir "$CARGO_TARGET_DIR/ci/fuzz" --manifest-path fuzz/Cargo.toml
fi
