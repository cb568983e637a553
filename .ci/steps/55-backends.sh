# The conformance suite on each backend that runs here: a part of it, or with --full all of it.
example="$CARGO_TARGET_DIR/debug/examples/backend"

conform() {
  local filters=("")
  ((FULL)) || filters=("${@:3}")
  for filter in "${filters[@]}"; do
    "$1" conform --device "$2" "$filter"
  done
}

conform uopc clang choice/
conform uopc cc queue/ loops/ meeting/ variable/ reduce/ product/ f32 f16 i8 u64
conform uopc opencl queue/ loops/ meeting/ choice/ variable/ f32x i8/ /pow
conform uopc dsp queue/ loops/ meeting/ choice/ variable/ product/u8 f32/ f16/ i64/ u8x128/ f32x3/
conform "$example" toy queue/ loops/ f16/
uopc conform --device examples/npu --trusted
uopc prove --device examples/npu | tail -n 1

# The NPU and the DSP on the corpus. The step for the corpus does all of it with --full.
[[ -d $UOPC_CORPUS ]] || { echo "skipped: there is no corpus at $UOPC_CORPUS"; exit 0; }
mapfile -t sample < <(printf '%s\n' "$UOPC_CORPUS"/onnx/*.json | awk 'NR % 20 == 3')
uopc check --device examples/npu --trusted "$UOPC_CORPUS"/{edge,bench/dsp} | tail -n 1
uopc check --device dsp "$UOPC_CORPUS"/{edge,bench/dsp} "${sample[@]}" | grep -v '^ok '

for bound in qgemm:60000 saturate:8000 qadd:20000 qconv1x1:800000 qdepthwise:90000; do
  count=$(uopc bench --device dsp --json "$UOPC_CORPUS/bench/dsp/${bound%:*}.json" | grep -oP '"instructions":\K\d+')
  echo "${bound%:*}: $count instructions, at most ${bound#*:}"
  ((count <= ${bound#*:})) || exit 1
done
