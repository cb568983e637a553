import json
import subprocess

import pytest
from tinygrad import Tensor, Variable, nn

import uopc


def test_an_export_passes_its_own_check(tmp_path):
    layer, cache, unnamed = nn.Linear(4, 3), Tensor.ones(8, 3), Tensor([1.0, 2.0, 3.0])

    def step(x, position):
        cache[position : position + 1].assign(layer(x) * unnamed)
        return {"total": cache[: position + 1].sum(0), "rows": cache[: position + 1]}

    inputs = {"x": Tensor.randn(1, 4), "position": Variable("position", 0, 7).bind(2)}
    uopc.export(tmp_path / "step.json", step, inputs, weights=nn.state.get_state_dict(layer), state={"cache": cache})

    capture = json.loads((tmp_path / "step.json").read_text())
    roles = {buffer["name"]: (buffer["role"], buffer["shape"]) for buffer in capture["buffers"]}
    assert roles["x"] == ("input", [1, 4]) and roles["weight"] == ("weight", [3, 4])
    assert roles["cache"] == ("state", [8, 3]) and roles["rows"] == ("output", [8, 3])
    assert capture["vars"] == [{"name": "position", "min": 0, "max": 7}]
    assert set(capture["checks"][0]["expect"]) == {"total", "cache"}
    report = subprocess.run(["uopc", "check", tmp_path], capture_output=True, text=True)
    assert report.stdout.endswith("1 passed, 0 failed\n"), report


def test_names_must_differ(tmp_path):
    with pytest.raises(uopc.Error, match="two tensors are named 'x'"):
        uopc.export(tmp_path / "same.json", lambda x: {"x": x + 1}, {"x": Tensor([1])})
    assert not list(tmp_path.iterdir())
