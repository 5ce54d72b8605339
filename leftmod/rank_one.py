"""A linear layer or a 1x1 convolution at rank 1, without the adapted weight or its gradient.

It computes m_out * W (m_in * x) + a_out (a_in . x) + b. Channels are last, and factors columns.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leftmod.utils.private import is_eager


def linear(x: Tensor, weight: Tensor, bias: Tensor | None, *factors: Tensor) -> Tensor:
    """The factors are m_in and m_out, and then a_in and a_out if there are any."""
    if torch.is_autocast_enabled(x.device.type) and x.dtype == torch.float32:
        x = x.to(torch.get_autocast_dtype(x.device.type))  # Once, and not for each product.
    if is_eager() and type(weight) in (Tensor, nn.Parameter) and not weight.requires_grad:
        # Hooks that cast or offload replace a parameter's data before the backward pass.
        kept = bias if bias is None or bias.requires_grad else bias.detach()
        y = _Linear.apply(x, weight.detach(), kept, *factors)
    else:
        y, _ = _forward(x, weight, bias, *factors)
    return y.view(*x.shape[:-1], y.shape[1])


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, m_in: Tensor) -> Tensor:
    """The bias goes into the product, so that a new adapter rounds just as the base does."""
    scaled = x * m_in.view(-1).to(x.dtype)
    if weight.ndim == 2:
        return F.linear(_rows(scaled), weight, bias)
    return _rows(F.conv2d(scaled.movedim(-1, 1), weight, bias).movedim(1, -1))


def _rows(x: Tensor) -> Tensor:
    return x.reshape(-1, x.shape[-1])


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, m_in: Tensor, m_out: Tensor, *additive: Tensor
) -> tuple[Tensor, Tensor]:
    product = _product(x, weight, bias, m_in)
    scale = m_out.T.to(product.dtype)
    if bias is None:
        y = product * scale
    else:
        shift = torch.addcmul(bias, bias, scale, value=-1).to(scale.dtype)
        y = torch.addcmul(shift, product, scale)
    if additive:
        a_in, a_out = additive
        y.addcmul_((_rows(x) @ a_in.to(x.dtype)).to(y.dtype), a_out.T.to(y.dtype))
    return y, product


class _Linear(torch.autograd.Function):
    """Autograd's own gradients would make twice as many tensors of the input's size."""

    @staticmethod
    def forward(context: Any, *inputs: Any) -> Tensor:
        y, product = _forward(*inputs)
        context.save_for_backward(product, *inputs)
        return y

    @staticmethod
    def backward(context: Any, g: Tensor) -> tuple[Tensor | None, ...]:
        with torch.autocast(g.device.type, enabled=False):
            return _gradients(g, *context.saved_tensors)


def _gradients(g: Tensor, product: Tensor, *inputs: Any) -> tuple[Tensor | None, ...]:
    x, weight, bias, m_in, m_out, *additive = inputs
    x, weight = x.to(g.dtype), weight.to(g.dtype)
    if torch.is_grad_enabled():  # A second derivative needs the product's own graph.
        product = _product(x, weight, bias if bias is None else bias.to(g.dtype), m_in)
    shape, x, weight = x.shape, _rows(x), weight.flatten(1)
    d_bias, d_m_out = None, (g * product).sum(0)
    if bias is not None:
        d_bias = g.sum(0)
        d_m_out = torch.addcmul(d_m_out, d_bias, bias, value=-1)
    d_scaled = (g * m_out.T.to(g.dtype)) @ weight
    d_factors = [(d_scaled * x).sum(0)[:, None], d_m_out[:, None]]
    scale = m_in.T.to(g.dtype)
    d_x = d_scaled * scale if torch.is_grad_enabled() else d_scaled.mul_(scale)
    if additive:
        a_in, a_out = (each.to(g.dtype) for each in additive)
        d_sum = g @ a_out
        d_factors += [(d_sum.T @ x).T, ((x @ a_in).T @ g).T]
        d_x.addcmul_(d_sum, a_in.T)
    return d_x.view(shape), None, d_bias, *d_factors
