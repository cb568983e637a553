# The corpus: on the evaluator and the CPU with a sample for both C compilers, or all of it on every device.
if [[ ! -d "$UOPC_CORPUS" ]]; then
  echo "skipped: there is no corpus at $UOPC_CORPUS"
  exit 0
fi

check() {
  echo "uopc check --device $1"
  uopc check --device "$@" | grep -v '^ok '
}

small=("$UOPC_CORPUS"/{edge,onnx,bench/dsp})
check interp "${small[@]}"

if ((FULL)); then
  for device in cpu cc clang llvm; do
    check "$device" "${small[@]}" "$UOPC_CORPUS/models"
  done
  for device in cpu llvm opencl nv:model; do
    check "$device" "$UOPC_CORPUS/fusion"
  done
  if uopc devices | grep -q '^x86 .*through'; then
    echo "uopc check --device x86, with no compiler"
    env PATH= "$(command -v uopc)" check --device x86 "${small[@]}" "$UOPC_CORPUS"/{models,fusion} | grep -v '^ok '
  fi
  others=$(uopc devices | awk '$2 != "unavailable:" && $1 !~ /^(cpu|cc|clang|llvm|x86|opencl|vulkan|interp|disk)$|:/ { print $1 }')
  for device in $others; do
    check "$device" "${small[@]}"
  done
  exit
fi

check cpu "${small[@]}" "$UOPC_CORPUS/models/resnet18.json"
if uopc devices | grep -q '^x86 .*through'; then check x86 "$UOPC_CORPUS/fusion"; fi
# Each C compiler gets another sixteenth of the ONNX tests.
offset=0
for device in cc clang; do
  mapfile -t sample < <(printf '%s\n' "$UOPC_CORPUS"/onnx/*.json | awk -v offset=$offset 'NR % 16 == offset')
  check "$device" "$UOPC_CORPUS"/{edge,bench/dsp} "${sample[@]}"
  offset=8
done
