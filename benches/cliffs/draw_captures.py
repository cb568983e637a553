"""Captures random layers and their gradients from tinygrad, for `cargo bench --bench cliffs -- --captures FOLDER`.

usage: draw_captures.py FOLDER FIRST END

Each capture holds tinygrad's own result, so `uopc check FOLDER` tests them too.
"""

import math
import pathlib
import random
import sys
from collections.abc import Callable

from tinygrad import Tensor

import uopc

# The shapes of its inputs, its function, and the products that it sums into each result.
Layer = tuple[list[tuple[int, ...]], Callable[..., Tensor], int]


def size(least: int, most: int) -> int:
    drawn = int(least * (most / least) ** random.random())
    shift = max(drawn.bit_length() - 2, 0) * random.randrange(2)
    return max(drawn >> shift << shift, least)


def image() -> tuple[int, int, int, int]:
    side = size(12, 96)
    return size(2, 16), size(8, 4096 // side), side, side


def linear() -> Layer:
    rows, depth, columns = size(16, 768), size(64, 1024), size(32, 1024)
    finishes: list[Callable[[Tensor], Tensor]] = [Tensor.relu, Tensor.gelu, Tensor.silu, Tensor.log_softmax]
    finish = random.choice(finishes)
    return [(rows, depth), (columns, depth), (columns,)], lambda x, w, b: finish(x @ w.T / depth**0.5 + b), depth


def conv() -> Layer:
    shape, taps, stride = image(), random.choice([1, 3, 3, 5]), random.choice([1, 1, 2])
    groups, outputs = random.choice([(1, size(8, 96)), (1, size(8, 96)), (shape[1], shape[1])])
    weight = (outputs, shape[1] // groups, taps, taps)
    how = {"stride": stride, "padding": taps // 2, "groups": groups}
    return [shape, weight], lambda x, w: x.conv2d(w, **how), math.prod(weight[1:])


def conv_transposed() -> Layer:
    shape, taps = image(), random.choice([2, 3, 4])
    weight = (shape[1], size(3, 48), taps, taps)
    return (
        [shape, weight],
        lambda x, w: x.conv_transpose2d(w, stride=2, padding=(taps - 1) // 2),
        shape[1] * taps**2 // 4,
    )


def pool() -> Layer:
    fold, taps = random.choice(["max_pool2d", "avg_pool2d"]), random.choice([2, 3])
    return [image()], lambda x: getattr(x, fold)((taps, taps), stride=2, padding=taps - 2), 0


def attention() -> Layer:
    shape, is_causal = (1, size(1, 8), size(32, 512), random.choice([32, 64])), random.random() < 0.5
    return [shape] * 3, lambda q, k, v: q.scaled_dot_product_attention(k, v, is_causal=is_causal), 2 * shape[2]


def norm() -> Layer:
    axes = random.choice([(-1,), (1, 2, 3), (2, 3), (0, 2, 3), (1,)])
    return [image()], lambda x: x.layernorm(axes), 0


def along_an_axis() -> Layer:
    axis, apply = random.randrange(3), random.choice([Tensor.softmax, Tensor.cumsum, Tensor.logsumexp, Tensor.var])
    return [(size(8, 96), size(8, 256), size(16, 512))], lambda x: apply(x, axis), 0


def lookup() -> Layer:
    words, tokens = size(64, 2048), size(512, 4096)
    return [(words, size(8, 256)), (tokens,)], lambda w, t: w[(t.detach().abs() * words / 4).int() % words], 0


def concat() -> Layer:
    shape, axis = image(), random.randrange(4)
    shapes = [(*shape[:axis], size(1, shape[axis]), *shape[axis + 1 :]) for _ in range(size(2, 12))]
    return list(shapes), lambda *parts: Tensor.cat(*parts, dim=axis), 0


def resize() -> Layer:
    shape, mode = image(), random.choice(["linear", "nearest"])
    return [shape], lambda x: x.interpolate((2 * shape[2], 2 * shape[3]), mode=mode), 0


LAYERS = [linear, linear, conv, conv, conv_transposed, pool, attention, norm, along_an_axis, lookup, concat, resize]


def draw(folder: pathlib.Path, seed: int) -> str:
    """Writes a capture, and returns its line of the list."""
    random.seed(seed)
    layer = random.choice(LAYERS)
    shapes, function, depth = layer()
    inputs = {f"x{at}": Tensor.randn(*shape).realize() for at, shape in enumerate(shapes)}
    result = function(*inputs.values()).shape
    wanted = random.choice([None, 0, min(len(shapes) - 1, int(layer is not lookup))])

    def run(**given: Tensor) -> Tensor:
        upstream, operands = given.pop("upstream", None), list(given.values())
        y = function(*operands)
        return y if wanted is None else y.gradient(operands[wanted], gradient=upstream)[0]

    if wanted is not None:
        inputs["upstream"] = Tensor.randn(*result).realize()
    uopc.export(folder / f"c{seed}.json", run, inputs)
    kind = layer.__name__ + ("" if wanted is None else f" gradient {wanted}")
    return f"c{seed}.json {2 * depth * math.prod(result)} {kind} {shapes}\n"


if __name__ == "__main__":
    place = pathlib.Path(sys.argv[1])
    place.mkdir(parents=True, exist_ok=True)
    (place / "draws.txt").write_text("".join(draw(place, seed) for seed in range(int(sys.argv[2]), int(sys.argv[3]))))
