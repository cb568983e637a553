# The corpus: a sample on the evaluator and with both C compilers, or all of it on every device.
if [[ ! -d "$UOPC_CORPUS" ]]; then
  echo "skipped: there is no corpus at $UOPC_CORPUS"
  exit 0
fi

check() {
  echo "uopc check --device $1${CC:+ with $CC}"
  uopc check --device "$@" | grep -v '^ok '
}

small=("$UOPC_CORPUS"/{edge,onnx,bench/dsp})
check interp "${small[@]}"

if ((FULL)); then
  for compiler in gcc clang; do
    CC=$compiler check cpu "${small[@]}" "$UOPC_CORPUS/models"
  done
  for device in $(uopc devices | awk '$2 != "unavailable:" && $1 !~ /^(cpu|interp|disk)$|:/ { print $1 }'); do
    check "$device" "${small[@]}"
  done
  exit
fi

# Each compiler gets another eighth of the ONNX tests.
offset=0
for compiler in gcc clang; do
  mapfile -t sample < <(printf '%s\n' "$UOPC_CORPUS"/onnx/*.json | awk -v offset=$offset 'NR % 8 == offset')
  CC=$compiler check cpu "$UOPC_CORPUS"/{edge,bench/dsp} "${sample[@]}"
  offset=4
done
check cpu "$UOPC_CORPUS/models/resnet18.json"
