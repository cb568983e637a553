# Devices amd, hsa and hip on their models: the edge cases, and a part of the conformance suite or with --full all of it.
for device in amd:model hsa:model hip:model; do
  filter=variable/
  ((FULL == 0)) || filter=""
  uopc conform --device "$device" "$filter" | tee /dev/stderr | grep ' 0 failed, 0 unsupported$' >/dev/null
  [[ ! -d $UOPC_CORPUS ]] || uopc check --device "$device" "$UOPC_CORPUS/edge" | grep -v '^ok '
done
((FULL)) || exit 0

# The compiler accepts the kernels of the GPU benchmarks and of a model.
if [[ -d $UOPC_CORPUS ]]; then
  for capture in "$UOPC_CORPUS"/bench/gpu/*.json "$UOPC_CORPUS/models/resnet18.json"; do
    uopc encode --device amd "$capture" -o "$CARGO_TARGET_DIR/ci/amd" >/dev/null
  done
fi

# The numbers in PM4 and SDMA packets, against the headers of Linux's driver.
export UOPC_LINUX_SOURCE="$CARGO_TARGET_DIR/ci/linux"
mkdir -p "$UOPC_LINUX_SOURCE"
tar -xf /usr/src/linux-source-6.1.tar.xz -C "$UOPC_LINUX_SOURCE" --strip-components=1 --wildcards \
  '*/amd/amdgpu/*.h' '*/amd/include/soc21_enum.h' '*/amd/include/sienna_cichlid_ip_offset.h' '*/gc/gc_11_0_0_*.h'
cargo test --locked --workspace --test models amd::headers::packets
