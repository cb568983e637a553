# The C API, through both libraries and pkg-config, and under valgrind.
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

libraries="$CARGO_TARGET_DIR/debug"
flags=(-std=c99 -Wall -Wextra -Werror -Icapi/include)
cc "${flags[@]}" capi/examples/scale.c "$libraries/libuopc.a" -lm -ldl -lpthread -o "$work/scale"
install -Dm644 capi/uopc.pc "$work/lib/pkgconfig/uopc.pc"
ln -s "$PWD/capi/include" "$work/include"
ln -s "$libraries/libuopc.so" "$work/lib"
export PKG_CONFIG_PATH="$work/lib/pkgconfig"
[[ "uopc $(pkg-config --modversion uopc)" == "$(uopc --version)" ]]
read -ra found < <(pkg-config --cflags --libs uopc)
cc "${flags[@]::4}" capi/tests/api.c "${found[@]}" -Wl,-rpath,"$libraries" -o "$work/api"
c++ -fsyntax-only -x c++ capi/include/uopc.h

# Valgrind lacks some of a processor's extensions, so the kernels must do without them.
[[ $(uname -m) != x86_64 ]] || narrow_cc="cc -mno-avx512f -mno-avxvnni -mno-gfni"
uopc build capi/tests/scale.uop --device cpu:generic -o "$work/scale.saved"
uopc run capi/tests/factor.uop -o "$work/factor.safetensors"
python -c 'import onnx, sys; onnx.save(onnx.parser.parse_model(sys.stdin.read()), sys.argv[1])' "$work/cache.onnx" <capi/tests/cache.onnxtxt
memcheck=(valgrind --quiet --error-exitcode=1 --leak-check=full --show-leak-kinds=definite --errors-for-leak-kinds=definite)
for runner in env "${memcheck[*]}"; do
  printed=$(CC=${narrow_cc:-cc} $runner "$work/scale")
  [[ "$printed" == $'10 20\n10 20 30 40' ]]
  CC=${narrow_cc:-cc} $runner "$work/api" capi/tests/scale.uop "$work/scale.saved" "$work/factor.safetensors" \
    "$work/cache.onnx" "$work/again.saved"
done
