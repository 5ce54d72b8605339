"""NVIDIA's TensorFlow networks, under the names, axes and settings of its PyTorch ones."""

import re
from typing import Any

import torch
from torch import Tensor

from leftmod.utils.pickles import Record

_LAYERS = {
    "Conv0_up": "conv0",
    "Conv0": "conv0",
    "Conv1_down": "conv1",
    "Dense0": "fc",
    "Const": "",
    "mod_weight": "affine.weight",
    "mod_bias": "affine.bias",
}
_OUTSIDE_BLOCKS = (
    (r"dlatent_avg", "mapping.w_avg"),
    (r"(mapping/)?LabelEmbed/", "mapping.embed."),
    (r"(?:mapping/Dense|Mapping)(\d+)/", r"mapping.fc\1."),
    (r"Output/", "b4.out."),
)


def recognises(content: Any) -> bool:
    """The file holds the generator, the discriminator and the average, or one network alone."""
    last = content[-1] if isinstance(content, tuple | list) and content else content
    return isinstance(last, Record) and "variables" in last


def translate(content: Any, part: str) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Return the tensors and the settings of the part "D" or "G_ema"."""
    networks = (content, content) if isinstance(content, Record) else content
    network = networks[1 if part == "D" else -1]
    scopes = {"": network} | {f"{k}/": v for k, v in network.get("components", {}).items()}
    variables = {
        scope + name: torch.tensor(value) if isinstance(value, int | float) else value.tensor
        for scope, each in scopes.items()
        for name, value in each["variables"]
    }
    tensors = {_key(name): _converted(name, value) for name, value in variables.items()}

    given = network["static_kwargs"]
    taps = torch.tensor(given.get("resample_kernel") or [1, 3, 3, 1])
    tensors["resample_filter"] = torch.outer(*[taps / taps.sum()] * 2)
    activations = {given.get(name, "lrelu") for name in ("nonlinearity", "mapping_nonlinearity")}
    return tensors, given | {
        "activation": max(activations - {"lrelu"}, default="lrelu"),
        "lr_multiplier": given.get("mapping_lrmul", 0.1 if part == "D" else 0.01),
    }


def _key(name: str) -> str:
    if match := re.fullmatch(r"synthesis/noise(\d\d?)", name):
        index = int(match[1])
        return f"synthesis.b{4 << (index + 1) // 2}.conv{1 - index % 2}.noise_const"
    if match := re.fullmatch(r"(synthesis/)?(\d+)x\d+/(\w+)/(\w+)", name):
        scope, side, layer, leaf = match.groups("")
        layer = "conv1" if scope and layer == "Conv" else _LAYERS.get(layer, layer.lower())
        return ".".join(filter(None, [scope[:-1], f"b{side}", layer, _LAYERS.get(leaf, leaf)]))
    for pattern, theirs in _OUTSIDE_BLOCKS:
        name = re.sub(f"^{pattern}", theirs, name)
    return name.replace("/", ".")


def _converted(name: str, value: Tensor) -> Tensor:
    if name.endswith("mod_bias"):
        return value + 1
    if not name.endswith("weight"):
        return value
    if value.ndim == 2:
        return value.T
    return (value.flip(0, 1) if "Conv0_up" in name else value).permute(3, 2, 0, 1)
