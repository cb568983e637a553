# NVIDIA's assembler, which needs no GPU.
"$CARGO_TARGET_DIR/ci/venv/bin/pip" install --quiet --disable-pip-version-check 'nvidia-cuda-nvcc-cu12==12.9.*'
ln -sf "$CARGO_TARGET_DIR"/ci/venv/lib/python*/site-packages/nvidia/cuda_nvcc/bin/ptxas "$CARGO_TARGET_DIR/ci/venv/bin/"
