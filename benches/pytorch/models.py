"""Models as their libraries write them, with random weights: at a usual size to time, and at a small one to check."""

from collections.abc import Callable
from typing import Any

import torch
import torchvision
import transformers
from torch import Tensor, nn

#: A model, and what makes its arguments for a size from 0 to 2 and a batch.
Case = tuple[nn.Module, Callable[[int, int], tuple[Tensor, ...]]]


def _images(sides: tuple[int, int, int]) -> Callable[[int, int], tuple[Tensor, ...]]:
    return lambda size, batch: (torch.randn(batch + size, 3, sides[size], sides[size]),)


def _tokens(is_small: bool) -> Callable[[int, int], tuple[Tensor, ...]]:
    def make(size: int, batch: int) -> tuple[Tensor, ...]:
        length = ((12, 23, 31) if is_small else (128, 77, 200))[size]
        lengths = length - torch.arange(batch + size) % 4
        return torch.randint(1000, (batch + size, length)), (torch.arange(length) < lengths[:, None]).long()

    return make


class First(nn.Module):
    """The first result of a model of `transformers`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, *arguments: Tensor) -> Any:
        return self.model(*arguments)[0]


def resnet(is_small: bool) -> Case:
    return torchvision.models.resnet18(), _images((64, 80, 75) if is_small else (224, 192, 250))


def mobilenet(is_small: bool) -> Case:
    model = torchvision.models.mobilenet_v2(dropout=0, width_mult=0.25 if is_small else 1)
    return model, _images((64, 80, 75) if is_small else (224, 192, 250))


class _UNet(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()

        def block(given: int, made: int) -> nn.Module:
            first = nn.Conv2d(given, made, 3, padding=1), nn.GroupNorm(4, made), nn.SiLU()
            return nn.Sequential(*first, nn.Conv2d(made, made, 3, padding=1), nn.BatchNorm2d(made), nn.ReLU())

        self.down = nn.ModuleList([block(3, width), block(width, 2 * width), block(2 * width, 4 * width)])
        self.grow = nn.ModuleList(
            [nn.ConvTranspose2d(4 * width, 2 * width, 2, 2), nn.Upsample(scale_factor=2, mode="bilinear")]
        )
        self.up = nn.ModuleList([block(4 * width, 2 * width), block(3 * width, width)])
        self.last = nn.Conv2d(width, 2, 1)

    def forward(self, x: Tensor) -> Any:
        skipped: list[Tensor] = []
        for block in self.down:
            x = block(nn.functional.max_pool2d(x, 2) if skipped else x)
            skipped.append(x)
        for grow, block, skip in zip(self.grow, self.up, skipped[-2::-1], strict=True):
            x = block(torch.cat([grow(x), skip], 1))
        return self.last(x)


def unet(is_small: bool) -> Case:
    return _UNet(8 if is_small else 32), _images((16, 24, 28) if is_small else (128, 96, 160))


def _sizes(is_small: bool, width: int, layers: int) -> dict[str, Any]:
    width, layers, heads = (64, 2, 4) if is_small else (width, layers, width // 64)
    return dict(hidden_size=width, num_hidden_layers=layers, num_attention_heads=heads, intermediate_size=4 * width)


def vit(is_small: bool) -> Case:
    side = 48 if is_small else 224
    config = transformers.ViTConfig(image_size=side, **_sizes(is_small, 384, 6))
    return First(transformers.ViTForImageClassification(config)), _images((side, side, side))


def bert(is_small: bool) -> Case:
    dropouts: dict[str, Any] = dict(hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    config = transformers.BertConfig(vocab_size=8000, **dropouts, **_sizes(is_small, 512, 4))
    return First(transformers.BertModel(config, add_pooling_layer=False)), _tokens(is_small)


def llama(is_small: bool) -> Case:
    config = transformers.LlamaConfig(
        vocab_size=8000, num_key_value_heads=2, use_cache=False, **_sizes(is_small, 512, 4)
    )
    return First(transformers.LlamaForCausalLM(config)), _tokens(is_small)


class _Experts(nn.Module):
    """Each token goes to two of eight experts, each of which takes a fixed number of tokens, as in GShard."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.norm, self.router = nn.RMSNorm(width), nn.Linear(width, 8)
        self.up = nn.Parameter(torch.randn(8, width, 2 * width) / width**0.5)
        self.down = nn.Parameter(torch.randn(8, 2 * width, width) / width**0.5)

    def forward(self, x: Tensor) -> Tensor:
        tokens = self.norm(x).flatten(0, 1)
        shares, experts = self.router(tokens).softmax(-1).topk(2)
        room, experts = tokens.shape[0] // 2, experts.flatten()
        places = nn.functional.one_hot(experts, 8).cumsum(0).gather(1, experts[:, None])[:, 0] - 1
        slots, fits = experts * room + places.clamp(max=room - 1), (places < room)[:, None]
        sent = tokens.new_zeros(8 * room, x.shape[-1]).index_add(0, slots, tokens.repeat_interleave(2, 0) * fits)
        done = nn.functional.gelu(sent.view(8, room, -1) @ self.up) @ self.down
        back = (done.flatten(0, 1)[slots] * fits).view(-1, 2, x.shape[-1])
        return x + (back * shares[..., None]).sum(1).view_as(x)


def experts(is_small: bool) -> Case:
    width, lengths = (32, (12, 23, 31)) if is_small else (384, (128, 77, 200))
    model = nn.Sequential(*(_Experts(width) for _ in range(3)))
    return model, lambda size, batch: (torch.randn(batch + size, lengths[size], width),)


class _GraphNetwork(nn.Module):
    """Messages along edges, weighted by a softmax over those that reach a node."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.messages = nn.ModuleList(nn.Linear(width, width) for _ in range(3))
        self.scores = nn.ModuleList(nn.Linear(width, 2) for _ in range(3))

    def forward(self, x: Tensor, sources: Tensor, targets: Tensor) -> Tensor:
        for message, score in zip(self.messages, self.scores, strict=True):
            sent, scores = message(x), score(x)
            weights = nn.functional.leaky_relu(scores[sources, 0] + scores[targets, 1], 0.2).exp()
            totals = weights.new_zeros(x.shape[0]).scatter_add(0, targets, weights)
            shares = (weights / totals[targets])[:, None]
            x = x + nn.functional.elu(
                torch.zeros_like(sent).index_add(0, targets, (sent[sources] * shares).to(sent.dtype))
            )
        return x


def graph(is_small: bool) -> Case:
    width, counts = (16, (50, 70, 111)) if is_small else (128, (2000, 1500, 3000))

    def make(size: int, batch: int) -> tuple[Tensor, ...]:
        nodes = counts[size] * batch
        return torch.randn(nodes, width), torch.randint(nodes, (8 * nodes,)), torch.randint(nodes, (8 * nodes,))

    return _GraphNetwork(width), make


MODELS = {make.__name__: make for make in (resnet, mobilenet, unet, vit, bert, llama, experts, graph)}
