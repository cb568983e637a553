# OpenCL kernels on PoCL and under Oclgrind, scheduled both for a CPU and for a GPU.
[[ -d $UOPC_CORPUS ]] || { echo 'skipped: there is no corpus'; exit 0; }

# Every Nth capture of a folder, from the Kth on; with --full, every Mth.
sample() {
  printf '%s\n' "$UOPC_CORPUS/$1"/*.json | awk -v step=$((FULL ? $3 : $2)) -v first="$4" 'NR % step == first % step'
}

mapfile -t captures < <(sample edge 2 1 0 && sample onnx 40 1 0)
uopc check --device opencl "${captures[@]}" | grep -v '^ok '
mapfile -t captures < <(sample edge 2 1 1 && sample onnx 40 1 20)
uopc check --device opencl:groups "${captures[@]}" | grep -v '^ok '
if ((FULL)); then
  uopc check --device opencl "$UOPC_CORPUS/models"
fi

# Oclgrind exits with 0 whatever it finds, so its log is what counts. It cannot build or run two kernels at once,
# so each capture gets a process of its own, with one thread for compiling.
work="$CARGO_TARGET_DIR/ci/oclgrind"
mkdir -p "$work/vendors"
echo /usr/lib/oclgrind/liboclgrind-rt-icd.so >"$work/vendors/oclgrind.icd"
export OCL_ICD_VENDORS="$work/vendors" OCLGRIND_DATA_RACES=1 OCLGRIND_LOG="$work/log" RAYON_NUM_THREADS=1
# It misreads some optimised code: a vector comparison widens to 255 instead of 1.
export OCLGRIND_BUILD_OPTIONS=-cl-opt-disable

uopc run --no-cache --trusted --device opencl:exact tests/opencl/stray.uop >/dev/null
grep -q 'Invalid write' "$OCLGRIND_LOG" || { echo "Oclgrind has missed a stray write" >&2; exit 1; }

for style in groups vectors; do
  mapfile -t captures < <(sample edge 1 1 0 && sample onnx 20 4 "${#style}")
  for capture in "${captures[@]}"; do
    uopc check --no-cache --device "opencl:$style,exact" "$capture" >"$work/out" || { cat "$work/out" >&2; exit 1; }
    if [[ -s "$OCLGRIND_LOG" ]]; then
      echo "Oclgrind objects to $capture with $style:" >&2
      head -n 100 "$OCLGRIND_LOG" >&2
      exit 1
    fi
  done
  echo "Oclgrind's log is empty for ${#captures[@]} captures with $style"
done
