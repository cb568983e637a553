import threading
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
from tinygrad import Context, Tensor, TinyJit, UOp, Variable, dtypes, nn
from tinygrad.uop.ops import KernelInfo

import uopc

random = np.random.default_rng(0)


def normal(*shape):
    return Tensor(random.standard_normal(shape, np.float32))


def train(wrap, steps):
    Tensor.manual_seed(1)
    layers = [nn.Linear(16, 32), Tensor.relu, nn.Linear(32, 4)]
    optimiser = nn.optim.Adam(nn.state.get_parameters(layers), lr=0.01)

    @wrap
    def step(x, labels):
        optimiser.zero_grad()
        loss = x.sequential(layers).sparse_categorical_crossentropy(labels).backward()
        return loss.realize(*optimiser.schedule_step())

    batches = np.random.default_rng(1).standard_normal((steps, 32, 16), np.float32)
    with Context(TRAINING=1):
        return [step(Tensor(x), Tensor(x[:, :4].argmax(1).astype(np.int32))).item() for x in batches], step


def test_training_gives_the_same_losses():
    (want, _), (got, step) = train(TinyJit, 100), train(uopc.jit, 100)
    np.testing.assert_allclose(got, want, rtol=1e-4)
    assert step.replayed == 99 and got[-1] < got[0] / 3


def test_another_shape_or_number_is_compiled_anew():
    scaled_sum = uopc.jit(lambda x, scale: (x * scale).sum())
    for size, scale in [(3, 2), (9, 2), (3, 5), (3, 2)] * 3:
        assert scaled_sum(Tensor(list(range(size))), scale).item() == sum(range(size)) * scale
    assert scaled_sum.replayed == 9


class Slotted:
    __slots__ = ("lock", "values")

    def __init__(self):
        self.lock, self.values = threading.Lock(), [0]


# How to make an argument, and how to reach something in it that takes `[0] = number`.
MUTABLE = {
    "array": (lambda: np.zeros(2, np.float32), lambda it: it),
    "strided array": (lambda: np.zeros(4, np.float32)[::2], lambda it: it),
    "large array by columns": (lambda: np.zeros((300, 300), np.float32, order="F"), lambda it: it[7]),
    "array in a list": (lambda: [np.zeros(2, np.float32)], lambda it: it[0]),
    "bytearray": (lambda: bytearray(2), lambda it: it),
    "memoryview": (lambda: memoryview(bytearray(2)), lambda it: it),
    "deque": (lambda: deque([0]), lambda it: it),
    "attribute": (lambda: SimpleNamespace(values=[0], weight=Tensor([1])), lambda it: it.values),
    "slot beside a lock": (Slotted, lambda it: it.values),
}


@pytest.mark.parametrize("name", MUTABLE)
def test_an_argument_that_is_changed_in_place_is_seen(name):
    make, reach = MUTABLE[name]
    argument, results = make(), []
    double = uopc.jit(lambda it: Tensor(np.asarray(reach(it), np.float32)) * 2)
    for number in [0, 1, 2, 3, 4, 4, 4, 0]:
        reach(argument)[0] = number
        results.append(double(argument).tolist()[0])
    assert (results, double.replayed) == ([0, 2, 4, 6, 8, 8, 8, 0], 3)


def test_a_model_as_an_argument_is_replayed_until_it_gets_another_tensor():
    layer, apply = nn.Linear(1, 1, bias=False), uopc.jit(lambda layer, x: layer(x))
    for weight in (2.0, 3.0):
        layer.weight = Tensor([[weight]])
        assert [apply(layer, Tensor([x])).item() for x in (1.0, 2.0, 3.0)] == [weight, 2 * weight, 3 * weight]
    assert apply.replayed == 4


def test_kept_outputs_are_not_overwritten():
    total = Tensor([0])
    add = uopc.jit(lambda x: {"doubled": x * 2, "same": [x], "total": total.assign(total + x), "none": None})
    kept = [add(Tensor([number])) for number in range(5)]
    assert [(each["doubled"].item(), each["same"][0].item(), each["total"].item()) for each in kept] == [
        (2 * number, number, sum(range(number + 1))) for number in range(5)
    ]


def test_an_output_can_be_the_next_input():
    rotate, x = uopc.jit(lambda x: x.roll(1, 0) + 1), Tensor([0, 10, 20])
    for _ in range(6):
        x = rotate(x)
    assert x.tolist() == [6, 16, 26]


def test_writes_that_are_not_returned_happen():
    count, swapped, table = Tensor([0]), Tensor([1]), Tensor([0, 0, 0])

    @uopc.jit
    def step(x):
        count.assign(count + 1)
        swapped.replace(swapped * 2)
        table[1:2].assign(table[1:2] + 3)
        x += 1

    x = Tensor([0])
    for _ in range(5):
        step(x)
    assert (count.item(), swapped.item(), table.tolist(), x.item(), step.replayed) == (5, 32, [0, 15, 0], 5, 4)


def test_a_variable_output_size_follows_its_variable():
    n, x = Variable("n", 1, 8), Tensor(list(range(8)))
    head, shifted = uopc.jit(lambda x, n: x[:n] + 1), uopc.jit(lambda x: x + 1)
    for size in (3, 5, 8, 1, 4):
        for result in head(x, n.bind(size)), shifted(x[: n.bind(size)]):
            assert result.shape[0].unbind()[1] == size
            assert result.sum().item() == size * (size + 1) // 2
    assert head.replayed == shifted.replayed == 4


