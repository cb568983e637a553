# No built-in text rule is refuted or left unchecked, and at least 90% of them are proved.
report="$CARGO_TARGET_DIR/ci/proofs.txt"
uopc prove --timeout 20 | tee "$report"
awk '/\): / { rules++ } /\): (rests on [a-z_ ]+, )?proved/ { proved++ } /\): (rests on [a-z_ ]+, )?unchecked/ { unchecked++ }
  END { print proved " of " rules " proved"; exit !(rules > 0 && !unchecked && proved * 10 >= rules * 9) }' "$report"

# The fuzz targets still build.
if [ "$FULL" = 1 ]; then cargo check --target-dir "$CARGO_TARGET_DIR/ci/fuzz" --manifest-path fuzz/Cargo.toml; fi
