"""Losses, and their gradients. A reduction is 0 for none, 1 for the mean and 2 for the sum."""

from ..._native import Tensor
from ..layouts import Index, count
from .table import Call, lowers, replaced, wide


def _reduced(losses: Tensor, reduction: int) -> Tensor:
    return (Tensor.mean if reduction == 1 else Tensor.sum)(losses, list(range(losses.rank))) if reduction else losses


def _shared(grad: Tensor, slopes: Tensor, x: Tensor, reduction: int) -> Tensor:
    return wide(grad) * (slopes / count(x.shape) if reduction == 1 else slopes)


@lowers("mse_loss")
def _squared(call: Call, x: Tensor, target: Tensor, reduction: int = 1) -> Tensor:
    error = call.tensor(x) - call.tensor(target)
    return _reduced(error * error, reduction)


@lowers("mse_loss_backward")
def _squared_gradient(call: Call, grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _shared(grad, (call.tensor(x) - call.tensor(target)) * 2, x, reduction)


@lowers("smooth_l1_loss")
def _smooth(call: Call, x: Tensor, target: Tensor, reduction: int = 1, beta: float = 1) -> Tensor:
    error = (call.tensor(x) - call.tensor(target)).abs()
    return _reduced((error < beta).select(error * error * 0.5 / beta, error - 0.5 * beta), reduction)


@lowers("smooth_l1_loss_backward")
def _smooth_gradient(call: Call, grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    error = call.tensor(x) - call.tensor(target)
    return _shared(grad, (error.abs() < beta).select(error / beta, error.sign()), x, reduction)


@lowers("huber_loss")
def _huber(call: Call, x: Tensor, target: Tensor, reduction: int = 1, delta: float = 1) -> Tensor:
    return _smooth(call, x, target, reduction, delta) * delta


@lowers("huber_loss_backward")
def _huber_gradient(call: Call, grad: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    return _smooth_gradient(call, grad, x, target, reduction, delta) * delta


@lowers("nll_loss_forward nll_loss2d_forward")
def _loss(
    call: Call, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignore_index: Index
) -> list[Tensor]:
    axis, is_counted = min(x.rank - 1, 1), target.ne(ignore_index)
    classes = call.checked(is_counted.select(target, 0), x.shape[axis], False)
    shares = is_counted.select(call.tensor(1) if weight is None else wide(weight).gather(0, classes), 0)
    classes = classes.reshape(replaced(x.shape, axis, 1))
    losses = is_counted.select(-wide(x.take_along(axis, classes)).reshape(target.shape) * shares, 0)
    if reduction == 0 and x.rank > 1:
        return [losses, call.full([], 0)]
    total, weights = (part.sum(list(range(part.rank))) for part in (losses, shares))
    return [total / weights if reduction == 1 else total, weights]


@lowers("nll_loss_backward nll_loss2d_backward")
def _loss_gradient(
    call: Call,
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignore_index: Index,
    total_weight: Tensor,
) -> Tensor:
    axis = min(x.rank - 1, 1)
    grad = -wide(grad) / wide(total_weight) if reduction == 1 else -wide(grad)
    grad = grad if weight is None else grad * wide(weight).gather(0, target)
    grad, target = (part.reshape(replaced(x.shape, axis, 1)) if part.rank else part for part in (grad, target))
    return (x.positions(axis).eq(target.cast("index")) & target.ne(ignore_index)).select(grad, 0).expand(x.shape)
