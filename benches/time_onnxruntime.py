"""Times ONNX Runtime on one of the four models, with random weights of the capture's shapes, and prints JSON.

usage: time_onnxruntime.py CAPTURE.json THREADS
"""

import json
import statistics
import sys
import time
from typing import Any

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper

POSITION = 128
HEADS = 12


class Model:
    """An ONNX graph under construction. Values are their names."""

    def __init__(self, buffers: list[dict[str, Any]]) -> None:
        self.shapes = {buffer["name"]: buffer["shape"] for buffer in buffers}
        self.random = np.random.default_rng(0)
        self.nodes: list[Any] = []
        self.constants: dict[str, Any] = {}
        self.inputs: dict[str, Any] = {}
        self.outputs: list[str] = []

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"value{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def constant(self, value: Any) -> str:
        name = f"constant{len(self.constants)}"
        self.constants[name] = np.asarray(value)
        return name

    def weight(self, name: str) -> str:
        if name not in self.constants:
            values = (self.random.random(self.shapes[name], np.float32) - 0.5) * 0.1
            self.constants[name] = values + np.float32("running_var" in name)
        return name

    def input(self, name: str, value: Any) -> str:
        self.inputs[name] = value
        return name

    def tokens(self) -> str:
        return self.input("tokens", self.random.integers(0, 100, self.shapes["tokens"]))

    def rows(self, value: str, first: int, end: int, axis: int = 0) -> str:
        return self.op("Slice", value, self.constant([first]), self.constant([end]), self.constant([axis]))

    def affine(self, name: str) -> tuple[str, str]:
        return self.weight(f"{name}.weight"), self.weight(f"{name}.bias")

    def linear(self, value: str, name: str, transposed: bool = False) -> str:
        return self.op("Gemm", value, *self.affine(name), transB=int(transposed))

    def norm(self, value: str, name: str) -> str:
        return self.op("LayerNormalization", value, *self.affine(name))

    def heads(self, value: str) -> str:
        return self.op("Transpose", self.op("Reshape", value, self.constant([0, HEADS, -1])), perm=[1, 0, 2])

    def attend(self, query: str, key: str, value: str, depth: int, mask: str | None = None) -> str:
        scores = self.op("MatMul", query, self.op("Transpose", key, perm=[0, 2, 1]))
        scores = self.op("Mul", scores, self.constant(np.float32(depth**-0.5)))
        mixed = self.op("MatMul", self.op("Softmax", self.op("Add", scores, mask) if mask else scores), value)
        return self.op("Reshape", self.op("Transpose", mixed, perm=[1, 0, 2]), self.constant([0, -1]))

    def session(self, result: str, threads: int) -> Any:
        describe, kind = helper.make_tensor_value_info, helper.np_dtype_to_tensor_dtype
        inputs = [describe(name, kind(value.dtype), value.shape) for name, value in self.inputs.items()]
        outputs = [describe(name, kind(np.dtype("f4")), None) for name in [result, *self.outputs]]
        constants = [numpy_helper.from_array(value, name) for name, value in self.constants.items()]
        graph = helper.make_graph(self.nodes, "model", inputs, outputs, constants)
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        return onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])


