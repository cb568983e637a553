# Devices amd, hsa and hip on their models: the edge cases, and a part of the conformance suite or with --full all of it.
for device in amd:model hsa:model hip:model; do
  filter=variable/
  ((FULL == 0)) || filter=""
  uopc conform --device "$device" "$filter" | tee /dev/stderr | grep ' 0 failed, 0 unsupported$' >/dev/null
  [[ ! -d $UOPC_CORPUS ]] || uopc check --device "$device" "$UOPC_CORPUS/edge" | grep -v '^ok '
done

# A WMMA product on tinygrad's emulator, which only a checkout of its repository has.
if [[ -n ${UOPC_TINYGRAD_SOURCE:-} ]]; then
  PYTHONPATH=$UOPC_TINYGRAD_SOURCE python tests/models/amd/emulator.py
else
  echo 'skipped: the emulator needs a checkout of tinygrad; set UOPC_TINYGRAD_SOURCE'
fi
((FULL)) || exit 0

# The compiler accepts the kernels of the GPU benchmarks and of a model.
if [[ -d $UOPC_CORPUS ]]; then
  for capture in "$UOPC_CORPUS"/bench/gpu/*.json "$UOPC_CORPUS/models/resnet18.json"; do
    uopc encode --device amd "$capture" -o "$CARGO_TARGET_DIR/ci/amd" >/dev/null
  done
  for capture in "$UOPC_CORPUS"/bench/gpu/{attention,conv3x3,gemm_f16}.json; do
    for architecture in gfx90a gfx942; do
      uopc encode --device "hip:$architecture" "$capture" -o "$CARGO_TARGET_DIR/ci/amd" >/dev/null
    done
  done
fi

# The numbers in PM4 and SDMA packets, against the headers of Linux's driver.
export UOPC_LINUX_SOURCE="$CARGO_TARGET_DIR/ci/linux"
mkdir -p "$UOPC_LINUX_SOURCE"
tar -xf /usr/src/linux-source-6.1.tar.xz -C "$UOPC_LINUX_SOURCE" --strip-components=1 --wildcards \
  '*/amd/amdgpu/*.h' '*/amd/include/soc21_enum.h' '*/amd/include/sienna_cichlid_ip_offset.h' '*/gc/gc_11_0_0_*.h'
cargo test --locked --workspace --test models amd::headers::packets
