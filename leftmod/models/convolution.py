"""A 3x3 convolution, by whichever way is faster, with derivatives of any order.

torch's float32 CPU kernel is direct, and already runs near the processor's peak, so fewer
products are the only way to go faster. Winograd's differ by rounding, about 1e-5 of their size.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.nn import functional as F

from leftmod.models import winograd

# With fewer channels, pixels or input values, the transforms cost more than they save.
LEAST_CHANNELS, LEAST_PIXELS, LEAST_VALUES = 64, 256, 2**17
# Input, weight and output are three roles in one trilinear form. Any two give the third.
_INPUT, _WEIGHT, _OUTPUT = range(3)
_GIVERS: tuple[Callable[..., Tensor], ...] = (
    winograd.input_gradient,
    winograd.weight_gradient,
    winograd.convolve,
)
_DIRECT: tuple[Callable[..., Tensor], ...] = (
    lambda weight, y: F.conv_transpose2d(y, weight),
    lambda x, y: F.conv2d(x.transpose(0, 1), y.transpose(0, 1)).transpose(0, 1),
    F.conv2d,
)


def conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None = None, padding: int = 1) -> Tensor:
    """`F.conv2d`, for a padding of 0 or 1."""
    if not _pays(x, padding):
        return F.conv2d(x, weight, bias, padding=padding)
    if not torch.is_grad_enabled() or torch.is_inference_mode_enabled():
        return winograd.convolve(x, weight, bias, padding)
    y = _third(_OUTPUT, {_INPUT: F.pad(x, (1, 1, 1, 1)) if padding else x, _WEIGHT: weight})
    return y if bias is None else y.add_(bias[:, None, None])


def _pays(x: Tensor, padding: int) -> bool:
    if not x.is_cpu or x.dtype != torch.float32 or torch.is_autocast_enabled("cpu"):
        return False
    if torch.compiler.is_compiling() or torch._C._is_tracing():
        return False
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    height, width = (side + 2 * padding - 2 for side in x.shape[2:])
    channels, pixels = x.shape[1], len(x) * height * width
    large = channels >= LEAST_CHANNELS and pixels >= max(LEAST_PIXELS, LEAST_VALUES / channels)
    return large and height % 4 == width % 4 == 0


def _third(role: int, given: dict[int, Tensor]) -> Tensor:
    """Compute one role from the other two.

    Each of them gets its own node in the graph, so a gradient that nobody asks for costs nothing.
    """
    first, second = sorted(given)
    if any(map(torch._C._functorch.is_legacy_batchedtensor, given.values())):
        return _DIRECT[role](given[first], given[second])  # For `is_grads_batched`.
    result = _Edge.apply(given[first], first, role, given, None)
    if given[second].requires_grad and torch.is_grad_enabled():
        result += _Edge.apply(given[second], second, role, given, result.shape)
    return result


class _Edge(torch.autograd.Function):
    """The dependence of a result on one operand. Given a shape, it adds only zeros to it."""

    @staticmethod
    def forward(
        ctx: Any, operand: Tensor, own: int, role: int, given: dict[int, Tensor], shape: Any
    ) -> Tensor:
        (other,) = given.keys() - {own}
        ctx.roles = own, role, other
        ctx.save_for_backward(given[other])
        if shape is not None:
            return operand.new_zeros(()).expand(shape)
        with torch.autocast("cpu", enabled=False):  # A backward pass may run inside it.
            return _GIVERS[role](*(given[each] for each in sorted(given)))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        own, role, other = ctx.roles
        return _third(own, {role: gradient, other: ctx.saved_tensors[0]}), None, None, None, None
