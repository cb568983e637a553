"""Exports published models by both of PyTorch's exporters: export.py FOLDER [NAME...].

It needs torch, transformers, timm, onnx and onnxscript. NAME_script.onnx is TorchScript's, and NAME_dynamo.onnx that of
torch.export.
"""

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers

# A module, and for each input by its name an example and the names of its free axes.
Subject = tuple[torch.nn.Module, dict[str, tuple[torch.Tensor, dict[int, str]]], list[str]]
TEXT = {0: "batch", 1: "length"}


class Wrapped(torch.nn.Module):
    def __init__(self, model: torch.nn.Module, call: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.call = model, call

    def forward(self, *inputs: torch.Tensor) -> Any:
        return self.call(self.model, *inputs)


def tokens(length: int) -> torch.Tensor:
    return torch.randint(5, 1000, (2, length))


def mask(length: int) -> torch.Tensor:
    # Not all ones, or the mask is left out.
    return (torch.arange(length) < torch.tensor([[length], [length - 1]])).long()


def classifier(name: str) -> Subject:
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    images = {"images": (torch.randn(2, 3, 224, 224), {0: "batch"})}
    return Wrapped(model, lambda m, x: m(x).logits), images, ["logits"]


def bert() -> Subject:
    model = transformers.AutoModel.from_pretrained("google-bert/bert-base-uncased")
    inputs = {"ids": (tokens(9), TEXT), "mask": (mask(9), TEXT)}
    return Wrapped(model, lambda m, ids, mask: m(ids, mask).last_hidden_state), inputs, ["states"]


def whisper() -> Subject:
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    inputs = {"features": (torch.randn(2, 80, 3000), {0: "batch"}), "ids": (tokens(5), TEXT), "mask": (mask(5), TEXT)}

    def call(m: Any, features: torch.Tensor, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return m(features, decoder_input_ids=ids, decoder_attention_mask=mask, use_cache=False).logits

    return Wrapped(model, call), inputs, ["logits"]


def t5() -> Subject:
    model = transformers.T5ForConditionalGeneration.from_pretrained("google-t5/t5-small")
    inputs = {"ids": (tokens(9), TEXT), "mask": (mask(9), TEXT), "answer": (tokens(5), {0: "batch", 1: "answered"})}

    def call(m: Any, ids: torch.Tensor, mask: torch.Tensor, answer: torch.Tensor) -> torch.Tensor:
        return m(ids, mask, decoder_input_ids=answer, use_cache=False).logits

    return Wrapped(model, call), inputs, ["logits"]


def detr() -> Subject:
    model = transformers.DetrForObjectDetection.from_pretrained("facebook/detr-resnet-50")
    images = {"images": (torch.randn(2, 3, 256, 320), {0: "batch", 2: "height", 3: "width"})}
    return (
        Wrapped(model, lambda m, x: tuple(m(x)[key] for key in ("logits", "pred_boxes"))),
        images,
        ["logits", "boxes"],
    )


def decoder() -> Subject:
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct", dtype=torch.float32
    )
    config = model.config
    names = [f"{layer}.{kind}" for layer in range(config.num_hidden_layers) for kind in ("key", "value")]
    inputs = {"ids": (tokens(3), TEXT), "mask": (mask(8), {0: "batch", 1: "total"})}
    for name in names:
        inputs[f"past.{name}"] = (
            torch.randn(2, config.num_key_value_heads, 5, config.head_dim),
            {0: "batch", 2: "past"},
        )

    def call(m: Any, ids: torch.Tensor, mask: torch.Tensor, *past: torch.Tensor) -> tuple[torch.Tensor, ...]:
        cache = transformers.DynamicCache()
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = m(ids, mask, past_key_values=cache, use_cache=True).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    return Wrapped(model, call), inputs, ["logits", *(f"present.{name}" for name in names)]


SUBJECTS: dict[str, Callable[[], Subject]] = {
    "resnet50": lambda: classifier("microsoft/resnet-50"),
    "vit": lambda: classifier("google/vit-base-patch16-224"),
    "bert": bert,
    "whisper": whisper,
    "t5": t5,
    "detr": detr,
    "decoder": decoder,
}


def export(folder: Path, name: str) -> None:
    module, inputs, outputs = SUBJECTS[name]()
    examples = tuple(example for example, _ in inputs.values())
    axes = {key: named for key, (_, named) in inputs.items()}
    routes: dict[str, dict[str, Any]] = {
        "script": {"dynamo": False, "dynamic_axes": axes, "opset_version": 17},
        "dynamo": {"dynamo": True, "dynamic_shapes": (tuple(axes.values()),), "verbose": False},
    }
    for route, options in routes.items():
        path = folder / f"{name}_{route}.onnx"
        if not path.exists():
            with torch.no_grad():
                torch.onnx.export(
                    module.eval(), examples, path, input_names=list(inputs), output_names=outputs, **options
                )


if __name__ == "__main__":
    Path(sys.argv[1]).mkdir(parents=True, exist_ok=True)
    for subject in sys.argv[2:] or SUBJECTS:
        export(Path(sys.argv[1]), subject)
