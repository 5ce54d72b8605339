"""Awkward layers that users' models have. `CASES` gives a maker and an input shape for each."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations


class FiveAxisConv(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(1, 6, 4, 3, 3))

    def forward(self, x):
        return F.conv2d(x, self.weight[0])


class Conv1D(nn.Module):
    """A linear layer stored as [in, out], as in transformers."""

    def __init__(self):
        super().__init__()
        self.nf = 6
        self.weight, self.bias = nn.Parameter(torch.randn(4, 6)), nn.Parameter(torch.randn(6))

    def forward(self, x):
        return x @ self.weight + self.bias


class ReadsItsChild(nn.Module):
    def __init__(self):
        super().__init__()
        self.child = nn.Linear(4, 6)

    def forward(self, x):
        return x @ self.child.weight.T


class Attention(nn.Module):
    def __init__(self, key_size=4):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, kdim=key_size, vdim=key_size, batch_first=True)

    def forward(self, x):
        keys = x if self.attention.kdim == 4 else x[..., : self.attention.kdim]
        return self.attention(x, keys, keys, need_weights=False)[0]


class OwnReduce(nn.Linear):
    """Pickles as a call of a function that makes the plain class, as NVIDIA's layers do."""

    def __reduce__(self):
        return rebuild, (dict(self.__dict__),)


def rebuild(state):
    layer = OwnReduce.__new__(OwnReduce)
    layer.__setstate__(state)
    return layer


def tied():
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


def with_batch_norm():
    return nn.Sequential(nn.ConvTranspose2d(4, 6, 3), nn.BatchNorm2d(6), nn.Conv2d(6, 3, 1))


ROWS, IMAGES = (5, 3, 4), (2, 4, 7, 7)


class StyleGAN3Layer(nn.Module):
    """A bare matrix and a modulated kernel, and NVIDIA's running mean style."""

    def __init__(self):
        super().__init__()
        self.input, self.affine = nn.Module(), nn.Linear(4, 4)
        self.input.weight = nn.Parameter(torch.randn(4, 4) / 2)
        self.weight = nn.Parameter(torch.randn(6, 4, 3, 3) / 2)
        self.register_buffer("w_avg", torch.zeros(4))

    def forward(self, w):
        if self.training:
            self.w_avg.lerp_(w.detach().mean(0), 0.1)
        x = (w @ self.input.weight.T) * self.affine(w)
        return nn.functional.conv2d(x[..., None, None], self.weight, padding=2)


CASES = {
    "stylegan3": (StyleGAN3Layer, (5, 4)),
    "linear": (lambda: nn.Linear(4, 6), ROWS),
    "conv": (lambda: nn.Conv2d(4, 6, (3, 2)), IMAGES),
    "transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, 2), IMAGES),
    "grouped": (lambda: nn.Conv2d(4, 6, 3, groups=2), IMAGES),
    "grouped transposed": (lambda: nn.ConvTranspose2d(4, 6, 3, groups=2), IMAGES),
    "depthwise": (lambda: nn.Conv2d(4, 4, 3, groups=4), IMAGES),
    "dilated": (lambda: nn.Conv2d(4, 6, 3, dilation=2), IMAGES),
    "1-d": (lambda: nn.Conv1d(4, 6, 3), (2, 4, 7)),
    "3-d": (lambda: nn.Conv3d(4, 6, 3), (2, 4, 4, 4, 4)),
    "3-d to one channel": (lambda: nn.Conv3d(4, 1, 3), (2, 4, 4, 4, 4)),
    "five axes": (FiveAxisConv, IMAGES),
    "Conv1D": (Conv1D, ROWS),
    "parent reads child": (ReadsItsChild, ROWS),
    "attention": (Attention, ROWS),
    "cross attention": (lambda: Attention(3), ROWS),
    "transformer": (lambda: nn.TransformerEncoderLayer(4, 2, 8, 0.0, batch_first=True), ROWS),
    "tied": (tied, ROWS),
    "own reduce": (lambda: OwnReduce(4, 6), ROWS),
    "batch norm": (with_batch_norm, IMAGES),
    "old spectral norm": (lambda: nn.utils.spectral_norm(nn.Conv2d(4, 6, 3)), IMAGES),
    "old weight norm": (lambda: nn.utils.weight_norm(nn.Conv2d(4, 6, 3)), IMAGES),
    "parametrized spectral": (lambda: parametrizations.spectral_norm(nn.Conv2d(4, 6, 3)), IMAGES),
    "parametrized weight": (lambda: parametrizations.weight_norm(nn.Linear(4, 6)), ROWS),
}
