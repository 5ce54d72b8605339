"""Train a task on a text-to-image base that is stored in float8, and draw with it so.

    python examples/quantised_base.py BASE photos/ --prompt "in sks style"

Needs `pip install ".[diffusion]"`.
"""

from typing import Any

import click
import diffusers
import torch

import leftmod
from leftmod.utils.devices import best_device


@click.command(help=__doc__)
@click.argument("base")
@click.argument("data")
@click.option("--prompt", required=True)
@click.option("--out", default="quantised.png", show_default=True)
def main(base: str, data: str, prompt: str, out: str) -> None:
    lean: Any = {"base_precision": "fp8", "gradient_checkpointing": True, "overwrite": True}
    leftmod.train("style", data, base, prompt=prompt, **lean)

    pipeline: Any = diffusers.DiffusionPipeline.from_pretrained(base)
    denoiser = pipeline.components.get("unet") or pipeline.transformer
    denoiser.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    leftmod.AdapterStore().load(pipeline.to(best_device()), "style")  # Its factors are float32.
    pipeline(prompt, num_inference_steps=20).images[0].save(out)
    print(f"Picture: {out}")


if __name__ == "__main__":
    main()
