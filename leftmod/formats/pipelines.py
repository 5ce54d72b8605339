"""Folders of diffusers' unconditional pipelines. Only diffusers' own classes are ever built."""

import copy
import json
from pathlib import Path
from typing import Any

from leftmod.formats.source import Source
from leftmod.formats.text_to_image import INDEX_NAME as INDEX_NAME
from leftmod.models.diffusion import Diffusion
from leftmod.models.text_to_image import FAMILIES, TextToImage
from leftmod.utils.extras import optional
from leftmod.utils.files import DamagedError, write_atomically
from leftmod.utils.origin import origin_of, record_origin

_OWN_LOOP = "Load it with diffusers, and call leftmod.wrap(pipeline) in your own loop."
_AUTOENCODERS = ("VQModel", "AutoencoderKL")


def is_latent(source: Source) -> bool:
    return not {"vqvae", "vae"}.isdisjoint(source.json(INDEX_NAME))


def is_autoencoder(source: Source) -> bool:
    return source.json("config.json").get("_class_name") in _AUTOENCODERS


def require_unconditional(source: Source, name: object) -> None:
    index = source.json(INDEX_NAME)
    unet_config = _part(source, "unet").json("config.json")
    conditional = unet_config.get("num_class_embeds") or unet_config.get("class_embed_type")
    if index and (_class_name(index, "unet") != "UNet2DModel" or conditional):
        raise ValueError(
            f"{name} is a {index.get('_class_name')}, and a base must be unconditional, or "
            f"Stable Diffusion 1, 2, XL or 3. {_OWN_LOOP}"
        )


def read_pipeline(source: Source) -> Diffusion:
    require_unconditional(source, source.path)
    index = source.json(INDEX_NAME)
    scheduler = _scheduler(_class_name(index, "scheduler"), _part(source, "scheduler"))
    names = [name for name in ("vqvae", "vae") if name in index]
    autoencoder = read_autoencoder(_part(source, names[0])) if names else None
    unet = _model("UNet2DModel", _part(source, "unet").path)
    if unet.config.in_channels != unet.config.out_channels or not unet.config.sample_size:
        raise ValueError(
            f"The UNet in {source.path} must have a sample_size, and as many outputs as inputs. "
            f"{_OWN_LOOP}"
        )
    return Diffusion(unet, scheduler, autoencoder).eval()


def from_pipeline(pipeline: Any) -> Diffusion | TextToImage:
    """Return a model that shares the parts of a pipeline in memory."""
    prompted = type(pipeline).__name__ in FAMILIES
    model = TextToImage(pipeline) if prompted else _unconditional(pipeline)
    if origin := origin_of(model.get_submodule(model.adapted_part)):
        record_origin(model, origin)
    return model


def _unconditional(pipeline: Any) -> Diffusion:
    if type(getattr(pipeline, "unet", None)).__name__ != "UNet2DModel":
        raise ValueError(
            f"A {type(pipeline).__name__} is not a torch module, an unconditional pipeline or "
            "Stable Diffusion 1, 2, XL or 3. Call leftmod.wrap on it, and use your own loop."
        )
    autoencoder: Any = getattr(pipeline, "vqvae", None)
    config = getattr(autoencoder, "config", {})
    unsaid = "_name_or_path" in config and "scaling_factor" in config.get("_use_default_values", ())
    if unsaid and type(autoencoder).__name__ == "VQModel":  # See `read_autoencoder`.
        autoencoder = copy.copy(autoencoder)
        autoencoder.register_to_config(scaling_factor=1.0)
    return Diffusion(pipeline.unet, pipeline.scheduler, autoencoder)


def read_autoencoder(source: Source) -> Any:
    config = source.json("config.json")
    if not is_autoencoder(source):
        raise ValueError(f"{source.path} must hold a diffusers {' or '.join(_AUTOENCODERS)}.")
    # CompVis's VQ models were trained on unscaled latents, and their configs predate this setting.
    # diffusers fills in Stable Diffusion's 0.18215 for them, which spoils the images.
    name = config["_class_name"]
    unscaled = name == "VQModel" and "scaling_factor" not in config
    return _model(name, source.path, **({"scaling_factor": 1.0} if unscaled else {}))


def _part(source: Source, name: str) -> Source:
    """The oldest pipelines have no subfolders."""
    return Source(source.path / name) if (source.path / name).is_dir() else source


def _class_name(index: dict[str, Any], part: str) -> str:
    entry = index.get(part)
    return str(entry[-1]) if isinstance(entry, list) and entry else ""


def _scheduler(name: str, source: Source) -> Any:
    if not (config := source.json("scheduler_config.json")):
        raise ValueError(f"{source.path} lacks scheduler_config.json. Copy the base again.")
    kind = getattr(optional("diffusers"), name, None) if name.endswith("Scheduler") else None
    scheduler = kind and kind.from_config(config)
    if not hasattr(scheduler, "alphas_cumprod"):
        raise ValueError(
            f"{source.path} names the scheduler {name!r}, which has no DDPM noise schedule. "
            f"{_OWN_LOOP}"
        )
    return scheduler


def _model(name: str, folder: Path, **config: Any) -> Any:
    kind = getattr(optional("diffusers"), name)
    try:
        model, report = kind.from_pretrained(
            folder,
            use_safetensors=any(folder.glob("*.safetensors")),
            output_loading_info=True,
            **config,
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise DamagedError(
            f"Cannot read the {name} in {folder} ({error}). Copy it again."
        ) from error
    if missing := report["missing_keys"]:
        raise ValueError(f"{folder} lacks the weight {min(missing)}. Pass a complete model.")
    return model.float()


def write_pipeline(model: Diffusion, folder: Path) -> None:
    """`DiffusionPipeline.from_pretrained` opens it, with the sampler that `generate` uses."""
    sampler = model.sampler()
    parts = {"unet": model.unet, "scheduler": sampler, "vqvae": model.autoencoder}
    pixels = "DDIMPipeline" if type(sampler).__name__ == "DDIMScheduler" else "DDPMPipeline"
    index = {
        "_class_name": pixels if model.autoencoder is None else "LDMPipeline",
        "_diffusers_version": optional("diffusers").__version__,
    }
    for name, part in parts.items():
        if part is not None:
            part._internal_dict = type(part.config)(  # It names the folder that it was read from.
                {key: value for key, value in part.config.items() if key != "_name_or_path"}
            )
            part.save_pretrained(folder / name)
            index[name] = ["diffusers", type(part).__name__]
    write_atomically(folder / INDEX_NAME, (json.dumps(index, indent=1) + "\n").encode())
