"""A 3x3 convolution, by whichever way is faster, with derivatives of any order.

torch's float32 CPU kernel is direct, and already runs near the processor's peak, so fewer
products are the only way to go faster. Winograd's differ by rounding, about 1e-5 of their size.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.grad import conv2d_weight
from torch.overrides import TorchFunctionMode

from leftmod.models.ops import recast, winograd
from leftmod.utils.private import is_batched, is_eager

# Input, weight and output are three roles in one trilinear form. Any two give the third.
_INPUT, _WEIGHT, _OUTPUT = range(3)
_WINOGRAD: tuple[Callable[..., Tensor], ...] = (
    winograd.input_gradient,
    winograd.weight_gradient,
    winograd.convolve,
)
# By stride and role, the least width and the fewest output pixels at which the transforms pay.
_LEAST = {1: ((80, 512), (64, 512), (80, 512)), 2: ((160, 2048), (40, 2048), (320, 2048))}
_WIDE = 256  # Outputs, from which a transposed convolution in bfloat16 is faster by phases.


@dataclass(frozen=True)
class _Form:
    stride: int
    padding: int
    fast: tuple[bool, ...]  # For each role, whether Winograd's method gives it.

    @classmethod
    def of(cls, x: Tensor, weight: Tensor, stride: int, padding: int, up: bool = False) -> "_Form":
        if not _is_plain(x) or weight.dtype != x.dtype:
            return cls(stride, padding, (False,) * 3)
        spans = [side + 2 * padding - 3 + stride for side in x.shape[2:]]
        sides = x.shape[2:] if up else [span / stride for span in spans]
        width = 2 / (1 / weight.shape[0] + 1 / weight.shape[1])
        pixels = len(x) * sides[0] * sides[1] if sides[0] % 4 == sides[1] % 4 == 0 else 0
        return cls(stride, padding, tuple(width >= w and pixels >= p for w, p in _LEAST[stride]))

    def give(self, role: int, first: Tensor, second: Tensor, fast: bool = True) -> Tensor:
        """Compute a role from the other two, in the order of the roles."""
        if fast and self.fast[role]:
            return _WINOGRAD[role](first, second, self.stride, self.padding)
        if role == _WEIGHT:
            shape = (second.shape[1], first.shape[1], 3, 3)
            return conv2d_weight(first, shape, second, self.stride, self.padding)
        if role == _INPUT:
            return F.conv_transpose2d(second, first, None, self.stride, self.padding)
        return F.conv2d(first, second, None, self.stride, self.padding)


def conv3x3(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, padding: int = 1, stride: int = 1
) -> Tensor:
    """`F.conv2d`, for a stride of 1 and a padding of 0 or 1, or a stride of 2 and no padding."""
    form = _Form.of(x, weight, stride, padding)
    if any(form.fast) and _needs_gradient(x, weight, bias):
        y = _third(form, _OUTPUT, {_INPUT: x, _WEIGHT: weight})
        return y if bias is None else y.add_(bias[:, None, None])
    if form.fast[_OUTPUT]:
        return winograd.convolve(x, weight, stride, padding, bias)
    return F.conv2d(x, weight, bias, stride, padding)


def conv_up(x: Tensor, weight: Tensor) -> Tensor:
    """A transposed convolution of stride 2, by a weight [out, in, 3, 3]: h pixels -> 2h + 1."""
    reduced = x.is_cpu and x.dtype == torch.bfloat16 and len(weight) >= _WIDE
    if reduced and is_eager() and not _needs_gradient(x, weight):
        return recast.up_by_phases(x, weight)
    form, weight = _Form.of(x, weight, 2, 0, up=True), weight.transpose(0, 1)
    if any(form.fast) and _needs_gradient(x, weight):
        return _third(form, _INPUT, {_WEIGHT: weight, _OUTPUT: x})
    return form.give(_INPUT, weight, x)


def fast_convolutions(x: Tensor) -> AbstractContextManager[Any]:
    """Return a context in which another library's network, run on `x`, uses `conv3x3`."""
    return _Redirect() if _is_plain(x) else nullcontext()


class _Redirect(TorchFunctionMode):
    def __torch_function__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # This is how `nn.Conv2d` calls it: stride, padding, dilation and groups follow the bias.
        plain = op is F.conv2d and args[3:] == ((1, 1), (1, 1), (1, 1), 1)
        if plain and args[1].shape[2:] == (3, 3):
            return conv3x3(*args[:3])
        return op(*args, **(kwargs or {}))


def _is_plain(x: Tensor) -> bool:
    return (
        x.is_cpu
        and x.dtype == torch.float32
        and not torch.is_autocast_enabled("cpu")
        and is_eager()
    )


def _needs_gradient(*tensors: Tensor | None) -> bool:
    recording = torch.is_grad_enabled() and not torch.is_inference_mode_enabled()
    return recording and any(each is not None and each.requires_grad for each in tensors)


def _third(form: _Form, role: int, given: dict[int, Tensor]) -> Tensor:
    """Compute one role from the other two.

    Each of them gets its own node in the graph, so a gradient that nobody asks for costs nothing.
    """
    first, second = sorted(given)
    if any(map(is_batched, given.values())):
        return form.give(role, given[first], given[second], fast=False)  # `is_grads_batched`
    result = _Edge.apply(given[first], form, (first, role), given, None)
    if given[second].requires_grad and torch.is_grad_enabled():
        result += _Edge.apply(given[second], form, (second, role), given, result.shape)
    return result


class _Edge(torch.autograd.Function):
    """The dependence of a result on one operand. Given a shape, it adds only zeros to it."""

    @staticmethod
    def forward(
        ctx: Any,
        operand: Tensor,
        form: _Form,
        roles: tuple[int, int],  # The operand's and the result's.
        given: dict[int, Tensor],
        shape: Any,
    ) -> Tensor:
        (other,) = given.keys() - {roles[0]}
        ctx.form, ctx.roles = form, (*roles, other)
        ctx.save_for_backward(given[other])
        if shape is not None:
            return operand.new_zeros(()).expand(shape)
        with torch.autocast("cpu", enabled=False):  # A backward pass may run inside it.
            # Detached, since autograd forbids changing a view that a Function returned.
            return form.give(roles[1], given[min(given)], given[max(given)]).detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        own, role, other = ctx.roles
        return _third(ctx.form, own, {role: gradient, other: ctx.saved_tensors[0]}), *[None] * 4
