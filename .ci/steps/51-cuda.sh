# NVIDIA's assembler accepts the PTX of the corpus. Without --full, that is every 20th operator and no model.

[[ -d $UOPC_CORPUS ]] || { echo "skipped: there is no corpus at $UOPC_CORPUS"; exit 0; }
work="$CARGO_TARGET_DIR/ci/ptx"
rm -rf "$work"
mkdir -p "$work"
mapfile -t captures < <(printf '%s\n' "$UOPC_CORPUS"/onnx/*.json | awk -v step=$((FULL ? 1 : 20)) 'NR % step == 0')
captures+=("$UOPC_CORPUS"/edge/*.json "$UOPC_CORPUS"/bench/gpu/*.json)
((FULL == 0)) || captures+=("$UOPC_CORPUS"/models/*.json)

for capture in "${captures[@]}"; do
  # Each kernel is a module of its own, from its version to its last brace.
  uopc lower --device cuda:sm_90a "$capture" | awk -v stem="$work/$(basename "$capture" .json)" '
    /^\.version/ { file = stem "." ++count ".ptx" }
    file { print > file }
    /^}$/ { close(file); file = "" }'
done
printf '%s\0' "$work"/*.ptx | xargs -0 -P "$(nproc)" -n 1 ptxas -arch sm_90a -o /dev/null