@pytest.mark.parametrize("frozen", [False, True])
def test_changes_between_calls_are_seen_unless_frozen(frozen):
    weight = Tensor([1.0])
    scale = uopc.jit(frozen=frozen, threads=1)(lambda x: x * weight)
    assert [scale(Tensor([2.0])).item() for _ in range(3)] == [2] * 3
    weight.assign(weight + 1)
    assert scale(Tensor([2.0])).item() == (2 if frozen else 4)
    weight.replace(Tensor([5.0]))
    assert [scale(Tensor([2.0])).item() for _ in range(3)] == [10] * 3


def test_a_write_between_the_first_calls_happens_once():
    weight = Tensor([1])
    scale = uopc.jit(lambda x: x * weight)
    scale(Tensor([1]))
    weight.assign(weight + 1)
    assert [scale(Tensor([1])).item() for _ in range(3)] == [2] * 3


def test_one_tensor_can_be_two_arguments_or_a_captured_one():
    total, x = Tensor([1]), Tensor([2])
    step = uopc.jit(lambda a, b: total.assign(total + a - 2 * b))
    pairs = [(x, x)] * 3 + [(x, Tensor([0]))] * 3 + [(total, x)]
    assert [step(*pair).item() for pair in pairs] == [-1, -3, -5, -3, -1, 1, -2]


def test_random_numbers_go_on_as_in_tinygrad():
    def draws(wrap):
        Tensor.manual_seed(3)
        draw = wrap(lambda: Tensor.rand(5))
        return [draw().tolist() for _ in range(4)]

    assert draws(uopc.jit) == draws(lambda draw: draw)


def test_lazy_random_weights_stay_different():
    first, second = Tensor.rand(4), Tensor.rand(4)
    assert 0 not in uopc.jit(lambda: first - second)().tolist()


def test_methods_and_nested_functions():
    class Scale:
        def __init__(self, factor):
            self.factor = Tensor([factor])

        @uopc.jit
        def __call__(self, x):
            return x * self.factor

    double, triple = Scale(2), Scale(3)
    both = uopc.jit(lambda x: triple(double(x)))
    assert [(double(Tensor([n])).item(), both(Tensor([n])).item()) for n in range(4)] == [
        (2 * n, 6 * n) for n in range(4)
    ]


def two_stores(x):
    def kernel(first, second, source):
        at = UOp.range(source.numel(), 0)
        stores = UOp.group(first[at].store(source[at] + 1), second[at].store(source[at] * 2))
        return stores.end(at).sink(arg=KernelInfo(name="two"))

    return Tensor.custom_kernel(Tensor.empty(24), Tensor.empty(24), x.flatten(), fxn=kernel)[:2]


FUNCTIONS = {
    "attention": lambda x: x.scaled_dot_product_attention(x, x, is_causal=True),
    "convolution": lambda x: x[None, None].conv2d(x[None, None, :2, :3], padding=1).max_pool2d(),
    "constants": lambda x: x[Tensor([3, 0])] + Tensor(np.arange(6, dtype=np.float32)),
    "view": lambda x: x[1:3].contiguous() + 1,
    "narrower": lambda x: x[1:].bitcast(dtypes.uint8).contiguous() + 1,
    "wider": lambda x: x.bitcast(dtypes.int64).contiguous() + 1,
    "copy": lambda x: x.to("CPU:1") + 1,
    "no input": lambda _: Tensor.ones(3),
    "empty": lambda x: x[:0],
    "sort": lambda x: x[0, :2].sort(),
    "two stores": two_stores,
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_results_agree_with_tinygrad(name):
    function = uopc.jit(FUNCTIONS[name])
    for _ in range(3):
        x = normal(4, 6).realize()
        results = [each if isinstance(each, tuple | list) else [each] for each in (function(x), FUNCTIONS[name](x))]
        for got, want in zip(*results, strict=True):
            np.testing.assert_allclose(got.numpy(), want.numpy(), rtol=1e-5, atol=1e-6)
    assert function.replayed == 2


def test_tensors_on_another_device_are_copied():
    total = Tensor([0, 0], device="PYTHON")
    add = uopc.jit(lambda x: total.assign(total + x) * 2)
    assert [add(Tensor([1, 2], device="PYTHON")).tolist() for _ in range(3)] == [[2, 4], [4, 8], [6, 12]]
    assert total.tolist() == [3, 6]


@pytest.mark.parametrize(
    ("options", "result", "cause"),
    [
        ({}, lambda: 7, "returns a int"),
        ({}, lambda: Tensor([1, 2]).shard(("CPU:1", "CPU:2")).sum().to("CPU"), "sharded"),
        ({"device": "abacus"}, lambda: None, "unknown device"),
        ({"speed": 1}, lambda: None, "no option"),
    ],
)
def test_a_refusal_names_its_cause_and_loses_no_write(options, result, cause):
    count = Tensor([0])

    @uopc.jit(**options)
    def step():
        count.assign(count + 1)
        return result()

    step()
    with pytest.raises(uopc.Error, match=cause):
        step()
    assert count.item() == 2
