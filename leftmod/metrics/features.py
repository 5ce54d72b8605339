"""The networks whose features are compared, and a cache of real pictures' features."""

import math
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from huggingface_hub import constants
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.fusion import fuse_conv_bn_eval

from leftmod import hub
from leftmod.metrics import resnet
from leftmod.models.pixels import IMAGENET, per_channel
from leftmod.utils.devices import best_device
from leftmod.utils.digest import digest
from leftmod.utils.extras import optional
from leftmod.utils.files import write_atomically

DINO_REPO = "facebook/dinov2-small"
CPU_BATCH, GPU_BATCH = 8, 64
Network = Callable[[Tensor], Tensor]
# The backends' settings belong to the process, so the last block to end in any thread resets them.
_blocks, _lock, _resetting = 0, threading.Lock(), ExitStack()


@contextmanager
def in_float32() -> Iterator[None]:
    """Compute in true float32: with no autocast, and no TF32, which cuDNN uses by default."""
    global _blocks
    with _lock:
        if not _blocks:
            _turn_off_shortcuts(_resetting)
        _blocks += 1
    try:
        with (
            torch.autocast("cpu", enabled=False),
            torch.autocast(best_device().type, enabled=False),
        ):
            yield
    finally:
        with _lock:
            _blocks -= 1
            if not _blocks:
                _resetting.close()


def _turn_off_shortcuts(undo: ExitStack) -> None:
    def reset(operation: Any, precision: str) -> None:
        operation.fp32_precision = "none"  # It follows its backend again, if it did before.
        if operation.fp32_precision != precision:
            operation.fp32_precision = precision

    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    operations = (backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv)
    for operation in operations:
        undo.callback(reset, operation, operation.fp32_precision)
    # torch's older switches raise when read while they disagree with the newer, so both are set.
    with suppress(RuntimeError):
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
    with suppress(RuntimeError):
        undo.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
        cudnn.allow_tf32 = False
    for operation in operations:
        operation.fp32_precision = "ieee"


@cache
def _dinov2(device: torch.device, side: int = 224) -> Network:
    transformers, repo = optional("transformers"), hub.Snapshot(DINO_REPO, None, None)
    files = ["config.json", "model.safetensors"]
    usual = transformers.logging.set_tqdm_hook(lambda bar, a, k: bar(*a, **k | {"disable": True}))
    try:
        model = repo.open(
            files, lambda: transformers.Dinov2Model.from_pretrained(repo.folder), keep=True
        )
    finally:
        transformers.logging.set_tqdm_hook(usual)
    mean, std = (per_channel(each, device) for each in IMAGENET)
    model.to(device)

    def features(images: Tensor) -> Tensor:
        resized = F.interpolate(images / 255, (side, side), mode="bicubic", antialias=True)
        return model((resized.clamp(0, 1) - mean) / std).pooler_output

    return features


@cache
def _inception_model(device: torch.device) -> nn.Module:
    kind = optional("torch_fidelity").FeatureExtractorInceptionV3
    try:
        model = kind("inception-v3-compat", ["2048"]).to(device).eval()
    except OSError as error:
        raise OSError(
            f"FID needs torch-fidelity's Inception weights, and the download failed ({error}). "
            "Connect once, or pass --features dinov2."
        ) from error
    for unit in [each for each in model.modules() if hasattr(each, "bn")]:
        unit.conv, unit.bn = fuse_conv_bn_eval(unit.conv, unit.bn), nn.Identity()
    model.to(memory_format=torch.channels_last)
    return model


def _inception(device: torch.device) -> Network:
    model = _inception_model(device)
    return lambda images: model(images)[0]


def _pytorch_fid(device: torch.device) -> Network:
    """The same weights, behind pytorch-fid's resizing and scaling in place of TensorFlow's."""
    children = _inception_model(device).named_children()
    layers = nn.Sequential(*(layer for name, layer in children if name != "fc"))

    def features(images: Tensor) -> Tensor:
        resized = F.interpolate(images / 255, (299, 299), mode="bilinear", align_corners=False)
        return layers(2 * resized - 1).flatten(1)

    return features


@cache
def _resnet18(device: torch.device) -> Network:
    return resnet.ResNet18().to(device)


# How each is built, what its Frechet distance is called, and what it does to a picture.
_NETWORKS: dict[str, tuple[Callable[[torch.device], Network], str, str]] = {
    "dinov2": (_dinov2, "FD-DINOv2-S", f"{DINO_REPO}, class token; bicubic to 224 px"),
    "dinov2-112": (
        partial(_dinov2, side=112),
        "FD-DINOv2-S/112",
        f"{DINO_REPO}, class token; bicubic to 112 px",
    ),
    "inception": (
        _inception,
        "FID",
        "Inception 2015-12-05, pool3; TensorFlow's bilinear to 299 px",
    ),
    "pytorch-fid": (
        _pytorch_fid,
        "FID (pytorch-fid)",
        "Inception 2015-12-05, pool3; torch's bilinear to 299 px",
    ),
    "resnet18": (
        _resnet18,
        "FD-ResNet-18",
        f"{resnet.REPO}, pooled; bicubic into {resnet.SMALLEST} to {resnet.LARGEST} px",
    ),
}


class Features:
    """uint8 images [n, 3, h, w] -> [n, features], always in float32 so that scores compare.

    `takes_whole_files` says that their protocol neither crops nor resizes a picture beforehand.
    """

    def __init__(self, name: str) -> None:
        if name not in _NETWORKS:
            raise ValueError(f"Unknown features {name!r}. Choose {', '.join(_NETWORKS)}.")
        self.name, self.device = name, best_device()
        build, self.distance_name, self.description = _NETWORKS[name]
        self.takes_whole_files = name == "pytorch-fid"
        with torch.random.fork_rng([]):  # A new network draws weights before it loads its own.
            self._network = build(self.device)

    @torch.no_grad()
    @in_float32()
    def __call__(self, images: Tensor) -> Tensor:
        size = CPU_BATCH if self.device.type == "cpu" else GPU_BATCH
        if self.name == "resnet18":  # It alone leaves small pictures small.
            size *= resnet.LARGEST**2 // math.prod(resnet.size_for(images))
        return torch.cat([self._network(x.to(self.device)).cpu() for x in images.split(size)])

    def cached(self, chunks: Iterable[Tensor]) -> Tensor:
        """The same, kept on disk under a digest of each chunk's pixels and the kind of device."""
        parts = []
        for images in chunks:
            key = digest(images, label=f"{self.description}; float32 on {self.device.type}")
            path = Path(constants.HF_ASSETS_CACHE, "leftmod", "features", f"{key}.safetensors")
            try:
                parts.append(safetensors.torch.load(path.read_bytes())["features"])
            except (FileNotFoundError, safetensors.SafetensorError):
                parts.append(self(images))
                write_atomically(path, safetensors.torch.save({"features": parts[-1]}))
        return torch.cat(parts)
