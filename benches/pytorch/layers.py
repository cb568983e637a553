"""Layers and models at sizes that the corpus lacks. Each is a function that makes a module and its arguments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torchvision
import transformers
from torch import Tensor, nn
from torch.nn import functional

from models import First

Layer = tuple[nn.Module, tuple[Tensor, ...]]


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *arguments: Tensor) -> Tensor:
        return self.function(*arguments)


def _on(module: Callable[[], nn.Module], *shape: int) -> Callable[[], Layer]:
    return lambda: (module(), (torch.randn(shape),))


def _of(function: Callable[..., Tensor], *shapes: tuple[int, ...]) -> Callable[[], Layer]:
    return lambda: (_Function(function), tuple(map(torch.randn, shapes)))


def _attention(
    batch: int, heads: int, groups: int, queries: int, keys: int, size: int, mask: str = ""
) -> Callable[[], Layer]:
    def attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor | None = None) -> Tensor:
        if mask == "window":
            behind = torch.arange(queries, device=query.device)[:, None] - torch.arange(keys, device=query.device)
            bias = (behind >= 0) & (behind < 512)
        return functional.scaled_dot_product_attention(
            query, key, value, bias, is_causal=mask == "causal", enable_gqa=groups != heads
        )

    biases = [(1, heads, queries, keys)] * (mask == "bias")
    return _of(attend, (batch, heads, queries, size), *[(batch, groups, keys, size)] * 2, *biases)


def _linear(rows: int, depth: int, columns: int) -> Callable[[], Layer]:
    return _on(partial(nn.Linear, depth, columns), rows, depth)


def _convolution(batch: int, given: int, made: int, side: int, taps: int, **how: Any) -> Callable[[], Layer]:
    return _on(partial(nn.Conv2d, given, made, taps, padding=taps // 2, **how), batch, given, side, side)


def _text(kind: str, batch: int, length: int, **sizes: int) -> Callable[[], Layer]:
    def make() -> Layer:
        config = transformers.AutoConfig.for_model(kind, num_hidden_layers=2, use_cache=False, **sizes)
        model = transformers.T5EncoderModel(config) if kind == "t5" else transformers.AutoModel.from_config(config)
        return First(model), (torch.randint(1000, (batch, length)),)

    return make


def _vision(name: str, batch: int, side: int) -> Callable[[], Layer]:
    return _on(partial(torchvision.models.get_model, name), batch, 3, side, side)


def _siglip() -> nn.Module:
    sizes = dict(hidden_size=1152, intermediate_size=4304, num_attention_heads=16, patch_size=14, image_size=378)
    config = transformers.AutoConfig.for_model(
        "siglip_vision_model", num_hidden_layers=2, vision_use_head=False, **sizes
    )
    return First(transformers.AutoModel.from_config(config))


LAYERS: dict[str, Callable[[], Layer]] = {
    "attention_32": _attention(64, 12, 12, 384, 384, 32),
    "attention_40": _attention(2, 8, 8, 4096, 4096, 40),
    "attention_64": _attention(8, 20, 20, 1500, 1500, 64),
    "attention_72": _attention(16, 16, 16, 729, 729, 72),
    "attention_96_causal": _attention(4, 32, 32, 1000, 1000, 96, "causal"),
    "attention_128_causal": _attention(1, 28, 4, 5001, 5001, 128, "causal"),
    "attention_128_window": _attention(2, 16, 16, 3000, 3000, 128, "window"),
    "attention_160": _attention(16, 8, 8, 256, 256, 160),
    "attention_256_causal": _attention(2, 8, 4, 3072, 3072, 256, "causal"),
    "attention_bias": _attention(16, 12, 12, 512, 512, 64, "bias"),
    "attention_cross": _attention(8, 10, 10, 4096, 77, 64),
    "attention_short": _attention(2048, 4, 4, 49, 49, 32),
    "decode_1": _attention(1, 32, 8, 1, 30000, 128),
    "decode_8": _attention(8, 12, 12, 1, 3001, 64),
    "decode_100": _attention(100, 28, 4, 1, 700, 128),
    "decode_5_queries": _attention(16, 16, 2, 5, 8000, 256),
    "linear_1": _linear(1, 3584, 18944),
    "linear_3": _linear(3, 11008, 4096),
    "linear_8": _linear(8, 768, 50257),
    "linear_40": _linear(40, 5120, 13824),
    "linear_100": _linear(100, 14336, 4096),
    "linear_200": _linear(200, 4096, 6144),
    "linear_333": _linear(333, 8192, 2048),
    "linear_1000": _linear(1000, 2560, 6912),
    "linear_5000": _linear(5000, 1152, 4304),
    "linear_100000": _linear(100000, 96, 384),
    "linear_10_columns": _linear(50000, 1024, 10),
    "batched": _of(torch.matmul, (96, 300, 200), (96, 200, 300)),
    "gram": _of(lambda x: x.T @ x, (200000, 192)),
    "convolution_1": _convolution(32, 256, 1024, 14, 1),
    "convolution_3": _convolution(4, 320, 320, 64, 3),
    "convolution_3_narrow": _convolution(8, 32, 32, 256, 3),
    "convolution_3_strided": _convolution(32, 128, 256, 57, 3, stride=2),
    "convolution_7_depthwise": _convolution(64, 192, 192, 28, 7, groups=192),
    "convolution_grouped": _convolution(32, 256, 256, 28, 3, groups=32),
    "convolution_1d": _on(partial(nn.Conv1d, 80, 512, 3, padding=1), 16, 80, 3000),
    "rms_norm": _on(partial(nn.RMSNorm, 5120), 6000, 5120),
    "layer_norm_96": _on(partial(nn.LayerNorm, 96), 200000, 96),
    "group_norm": _on(partial(nn.GroupNorm, 32, 320), 8, 320, 64, 64),
    "softmax_197": _of(lambda x: x.softmax(-1), (100000, 197)),
    "softmax_50257": _of(lambda x: x.softmax(-1), (1000, 50257)),
    "log_softmax_151936": _of(lambda x: x.log_softmax(-1), (64, 151936)),
    "qwen2": _text(
        "qwen2",
        1,
        777,
        hidden_size=3584,
        intermediate_size=18944,
        num_attention_heads=28,
        num_key_value_heads=4,
        vocab_size=1000,
    ),
    "gemma2": _text("gemma2", 2, 1200, vocab_size=1000),
    "phi": _text("phi", 4, 300, hidden_size=2560, intermediate_size=10240, vocab_size=1000),
    "gpt_neox": _text("gpt_neox", 1, 50, hidden_size=2048, intermediate_size=8192, num_attention_heads=8),
    "roberta": _text("roberta", 24, 200),
    "t5": _text("t5", 16, 400, num_layers=2),
    "siglip": _on(_siglip, 8, 3, 378, 378),
    "resnet50": _vision("resnet50", 24, 256),
    "convnext": _vision("convnext_tiny", 16, 224),
    "efficientnet": _vision("efficientnet_b0", 32, 224),
    "swin": _vision("swin_t", 16, 224),
}
