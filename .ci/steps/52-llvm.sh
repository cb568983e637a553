# Device llvm, with no compiler on the path: the conformance suite and the corpus. Without --full, a part of each.
uopc=$(command -v uopc)
llvm() {
  PATH="" "$uopc" "$1" --device llvm "${@:2}" | grep -v '^ok '
}

llvm conform
for filter in $( ((FULL)) && echo / || echo loops/ f32x); do
  UOPC_LLVM=libLLVM-15.so.1 llvm conform "$filter"
done

[[ -d $UOPC_CORPUS ]] || { echo "skipped: there is no corpus at $UOPC_CORPUS"; exit 0; }
# The step for the corpus does the rest of it with --full.
mapfile -t sample < <(printf '%s\n' "$UOPC_CORPUS"/onnx/*.json | awk 'NR % 8 == 2')
llvm check "$UOPC_CORPUS/edge" "${sample[@]}"
((FULL == 0)) || llvm check "$UOPC_CORPUS/models"
