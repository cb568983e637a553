# Vulkan on lavapipe, under the validation layers. They run spirv-val on each module, and print whatever they find.
export VK_INSTANCE_LAYERS=VK_LAYER_KHRONOS_validation XDG_RUNTIME_DIR="${XDG_RUNTIME_DIR:-/tmp}"
export VK_LAYER_ENABLES=VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT
log="$CARGO_TARGET_DIR/ci/vulkan.log"
mkdir -p "${log%/*}"

objects() { grep -q 'Validation \(Error\|Warning\)' "$log"; }

silently() {
  uopc "$@" >"$log" 2>&1 && ! objects || { grep -v '^ok ' "$log" | head -n 100 >&2; exit 1; }
  tail -n 1 "$log"
}

uopc run --no-cache --trusted --device vulkan tests/vulkan/invalid.uop >"$log" 2>&1 || true
objects || { echo "the validation layers have missed an invalid module" >&2; exit 1; }

filters=(queue/ loops/ meeting/ variable/ f32/ i8/)
((FULL)) && filters=("")
for filter in "${filters[@]}"; do silently conform --device vulkan "$filter"; done
filters=(u8x3/)
((FULL)) && filters=(bool 8 16 meeting/ product/)
for filter in "${filters[@]}"; do silently conform --device vulkan:no-bytes,no-atomics "$filter"; done

[[ -d $UOPC_CORPUS ]] || { echo 'skipped: there is no corpus'; exit 0; }
mapfile -t sample < <(printf '%s\n' "$UOPC_CORPUS"/onnx/*.json | awk -v step=$((FULL ? 1 : 20)) 'NR % step == 0')
silently check --device vulkan "$UOPC_CORPUS/edge" "${sample[@]}"
if ((FULL)); then silently check --device vulkan "$UOPC_CORPUS/fusion"; fi
