# The C API, through both libraries and under valgrind, and the Python package over it.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

cp capi/include/uopc.h "$work/committed.h"
cargo check --locked -p uopc-capi --features header
diff -u "$work/committed.h" capi/include/uopc.h

SETUPTOOLS_RUST_CARGO_PROFILE=dev pip install --quiet --disable-pip-version-check --force-reinstall --no-deps ./python
cargo build --locked -p uopc-capi
libraries="$CARGO_TARGET_DIR/debug"
flags=(-std=c99 -Wall -Wextra -Werror -Icapi/include)
cc "${flags[@]}" capi/examples/scale.c "$libraries/libuopc.a" -lm -ldl -lpthread -o "$work/scale"
cc "${flags[@]}" capi/tests/api.c -L"$libraries" -Wl,-rpath,"$libraries" -luopc -o "$work/api"
c++ -fsyntax-only -x c++ capi/include/uopc.h

# Valgrind has no AVX-512 and hides it from the processor's features, so the saved file must not need it.
uopc build capi/tests/scale.uop --device cpu:generic -o "$work/scale.saved"
uopc run capi/tests/factor.uop -o "$work/factor.safetensors"
memcheck=(valgrind --quiet --error-exitcode=1 --leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite)
for runner in env "${memcheck[*]}"; do
  printed=$($runner "$work/scale")
  [[ "$printed" == $'10 20\n10 20 30 40' ]]
  $runner "$work/api" capi/tests/scale.uop "$work/scale.saved" "$work/factor.safetensors"
done

DEV=CPU pytest --quiet -p no:cacheprovider python/tests
