"""The backend of `torch.compile`. `opinfo.py` checks each operator, and `benches/pytorch/check.py` whole models."""

import copy
import os
from functools import partial

import pytest

import uopc

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional
checkpoint = pytest.importorskip("torch.utils.checkpoint").checkpoint


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.device(os.environ.get("UOPC_TORCH_DEVICE", "cpu")):
        yield


@pytest.fixture
def programs(monkeypatch):
    """The programs that are compiled."""
    from uopc._torch.trace import Trace

    made, finish = [], Trace.finish
    monkeypatch.setattr(Trace, "finish", lambda trace: made.append(finish(trace)) or made[-1])
    return made


def strict(function, **options):
    return torch.compile(function, backend="uopc", fullgraph=True, options={"strict": True}, **options)


def agree(function, *arguments, compiled=None, **tolerances):
    """In results with their strides, in what is written, and in gradients."""
    sides = []
    for call in (compiled or strict(function), function):
        own = copy.deepcopy(arguments)
        results = torch.utils._pytree.tree_leaves(call(*own))
        if ends := [result for result in results if result.requires_grad]:
            sum((end.float() * torch.arange(end.numel()).view(end.shape).cos()).sum() for end in ends).backward()
        sides.append((results, own, [getattr(argument, "grad", None) for argument in own]))
    torch.testing.assert_close(*sides, equal_nan=True, **tolerances)
    assert all(
        a.stride() == b.stride() for a, b in zip(sides[0][0], sides[1][0], strict=True) if min(a.shape, default=0) > 1
    )


def test_training_follows_eager_with_any_optimiser():
    model = nn.Sequential(
        *(nn.Conv2d(3, 8, 3, 2, 1, bias=False), nn.BatchNorm2d(8), nn.GELU(), nn.MaxPool2d(2)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)),
    ).double()
    twin = copy.deepcopy(model)
    compiled = strict(twin)
    for batch in (4, 4, 6, 7):
        x, labels = torch.randn(batch, 3, 12, 12).double(), torch.randint(5, (batch,))
        for call in (model, compiled):
            F.cross_entropy(call(x), labels).backward()
            for parameter in call.parameters():
                # Through `data`, no version counter tells of the change.
                parameter.data -= 0.1 * parameter.grad
                parameter.grad = None
        torch.testing.assert_close(twin.state_dict(), model.state_dict())


def layers(x, weight):
    for _ in range(4):
        first, second = (x @ weight).tanh().t().chunk(2)
        x = torch.cat([first.sin() * second, second.where(first > 0, 1)]).t()
    return x


def test_saved_tensors_share_one_of_each_dtype():
    x, weight, saved = torch.randn(8, 16, requires_grad=True), torch.randn(16, 16, requires_grad=True), []
    agree(layers, x, weight, atol=1e-4, rtol=1e-4)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        strict(layers)(x, weight)
    own = [tensor.dtype for tensor in saved if tensor.data_ptr() not in (x.data_ptr(), weight.data_ptr())]
    assert sorted(own, key=str) == [torch.bool, torch.float32]


@pytest.mark.parametrize("wrap", [lambda call: call, lambda call: partial(checkpoint, call, use_reentrant=False)])
def test_each_pass_keeps_its_own_saved_tensors(wrap):
    xs, weight = torch.randn(3, 8, 16), torch.randn(16, 16, requires_grad=True)
    gradients = []
    for call in (wrap(strict(layers)), layers):
        ends = [call(x, weight).sum() for x in xs]
        gradients.append([torch.autograd.grad(end, weight, retain_graph=True) for end in ends * 2])
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore::uopc.FallbackWarning")
@pytest.mark.parametrize("name", ["tanh", "cos", "cat"])
def test_saved_tensors_cross_an_operator_that_is_refused(name, monkeypatch):
    from uopc._torch.ops import table

    def refuse(*_arguments):
        raise uopc.Unsupported("the test says so")

    monkeypatch.setitem(table._LOWERINGS, f"aten::{name}", refuse)
    x, weight = torch.randn(8, 16, requires_grad=True), torch.randn(16, 16, requires_grad=True)
    agree(layers, x, weight, compiled=torch.compile(layers, backend="uopc"), atol=1e-4, rtol=1e-4)


