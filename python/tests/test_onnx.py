"""`uopc.load` on ONNX models."""

import os

import numpy as np
import pytest

import uopc

onnx = pytest.importorskip("onnx")


@pytest.fixture
def load(tmp_path):
    def load(text, device="cpu"):
        onnx.save(onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : 21]> {text}'), tmp_path / "model.onnx")
        return uopc.load(tmp_path / "model.onnx", device)

    return load


def test_any_size_and_layout(load):
    model = load("g (float[n, m] x, int64 k) => (float[n, m] y) { f = Cast<to=1>(k) y = Mul(x, f) }")
    assert model.inputs["x"] == uopc.Port("f32", ("n", "m"))
    arrays = [np.random.rand(n, m).astype(np.float32).T for n, m in ((2, 3), (5, 7), (6, 4), (0, 3), (40, 1))]
    kept = [model(x, 3)["y"] for x in arrays] + [model(k=3, x=x.copy())["y"] for x in arrays]
    assert all(np.array_equal(y, x * 3) for x, y in zip(arrays * 2, kept, strict=True))
    with pytest.raises(uopc.Error, match="wrong dtype"):
        model(np.zeros((2, 2)), 3)
    with pytest.raises(uopc.Error, match='"k" is missing'):
        model(arrays[0])


def test_results_share_nothing_with_inputs_or_constants(load):
    model = load("g (float[2] x) => (float[2] y, float[2] c) { y = Identity(x) c = Constant<value=float[2]{1, 2}>() }")
    for _ in range(3):
        x = np.float32([5, 6])
        results = model(x)
        x[:] = 0
        assert (results["y"].tolist(), results["c"].tolist()) == ([5, 6], [1, 2])
        results["c"][:] = 9


def test_a_cache_grows_in_place(load):
    model = load("g (float[2, n] past, float[2, 1] new) => (float[2, m] all) { all = Concat<axis=1>(past, new) }")
    caches = [np.zeros((2, 0), np.float32)]
    for step in range(30):
        caches.append(model(caches[-1], [[step], [-step]])["all"])
    assert all(cache.tolist() == [[*range(n)], [*range(0, -n, -1)]] for n, cache in enumerate(caches))
    assert len({cache.ctypes.data for cache in caches}) < 8


def test_sequences_and_halves(load):
    bfloat16 = pytest.importorskip("ml_dtypes").bfloat16
    model = load(
        "g (seq(bfloat16[n]) xs) => (bfloat16[n] y, seq(bfloat16[n]) ys)"
        "{ y = ConcatFromSequence<axis=0>(xs) ys = Identity(xs) }"
    )
    results = model([np.array([1, 2], bfloat16), np.array([3], bfloat16)])
    assert (results["y"].dtype, results["y"].tolist()) == (bfloat16, [1, 2, 3])
    assert [member.tolist() for member in results["ys"]] == [[1, 2], [3]]


@pytest.mark.skipif(os.environ.get("UOPC_TORCH_DEVICE") != "cuda", reason="it needs UOPC_TORCH_DEVICE=cuda")
def test_tensors_on_a_gpu_of_any_size(load):
    torch = pytest.importorskip("torch")
    model = load("g (float[n, 8] x, int64[2] shape) => (float[a, b] y) { r = Relu(x) y = Reshape(r, shape) }", "cuda")
    with torch.cuda.stream(torch.cuda.Stream()):
        for n in (5, 5, 9, 200, 7):
            torch.cuda._sleep(10_000_000)
            x = torch.randn(n, 8, device="cuda")
            assert torch.equal(model(x, torch.tensor([-1, 4], device="cuda"))["y"], x.relu().view(-1, 4))
