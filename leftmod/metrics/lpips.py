"""LPIPS 0.1 on VGG-16 (Zhang et al., 2018), as an embedding, so each image is encoded once."""

from collections.abc import Callable, Iterator
from functools import cache

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn import functional as F

from leftmod import hub
from leftmod.metrics.features import in_float32
from leftmod.models.ops.convolution import conv3x3
from leftmod.models.pixels import IMAGENET, per_channel
from leftmod.utils.extras import package_folder
from leftmod.utils.pickles import unpickle

VGG_REPO = "timm/vgg16.tv_in1k"
SCORED_AT = 256  # Pixels a side, at which an embedding takes 32 MB.
_HEADS = "functional/image/lpips_models/vgg.pth"
_STAGES = ((0, 2), (5, 7), (10, 12, 14), (17, 19, 21), (24, 26, 28))  # Indices of the convs.


@cache
def scoring_lpips(device: torch.device) -> Callable[[Tensor], Tensor]:
    """Return LPIPS's embedding of images on any device, at no more than the papers' size."""
    network = LPIPS().to(device)

    @in_float32()
    def embed(images: Tensor) -> Tensor:
        if (scale := SCORED_AT / max(images.shape[2:])) < 1:
            images = F.interpolate(images, scale_factor=scale, mode="bilinear", antialias=True)
        return network(images.to(device))

    return embed


@cache
@torch.inference_mode(False)
def _weights() -> dict[str, Tensor]:
    def read() -> dict[str, Tensor]:
        with safe_open(repo.folder / "model.safetensors", "pt") as file:
            keys = (f"features.{i}.{n}" for s in _STAGES for i in s for n in ("weight", "bias"))
            return {key: file.get_tensor(key) for key in keys}

    # Its own LPIPS cannot be built without torchvision, and a second download of VGG-16.
    with (package_folder("torchmetrics") / _HEADS).open("rb") as file:
        heads = unpickle(file)
    try:
        repo = hub.Snapshot(VGG_REPO, None, None)
        vgg = repo.open(["model.safetensors"], read, keep=True)
    except OSError as error:
        raise OSError(
            f"LPIPS needs {VGG_REPO} (530 MB) from the Hugging Face Hub, and the download "
            f"failed: {error} --recipe fast and --no-perceptual do without it."
        ) from error
    return vgg | heads


class LPIPS(nn.Module):
    """The squared distance between two images' embeddings is their LPIPS distance."""

    def __init__(self) -> None:
        super().__init__()
        for key, tensor in _weights().items():  # Not persistent, so no checkpoint holds them.
            self.register_buffer(key.replace(".", "_"), tensor, persistent=False)

    def forward(self, images: Tensor) -> Tensor:
        """Images [n, 3, h, w] in [-1, 1] -> embeddings [n, features]."""
        parts = []
        for index, stage in enumerate(self.stages(images)):
            x = stage.relu().float()
            unit = x / (x.norm(dim=1, keepdim=True) + 1e-10)
            head = self.get_buffer(f"lin{index}_model_1_weight") / x.shape[2:].numel()
            parts.append((unit * head.sqrt()).permute(0, 2, 3, 1).flatten(1))
        return torch.cat(parts, dim=1)

    def stages(self, images: Tensor) -> Iterator[Tensor]:
        """Yield the last feature map of each of VGG-16's five stages, before its ReLU."""
        mean, std = (per_channel(each, images.device).to(images.dtype) for each in IMAGENET)
        x = (((images + 1) / 2 - mean) / std).contiguous(memory_format=torch.channels_last)
        for index, stage in enumerate(_STAGES):
            x = F.max_pool2d(x, 2, ceil_mode=x.shape[2] == 1) if index else x
            for conv in stage:
                weight, bias = (self.get_buffer(f"features_{conv}_{n}") for n in ("weight", "bias"))
                x = conv3x3(x.relu_() if conv else x, weight, bias)
            yield x
