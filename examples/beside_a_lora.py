"""Teach a text-to-image pipeline a style, and draw with it beside a LoRA.

    python examples/beside_a_lora.py BASE photos/ --prompt "in sks style" --lora LORA

BASE and LORA are whatever diffusers loads. Needs `pip install ".[diffusion]" peft`.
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
@click.option("--lora", required=True)
@click.option("--out", default="beside-a-lora.png", show_default=True)
def main(base: str, data: str, prompt: str, lora: str, out: str) -> None:
    pipeline: Any = diffusers.DiffusionPipeline.from_pretrained(base).to(best_device())
    leftmod.train("style", data, pipeline, prompt=prompt, overwrite=True)
    pipeline.load_lora_weights(lora)

    rows = {}
    for caption, task in {"the LoRA alone": None, "with the task": "style"}.items():
        with leftmod.use_adapter(pipeline, task):
            seed = torch.Generator().manual_seed(0)
            options = {"num_images_per_prompt": 2, "num_inference_steps": 20, "generator": seed}
            rows[caption] = 2 * pipeline(prompt, output_type="pt", **options).images.cpu() - 1
    leftmod.grid(rows).save(out)
    print(f"Picture: {out}")


if __name__ == "__main__":
    main()
