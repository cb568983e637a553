# The C API, through both libraries and under valgrind, and the Python package over it.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

libraries="$CARGO_TARGET_DIR/debug"
flags=(-std=c99 -Wall -Wextra -Werror -Icapi/include)
cc "${flags[@]}" capi/examples/scale.c "$libraries/libuopc.a" -lm -ldl -lpthread -o "$work/scale"
cc "${flags[@]}" capi/tests/api.c -L"$libraries" -Wl,-rpath,"$libraries" -luopc -o "$work/api"
c++ -fsyntax-only -x c++ capi/include/uopc.h

# Valgrind lacks some of a processor's extensions, so the kernels must do without them.
[[ $(uname -m) != x86_64 ]] || narrow_cc="cc -mno-avx512f -mno-avxvnni -mno-gfni"
uopc build capi/tests/scale.uop --device cpu:generic -o "$work/scale.saved"
uopc run capi/tests/factor.uop -o "$work/factor.safetensors"
memcheck=(valgrind --quiet --error-exitcode=1 --leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite)
for runner in env "${memcheck[*]}"; do
  printed=$(CC=${narrow_cc:-cc} $runner "$work/scale")
  [[ "$printed" == $'10 20\n10 20 30 40' ]]
  CC=${narrow_cc:-cc} $runner "$work/api" capi/tests/scale.uop "$work/scale.saved" "$work/factor.safetensors"
done

if ((FULL)); then
  SETUPTOOLS_RUST_CARGO_PROFILE=dev CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_TARGET_DIR="$CARGO_TARGET_DIR/ci/python" \
    pip install --quiet --disable-pip-version-check --no-deps --target "$work/python" ./python
else
  # What pip would install, without building the library a second time.
  mkdir "$work/python"
  cp -r python/uopc "$work/python"
  cp "$libraries/libuopc.so" "$work/python/uopc/_native.so"
fi
PYTHONPATH="$work/python" DEV=CPU pytest --quiet -p no:cacheprovider python/tests