def test_a_range_of_sizes_is_one_program(programs):
    def function(x, w):
        return (x @ w).softmax(1).transpose(0, 1).flatten(1) + x.shape[1], x[:, -1].cumsum(0)

    compiled, w = strict(function, dynamic=True), torch.randn(24, 20)
    for batch, length in [(3, 40), (2, 41), (5, 64), (16, 33), (7, 50)]:
        agree(function, torch.randn(batch, length, 24), w, compiled=compiled, atol=1e-4, rtol=1e-5)
    assert len(programs) == 2


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.T,
        lambda x: x[1::2, 2:],
        lambda x: x[:1].expand(4, -1),
        lambda x: x.flatten().unfold(0, 5, 2),
        lambda x: x[:, :0],
    ],
)
def test_inputs_with_any_strides(view):
    x = view(torch.randn(6, 7))
    torch.testing.assert_close(strict(lambda x: (x * 2, x.sum(0)))(x), (x * 2, x.sum(0)))


def store(cache, place):
    cache = cache.detach()
    cache[:, place : place + 1] = cache[:, :1] * 2
    return cache.sum(1)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, n: (x.topk(3).values, *x.sort()),
        lambda x, n: (x.std(), x.var(1), x / n**0.5),
        lambda x, n: (F.mse_loss(x, x.flip(1)), F.huber_loss(x, x.flip(0))),
        lambda x, n: F.interpolate(x[None, None], size=(9, 9), mode="bilinear"),
        lambda x, n: F.interpolate(x[None, None], scale_factor=2),
        lambda x, n: (x.diagonal(1) * 2, torch.arange(n, 0, -1, device=x.device)),
        store,
    ],
)
def test_new_sizes_need_no_new_program(function, programs):
    compiled, counts = strict(function, dynamic=True), []
    for length in range(23, 32):
        agree(
            function,
            torch.randn(5, length).double().requires_grad_(function is not store),
            length - 3,
            compiled=compiled,
        )
        counts.append(len(programs))
    assert counts[3] == counts[-1]


def test_inputs_that_share_memory_later():
    compiled, x = strict(lambda a, b: a.add_(b)), torch.ones(4)
    compiled(torch.ones(4), torch.ones(4))
    compiled(x, x.detach())
    assert x.tolist() == [2] * 4


def test_views_stay_views():
    x = torch.randn(4, 6)
    row, whole, part = strict(lambda x: (x[1], y := x + 1, y.T[2:]))(x)
    row.zero_(), part.fill_(5)
    assert not x[1].any() and (whole[:, 2:] == 5).all() and (whole[:, :2] != 5).all()


def test_inputs_are_written():
    def swap(a, b, cache, place):
        old = a.clone()
        a.copy_(b), b.copy_(old * 2), cache.index_copy_(0, place, a[None]), cache[0].add_(1)
        return cache.sum()

    agree(swap, torch.randn(3), torch.randn(3), torch.zeros(5, 3), torch.tensor([2]))


def test_a_strided_input_is_written_and_its_gaps_are_not():
    x = torch.zeros(4, 4)
    strict(lambda part: part.add_(1).sum())(x[:, ::2])
    assert x.tolist() == [[1, 0, 1, 0]] * 4


def test_kept_outputs_stay():
    compiled = strict(lambda x: x * 2, mode=None)
    kept = [compiled(torch.full((8,), float(step))) for step in range(10)]
    assert [result[0].item() for result in kept] == [2 * step for step in range(10)]


def test_autocast():
    model = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.SiLU(), nn.Linear(64, 8))
    x = torch.randn(16, 32, requires_grad=True)
    agree(torch.autocast(x.device.type, torch.bfloat16)(model.forward), x, atol=2**-7, rtol=2**-6)


