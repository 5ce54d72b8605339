"""Double attention: half the heads attend within windows, and half within shifted windows."""

import einops
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leftmod.models.stylegan2.layers import normal

APART = -100.0  # Added to the logit of two tokens that share a window only by wrapping around.


class WindowAttention(nn.Module):
    """Attention within square windows of tokens, whose grid starts at (shift, shift)."""

    def __init__(self, heads: int, window: int, shift: int) -> None:
        super().__init__()
        self.heads, self.window, self.shift = heads, window, shift
        self.position_bias = nn.Parameter(normal((2 * window - 1) ** 2, heads, std=0.02))

    def forward(self, qkv: Tensor) -> Tensor:
        """[batch, h, w, 3, channels] -> [batch, h, w, channels]"""
        window, count = self.window, qkv.shape[1] // self.window
        if self.shift:
            qkv = qkv.roll((-self.shift, -self.shift), (1, 2))
        sizes = {"r": count, "c": count, "y": window, "head": self.heads}
        q, k, v = einops.rearrange(
            qkv, "b (r y) (c x) part (head d) -> part b (r c head) (y x) d", **sizes
        ).unbind()
        mixed = F.scaled_dot_product_attention(q, k, v, self._bias(count).to(q.dtype))
        x = einops.rearrange(mixed, "b (r c head) (y x) d -> b (r y) (c x) (head d)", **sizes)
        return x.roll((self.shift, self.shift), (1, 2)) if self.shift else x

    def _bias(self, count: int) -> Tensor:
        """Return what is added to the logits: [1, windows * heads, tokens, tokens]."""
        window, device = self.window, self.position_bias.device
        line = torch.arange(window, device=device)
        place = (line[:, None] * (2 * window - 1) + line).flatten()
        bias = self.position_bias.T[:, place[:, None] - place + place[-1]]

        wrapped = torch.arange(count * window, device=device) >= count * window - self.shift
        part = einops.rearrange(
            2 * wrapped.long()[:, None] + wrapped, "(r y) (c x) -> (r c) (y x)", r=count, c=count
        )
        apart = part[:, None, :, None] != part[:, None, None, :]
        return (bias + APART * apart).flatten(0, 1)[None]
