"""A diffusion model as the folder of a diffusers pipeline."""

import json
from pathlib import Path

from leftmod.extras import optional
from leftmod.files import write_atomically
from leftmod.models.diffusion import Diffusion
from leftmod.models.readers.pipelines import INDEX_NAME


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
