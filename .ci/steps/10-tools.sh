# The compilers, and the tools of the C and Python checks.
install_packages gcc clang valgrind libdlpack-dev binutils pkg-config
python3 -m venv "$CARGO_TARGET_DIR/ci/venv"
"$CARGO_TARGET_DIR/ci/venv/bin/pip" install --quiet --disable-pip-version-check tinygrad==0.14.0 numpy pytest playwright ruff mypy \
  onnx==1.24.0 onnxruntime pillow
