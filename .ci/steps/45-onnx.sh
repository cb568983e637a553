# ONNX's own node cases, with constant sizes and with variables, and small models of many sizes beside ONNX Runtime.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
python tests/onnx/write_cases.py "$work/cases"
ORT_DISABLE_TELEMETRY=1 python tests/onnx/write_models.py "$work/models"
grep '^test_' tests/onnx/differing.txt | while read -r name; do rm -r "${work:?}/cases/$name"; done

# Every Nth case passes or is refused as not supported, and at least this many pass.
cases() {
  local step=$1 least=$2 folders last
  mapfile -t folders < <(printf '%s\n' "$work"/cases/* | awk -v step="$step" 'NR % step == 0')
  uopc check "${folders[@]}" "${@:3}" >"$work/log" 2>&1 || true
  last=$(tail -n 1 "$work/log")
  echo "uopc check ${*:3}: $last"
  [[ $last =~ ^([0-9]+)\ passed,\ ([0-9]+)\ failed(\ \(([0-9]+)\ of)? ]] &&
    ((BASH_REMATCH[1] >= least && BASH_REMATCH[2] == ${BASH_REMATCH[4]:-0})) && return
  grep -v '^ok ' "$work/log"
  return 1
}

cases 1 2150
cases $((FULL ? 1 : 5)) $((FULL ? 2150 : 420)) --vary
cases $((FULL ? 5 : 80)) $((FULL ? 420 : 25)) --device opencl
XDG_RUNTIME_DIR=$work cases $((FULL ? 1 : 20)) $((FULL ? 2150 : 100)) --device vulkan
uopc check "$work/models" | grep -v '^ok '
if ((FULL)); then
  cases 1 2150 --device interp
  cases 7 300 --device cc
  uopc check "$work/models" --device opencl:groups | grep -v '^ok '
  "$CARGO_TARGET_DIR/debug/examples/embed" "A dog runs in the park." "A puppy plays outside." | grep -E '^0\.[4-6]'
fi
