"""Networks from NVIDIA's stylegan2, stylegan2-ada, stylegan2-ada-pytorch and stylegan3."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch

from leftmod.formats import tensorflow
from leftmod.formats.source import Source
from leftmod.formats.stylegan2 import discriminator_from, generator_from
from leftmod.formats.weights import NoDiscriminatorError, Weights
from leftmod.models.stylegan2 import Discriminator, Generator

_FILTER = torch.outer(*[torch.tensor([1, 3, 3, 1]) / 8] * 2)
_MAX_DEPTH = 4  # Of modules within modules. A pickle's structures can be circular.
_WHOLE_BATCH = 2**31
Settings = dict[str, Any]


def generator_key(ours: str) -> str:
    match ours.split(".", 3):
        case ["synthesis", "convs", index, name]:
            block = f"b{4 << (int(index) + 1) // 2}.conv{1 - int(index) % 2}"
            return f"synthesis.{block}.{name.replace('stored_noise', 'noise_const')}"
        case ["synthesis", "to_rgbs", index, name]:
            return f"synthesis.b{4 << int(index)}.torgb.{name}"
    return ours.replace("layers.", "fc").replace("constant", "b4.const")


def discriminator_key(ours: str, resolution: int) -> str:
    match ours.split("."):
        case ["blocks", index, layer, name]:
            theirs = {"conv": "conv0", "down": "conv1", "shortcut": "skip"}[layer]
            return f"b{resolution >> int(index)}.{theirs}.{name}"
        case ["from_rgb", name]:
            return f"b{resolution}.fromrgb.{name}"
        case [layer, name]:
            return f"b4.{layer.replace('dense', 'fc')}.{name}"
    return ours.replace("layers.", "fc")


def architecture(source: Source) -> str | None:
    """Name the generation of StyleGAN that a file of NVIDIA's holds, if it is one."""
    weights, _ = _network(source, "G_ema", "G")
    if weights.has("synthesis.input.", "synthesis.L"):
        return "StyleGAN3"
    if any("StyleMod" in key for key in weights.tensors):
        return "StyleGAN1"
    if weights.has("synthesis.b4.") or _network(source, "D")[0].has("b4.fc."):
        return "StyleGAN2"
    return None


def read_generator(source: Source) -> Generator:
    weights, settings = _network(source, "G_ema", "G")
    shared = _shared_config(weights, settings)
    levels = weights.highest("synthesis.b").bit_length() - 2
    mean = weights.tensors.get("mapping.w_avg")
    noise = any(key.endswith("noise_strength") for key in weights.tensors)
    noise &= bool(settings.get("use_noise", True))
    return generator_from(weights, generator_key, levels, mean, noise=noise, **shared)


def read_discriminator(source: Source) -> Discriminator:
    weights, settings = _network(source, "D")
    if not weights.has("b4."):
        raise NoDiscriminatorError(source.path)
    resolution = weights.highest("b")
    return discriminator_from(
        weights,
        partial(discriminator_key, resolution=resolution),
        resolution.bit_length() - 2,
        residual=any(".skip." in key for key in weights.tensors),
        stddev_group=int(settings.get("mbstd_group_size", 4) or _WHOLE_BATCH),
        **_shared_config(weights, settings),
    )


def _shared_config(weights: Weights, settings: Settings) -> Settings:
    """Return what both networks' configs have, and bring the mapping to our scale."""
    filters = (v.float() for k, v in weights.tensors.items() if k.endswith("resample_filter"))
    if settings.get("activation", "lrelu") != "lrelu" or not all(map(_FILTER.equal, filters)):
        raise ValueError(
            f"{weights.path} uses another activation or resampling filter than StyleGAN2's. "
            "Build the model with its own code, and call leftmod.wrap on it."
        )
    if (lr_multiplier := settings.get("lr_multiplier", 0.01)) != 0.01:
        weights.scale("mapping.fc", lr_multiplier / 0.01)
    return {
        "classes": weights.size("mapping.embed.weight", -1) if weights.has("mapping.embed") else 0,
        "mapping_depth": weights.highest("mapping.fc") + 1,
        "clamp": settings.get("conv_clamp"),
    }


def _network(source: Source, *parts: str) -> tuple[Weights, Settings]:
    """Return the first of `parts`, whichever era it is from, or the file's one state dict."""
    try:
        if tensorflow.recognises(source.content):
            tensors, settings = tensorflow.translate(source.content, parts[0])
            return Weights(tensors, source.path), settings
        module = next((m for m in map(source.entry, parts) if isinstance(m, Mapping)), {})
        if "_modules" not in module:
            return Weights(source.state(*parts), source.path), {}
        tensors, settings = {}, {}
        for prefix, each in _modules(module):
            owned = (each["_parameters"] | each["_buffers"]).items()
            tensors |= {prefix + name: v for name, v in owned if isinstance(v, torch.Tensor)}
            if each.get("conv_clamp") is not None:  # Its default differs between the repositories.
                settings["conv_clamp"] = float(each["conv_clamp"])
        for name, value in module.get("_init_kwargs", {}).items():
            settings |= value if isinstance(value, Mapping) else {name: value}
        return Weights(tensors, source.path), settings
    except (KeyError, TypeError, AttributeError, ValueError, IndexError, RuntimeError) as error:
        raise ValueError(f"{source.path} is damaged ({error!r}). Download it again.") from error


def _modules(module: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    yield prefix, module
    for name, child in module["_modules"].items():
        if child is not None and prefix.count(".") < _MAX_DEPTH:
            yield from _modules(child, f"{prefix}{name}.")