def resnet(model: Model) -> str:
    def convolve(value: str, name: str, norm: str, stride: int) -> str:
        padding = [model.shapes[f"{name}.weight"][-1] // 2] * 4
        value = model.op("Conv", value, model.weight(f"{name}.weight"), strides=[stride] * 2, pads=padding)
        moments = (model.weight(f"{norm}.running_{moment}") for moment in ("mean", "var"))
        return model.op("BatchNormalization", value, *model.affine(norm), *moments)

    value = model.input("image", model.random.random(model.shapes["image"], np.float32))
    value = model.op("Relu", convolve(value, "conv1", "bn1", 2))
    value = model.op("MaxPool", value, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in [name.removesuffix(".conv2.weight") for name in model.shapes if name.endswith(".conv2.weight")]:
        stride = 2 if f"{block}.downsample.0.weight" in model.shapes else 1
        inner = model.op("Relu", convolve(value, f"{block}.conv1", f"{block}.bn1", stride))
        if stride > 1:
            value = convolve(value, f"{block}.downsample.0", f"{block}.downsample.1", stride)
        value = model.op("Relu", model.op("Add", convolve(inner, f"{block}.conv2", f"{block}.bn2", 1), value))
    return model.linear(model.op("Flatten", model.op("GlobalAveragePool", value)), "fc", transposed=True)


def minilm(model: Model) -> str:
    value = model.op("Gather", model.weight("embeddings.word_embeddings.weight"), model.tokens())
    for table, rows in (("position", model.shapes["tokens"][0]), ("token_type", 1)):
        value = model.op("Add", value, model.rows(model.weight(f"embeddings.{table}_embeddings.weight"), 0, rows))
    value = model.norm(value, "embeddings.LayerNorm")
    for layer in (f"encoder.layer.{number}" for number in range(6)):
        parts = (f"{layer}.attention.self.{part}" for part in ("query", "key", "value"))
        query, key, mixed = (model.heads(model.linear(value, part, transposed=True)) for part in parts)
        added = model.linear(model.attend(query, key, mixed, 32), f"{layer}.attention.output.dense", transposed=True)
        value = model.norm(model.op("Add", value, added), f"{layer}.attention.output.LayerNorm")
        wide = model.op("Gelu", model.linear(value, f"{layer}.intermediate.dense", transposed=True))
        added = model.linear(wide, f"{layer}.output.dense", transposed=True)
        value = model.norm(model.op("Add", value, added), f"{layer}.output.LayerNorm")
    return model.op("ReduceMean", value, model.constant([0]))


def gpt2(model: Model) -> str:
    count, is_cached = model.shapes["tokens"][0], "kv0" in model.shapes
    first = POSITION if is_cached else 0
    value = model.op("Gather", model.weight("wte.weight"), model.tokens())
    value = model.op("Add", value, model.rows(model.weight("wpe.weight"), first, first + count))
    mask = None if is_cached else model.constant(np.triu(np.full((count, count), -np.inf, np.float32), 1))
    for layer in (f"h.{number}" for number in range(12)):
        joined = model.linear(model.norm(value, f"{layer}.ln_1"), f"{layer}.attn.c_attn")
        query, *memory = (model.heads(model.rows(joined, at, at + 768, axis=1)) for at in (0, 768, 1536))
        if is_cached:
            past = [model.input(f"past {new}", model.random.random((HEADS, first, 64), np.float32)) for new in memory]
            memory = [model.op("Concat", old, new, axis=1) for old, new in zip(past, memory, strict=True)]
            model.outputs += memory
        mixed = model.attend(query, memory[0], memory[1], 64, mask)
        value = model.op("Add", value, model.linear(mixed, f"{layer}.attn.c_proj"))
        wide = model.linear(model.norm(value, f"{layer}.ln_2"), f"{layer}.mlp.c_fc")
        value = model.op("Add", value, model.linear(model.op("Gelu", wide, approximate="tanh"), f"{layer}.mlp.c_proj"))
    last = model.norm(model.rows(value, count - 1, count), "ln_f")
    return model.op("Gemm", last, model.weight("wte.weight"), transB=1)


def main() -> None:
    with open(sys.argv[1]) as file:
        capture = json.load(file)
    model = Model(capture["buffers"])
    build = {"resnet18": resnet, "minilm": minilm}.get(capture["name"], gpt2)
    session = model.session(build(model), int(sys.argv[2]))
    samples: list[float] = []
    deadline = time.perf_counter() + 2
    while len(samples) < 6 or time.perf_counter() < deadline:
        start = time.perf_counter()
        session.run(None, model.inputs)
        samples.append(time.perf_counter() - start)
    print(json.dumps({"name": capture["name"], "replay_us": round(statistics.median(samples[3:]) * 1e6, 1)}))


if __name__ == "__main__":
    main()
