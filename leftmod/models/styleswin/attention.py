"""Double attention: half the heads attend within windows, and half within shifted windows."""

from collections.abc import Callable

import einops
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from leftmod.models.stylegan2.layers import normal
from leftmod.models.styleswin.pieces import pieces

APART = -100.0  # Added to the logit of two tokens that share a window only by wrapping around.
Layer = Callable[[Tensor], Tensor]


class WindowAttention(nn.Module):
    """Attention within square windows of tokens, whose grid starts at (shift, shift)."""

    def __init__(self, heads: int, window: int, shift: int) -> None:
        super().__init__()
        self.heads, self.window, self.shift = heads, window, shift
        self.position_bias = nn.Parameter(normal((2 * window - 1) ** 2, heads, std=0.02))

    def forward(self, x: Tensor, side: int, norm: Layer, to_qkv: Layer) -> Tensor:
        """Tokens [batch, side * side, channels] -> the same, with this half's channels."""
        size, (order, regions) = self.window**2, self._windows(side)
        bias, mixed = self._position_bias().contiguous(), None
        for piece in pieces(x, multiple=size):
            q, k, v = einops.rearrange(
                to_qkv(norm(x.index_select(1, order[piece]))),
                "b (window token) (part head d) -> part (b window) head token d",
                **{"token": size, "part": 3, "head": self.heads},
            ).unbind()
            mask = bias[None]
            if self.shift:
                region = regions[piece].repeat(x.shape[0]).view(-1, 1, size, 1)
                mask = torch.where(region == region.mT, bias, bias + APART)
            heads = F.scaled_dot_product_attention(q, k, v, mask.to(q.dtype))
            part = heads.transpose(1, 2).reshape(x.shape[0], -1, self.heads * q.shape[3])
            mixed = part.new_empty(*x.shape[:2], part.shape[2]) if mixed is None else mixed
            mixed.index_copy_(1, order[piece], part)
        assert mixed is not None
        return mixed

    def _windows(self, side: int) -> tuple[Tensor, Tensor]:
        """List the tokens window by window, and for each, which ways it has wrapped around."""
        line = torch.arange(self.shift, side + self.shift, device=self.position_bias.device)
        places, wrapped = line % side, line // side
        order, regions = (
            einops.rearrange(grid, "(r y) (c x) -> (r c y x)", y=self.window, x=self.window)
            for grid in (side * places[:, None] + places, 2 * wrapped[:, None] + wrapped)
        )
        return order, regions

    def _position_bias(self) -> Tensor:
        """Return what is added to every window's logits: [heads, tokens, tokens]."""
        line = torch.arange(self.window, device=self.position_bias.device)
        place = (line[:, None] * (2 * self.window - 1) + line).flatten()
        return self.position_bias.T[:, place[:, None] - place + place[-1:]]
