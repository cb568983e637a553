"""Normalising layers, and their gradients."""

from collections.abc import Sequence
from typing import Any

from ..._native import Tensor
from ..layouts import Index, count
from .table import Call, kept, lowers, wide

Results = list[Tensor | None]


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    x = x if weight is None else x * weight.cast(x.dtype)
    return x if bias is None else x + bias.cast(x.dtype)


def _gradient(grad: Tensor, normal: Tensor, scale: Tensor, axes: list[int], is_centred: bool = True) -> Tensor:
    """That of a tensor, from that of its normalised form."""
    slope = grad - normal * kept((grad * normal).mean(axes), normal, axes)
    return (slope - kept(grad.mean(axes), normal, axes) if is_centred else slope) * scale


def _last(x: Tensor, shape: Sequence[Index]) -> tuple[list[int], list[int]]:
    """The axes before those of this shape, and those."""
    return list(range(x.rank - len(shape))), list(range(x.rank - len(shape), x.rank))


@lowers("native_layer_norm")
def _layer(
    _: Call, x: Tensor, shape: Sequence[Index], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Results:
    normal, mean, _variance, scale = x.normalised(_last(x, shape)[1], eps, True)
    return [_affine(normal, weight, bias), mean, scale]


@lowers("native_layer_norm_backward")
def _layer_gradient(
    _: Call,
    grad: Tensor,
    x: Tensor,
    shape: Sequence[Index],
    mean: Tensor,
    scale: Tensor,
    weight: Tensor | None,
    *_rest: Any,
) -> Results:
    (outer, inner), grad, normal = _last(x, shape), wide(grad), (wide(x) - wide(mean)) * wide(scale)
    return [
        _gradient(_affine(grad, weight, None), normal, wide(scale), inner),
        (grad * normal).sum(outer),
        grad.sum(outer),
    ]


@lowers("_fused_rms_norm")
def _root_mean_square(_: Call, x: Tensor, shape: Sequence[Index], weight: Tensor | None, eps: float | None) -> Results:
    least = 2.0 ** (-52 if x.dtype == "f64" else -23)
    normal, _mean, _variance, scale = x.normalised(_last(x, shape)[1], least if eps is None else eps, False)
    return [_affine(normal, weight, None), scale]


@lowers("_fused_rms_norm_backward")
def _root_mean_square_gradient(
    _: Call, grad: Tensor, x: Tensor, shape: Sequence[Index], scale: Tensor, weight: Tensor | None, _mask: Any
) -> Results:
    (outer, inner), grad, normal = _last(x, shape), wide(grad), wide(x) * wide(scale)
    return [_gradient(_affine(grad, weight, None), normal, wide(scale), inner, False), (grad * normal).sum(outer)]


def _grouped(x: Tensor, groups: int) -> Tensor:
    batch, channels, *spatial = x.shape
    return wide(x).reshape([batch, groups, channels // groups, *spatial])


def _by_group(vector: Tensor | None, x: Tensor) -> Tensor | None:
    return None if vector is None else vector.reshape(x.shape[1:3] + [1] * (x.rank - 3))


@lowers("native_group_norm")
def _group(_: Call, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Results:
    *_sizes, groups, eps = rest
    grouped = _grouped(x, groups)
    normal, mean, _variance, scale = grouped.normalised(list(range(2, grouped.rank)), eps, True)
    result = _affine(normal, _by_group(weight, grouped), _by_group(bias, grouped))
    return [result.reshape(x.shape), *(part.reshape(grouped.shape[:2]) for part in (mean, scale))]


@lowers("native_group_norm_backward")
def _group_gradient(
    _: Call, grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor | None, *rest: Any
) -> Results:
    grad, grouped = _grouped(grad, rest[3]), _grouped(x, rest[3])
    inner = list(range(2, grouped.rank))
    mean, scale = (kept(wide(part), grouped, inner) for part in (mean, scale))
    normal = (grouped - mean) * scale
    of_input = _gradient(_affine(grad, _by_group(weight, grouped), None), normal, scale, inner).reshape(x.shape)
    return [of_input, *(part.sum([0, *inner[1:]]).reshape([x.shape[1]]) for part in (grad * normal, grad))]


def _channels(x: Tensor, *vectors: Any) -> list[Any]:
    return [None if vector is None else vector.cast(wide(x).dtype).along(1, x.rank) for vector in vectors]


def _across(x: Tensor) -> list[int]:
    return [0, *range(2, x.rank)]


@lowers("_native_batch_norm_legit_functional")
def _batch(
    call: Call, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, training: bool, momentum: float, eps: float
) -> Results:
    channels = [x.shape[1]]
    if not training:
        scale = (variance.cast(wide(x).dtype) + eps).sqrt().recip()
        centre, gain, shift = _channels(x, mean, _affine(scale, weight, None), bias)
        is_saved = 0 not in [size for size in call.result[1].shape if isinstance(size, int)]
        saved = [mean, scale] if is_saved else [call.full([0], 0)] * 2
        return [_affine(wide(x) - centre, gain, shift), *saved, mean, variance]
    normal, *statistics = x.normalised(_across(x), eps, True)
    own_mean, own_variance, scale = (part.reshape(channels) for part in statistics)
    results: Results = [_affine(normal, *_channels(x, weight, bias)), own_mean, scale]
    if mean is not None:
        terms = call.tensor(count([x.shape[axis] for axis in _across(x)]), own_mean.dtype)
        for old, new in ((mean, own_mean), (variance, own_variance * terms / (terms - 1))):
            results.append(old.cast(new.dtype) * (1 - momentum) + new * momentum)
    return results


@lowers("_native_batch_norm_legit.no_stats")
def _batch_alone(call: Call, x: Tensor, weight: Any, bias: Any, *rest: Any) -> Results:
    return _batch(call, x, weight, bias, None, None, *rest)


@lowers("_native_batch_norm_legit_no_training")
def _batch_fixed(
    call: Call, x: Tensor, weight: Any, bias: Any, mean: Tensor, variance: Tensor, momentum: float, eps: float
) -> Results:
    return _batch(call, x, weight, bias, mean, variance, False, momentum, eps)


@lowers("native_batch_norm_backward")
def _batch_gradient(
    _: Call,
    grad: Tensor,
    x: Tensor,
    weight: Any,
    old_mean: Any,
    old_variance: Any,
    mean: Any,
    scale: Any,
    train: bool,
    eps: float,
    _mask: Any,
) -> Results:
    if not train:
        mean, scale = old_mean, (old_variance.cast(wide(x).dtype) + eps).sqrt().recip()
    (mean, scale, weight), grad = _channels(x, mean, scale, weight), wide(grad)
    normal, gain = (wide(x) - mean) * scale, _affine(scale, weight, None)
    of_input = _gradient(grad, normal, gain, _across(x)) if train else grad * gain
    return [of_input, (grad * normal).sum(_across(x)), grad.sum(_across(x))]