def test_random_numbers_follow_the_seed():
    compiled, x = strict(lambda x: (F.dropout(x, 0.25), torch.randn_like(x), torch.rand_like(x))), torch.ones(20000)
    draws = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws += [torch.stack(compiled(x.requires_grad_())) for _ in range(2)]
    assert torch.equal(draws[0], draws[2]) and not any(torch.equal(draws[0], draws[at]) for at in (1, 4))
    dropped, normal, uniform = draws[0]
    moments = torch.stack([(dropped == 0).float().mean(), dropped.mean(), normal.mean(), normal.std(), uniform.mean()])
    torch.testing.assert_close(moments, torch.tensor([0.25, 1, 0, 1, 0.5]), atol=0.03, rtol=0)
    assert torch.corrcoef(draws[0]).triu(1).abs().max() < 0.03
    torch.testing.assert_close(torch.autograd.grad(dropped.sum(), x)[0], dropped)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("kind", ["plain", "causal", "masked", "broadcast", "grouped"])
def test_attention(kind, dtype):
    from torch.nn.attention import SDPBackend, sdpa_kernel

    mask = (torch.rand(2, 1, 24, 24) > 0.3).index_fill(2, torch.tensor([3]), False)
    extra = {"causal": {"is_causal": True}, "masked": {"attn_mask": mask}, "grouped": {"enable_gqa": True}}.get(
        kind, {}
    )
    extra = {"attn_mask": mask.any(-1, keepdim=True).expand_as(mask)} if kind == "broadcast" else extra
    heads = (4, 2, 2) if kind == "grouped" else (4, 4, 4)
    parts = [torch.randn(2, count, 24, 16, dtype=dtype, requires_grad=True) for count in heads]
    tolerances = {"atol": 2**-5, "rtol": 2**-6} if dtype == torch.bfloat16 else {}
    function = lambda *parts: F.scaled_dot_product_attention(*parts, **extra).contiguous()  # noqa: E731
    # In a row that is all masked, cuDNN's kernel gives the mean of the values, and PyTorch's own give zeros.
    own = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    agree(sdpa_kernel(own)(function), *parts, compiled=strict(function), **tolerances)


@pytest.mark.parametrize(
    ("sizes", "how"),
    [
        ((9,), {"size": 31, "mode": "linear", "align_corners": True}),
        ((1, 7), {"size": (5, 3), "mode": "bilinear"}),
        ((6, 5), {"scale_factor": (2, 3.7), "mode": "bilinear"}),
        ((2, 11), {"size": (9, 4), "mode": "bilinear", "align_corners": True}),
        ((5, 8), {"scale_factor": 2}),
        ((7, 3), {"size": (4, 10), "mode": "nearest-exact"}),
        ((3, 4, 2), {"scale_factor": 1.5, "mode": "trilinear"}),
    ],
)
def test_resizing_gathers_its_gradient(sizes, how, monkeypatch):
    from uopc import _torch

    codes, compile_graph = [], _torch.CompiledGraph
    monkeypatch.setattr(
        _torch, "CompiledGraph", lambda graph, *rest: codes.append(graph.code) or compile_graph(graph, *rest)
    )
    agree(lambda x: F.interpolate(x, **how), torch.randn(2, 3, *sizes, requires_grad=True))
    assert len(codes) == 2 and "index_put" not in codes[1]


@pytest.mark.parametrize(
    "window",
    [(2,), (3, 2, 1), (3, 1, 1), (2, 3, 1, 1, False, True), (2, 2, 0, 3, False, True), (5, 1, 2), ((1, 4), (2, 3))],
)
def test_pooling_sends_each_gradient_to_its_maximum(window):
    agree(nn.MaxPool2d(*window), torch.randn(2, 3, 11, 14, requires_grad=True))


def test_the_slope_of_gelu_over_its_range():
    x = torch.cat([torch.linspace(-16, 16, 20001), torch.tensor([-1e30, 1e30, 1e-30, torch.nan])]).requires_grad_()
    got, want = (
        torch.autograd.grad(call(own).sum(), x)[0] for call, own in ((strict(F.gelu), x), (F.gelu, x.double()))
    )
    torch.testing.assert_close(got, want, atol=3e-7, rtol=0, equal_nan=True)


def test_attention_with_dropout_has_the_gradient_of_its_own_draw():
    query, key, value = (torch.randn(1, 2, 16, 16, requires_grad=True) for _ in range(3))
    result = strict(lambda *parts: F.scaled_dot_product_attention(*parts, dropout_p=0.5))(query, key, value)
    result.sum().backward()
    torch.testing.assert_close((value.grad * value).sum(), result.sum(), atol=1e-4, rtol=1e-5)


def test_a_missing_operator_runs_in_pytorch_and_is_reported_once(programs):
    def function(x):
        return torch.lgamma(torch.lgamma(x * 2).T + 3) * x.T

    with pytest.warns(uopc.FallbackWarning, match="lgamma") as caught:
        agree(function, torch.rand(3, 4).add(1), compiled=torch.compile(function, backend="uopc"))
    assert (sum(warning.category is uopc.FallbackWarning for warning in caught), len(programs)) == (1, 3)
    torch.compiler.reset()
    with pytest.raises(Exception, match=r"uopc cannot compile aten\.lgamma"):
        strict(function)(torch.rand(3, 4))


@pytest.mark.filterwarnings("ignore::uopc.FallbackWarning")
def test_sizes_and_branches_that_depend_on_data():
    def function(x):
        kept = x[x > 0].exp()
        return kept * 2, torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)) + kept.sum()

    compiled = torch.compile(function, backend="uopc", fullgraph=True)
    for shift in (0, 0.5, -0.5, -9, 9):
        agree(function, torch.randn(30) + shift, compiled=compiled)


def test_a_float_from_data_needs_no_new_program(programs):
    def function(x):
        return x * x.max().item()

    compiled = strict(function)
    for _ in range(6):
        agree(function, torch.randn(8), compiled=compiled)
    assert len(programs) <= 3


def test_an_index_outside_its_axis_is_an_error():
    table = torch.randn(5, 3)
    if table.is_cuda:
        pytest.skip("a GPU fails later, for good")
    compiled = strict(F.embedding)
    for index in (5, -1):
        with pytest.raises(IndexError, match="out of range"):
            compiled(torch.tensor([1, index]), table)
    assert torch.equal(compiled(torch.tensor([1, 4]), table), table[[1, 4]])


@pytest.mark.parametrize("foreach", [False, True])
def test_an_optimiser_compiles(foreach):
    parameters = [[nn.Parameter(torch.ones(5, 4))] for _ in range(2)]
    eager, own = (torch.optim.AdamW(side, lr=0.1, foreach=foreach) for side in parameters)
    step = torch.compile(own.step, backend="uopc", options={"strict": True})
    for _ in range(4):
        parameters[0][0].grad = parameters[1][0].grad = torch.randn(5, 4)
        eager.step(), step()
    torch.testing.assert_close(*parameters, atol=1e-5, rtol=1e-5)


def test_a_side_stream_keeps_its_order():
    if not torch.empty(0).is_cuda:
        pytest.skip("it needs UOPC_TORCH_DEVICE=cuda")
    compiled, x = strict(lambda x: x * 2), torch.zeros(1 << 20)
    program = uopc.load(
        "input x: f32[4]; output y: f32[4]\nkernel k(y: f32[4], x: f32[4]) { for i in 4 { y[i] = x[i] } }\nk(y, x)",
        "cuda",
    )
    for step in range(1, 5):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)
            result = compiled(x.fill_(step)).mean() + program(x[:4])["y"]
        stream.synchronize()
        assert result.tolist() == [3 * step] * 4


@pytest.mark.skipif(os.environ.get("UOPC_TORCH_DEVICE") != "cuda", reason="it needs UOPC_TORCH_DEVICE=cuda")
def test_a_result_that_a_side_stream_reads_is_not_used_again():
    text = "input x: f32[4096]\noutput y: f32[4096]\ncopy(y, x)"
    program, ones, side = uopc.load(text, "cuda"), torch.ones(4096, device="cuda"), torch.cuda.Stream()
    zeros = torch.zeros_like(ones)
    program(ones)["y"].sum()
    torch.cuda.synchronize()
    with torch.cuda.stream(side):
        result = program(ones)["y"]
        torch.cuda._sleep(500_000_000)
        total = result.sum()
    del result
    assert program(zeros)["y"].sum().item() == 0
    side.synchronize()
    assert total.item() == 4096
