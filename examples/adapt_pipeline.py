"""Teach a diffusers pipeline a folder of pictures, and go on using it as a pipeline.

Needs `pip install "leftmod[diffusion]"`.
"""

import click
from diffusers import DDIMPipeline

import leftmod


@click.command(help=__doc__)
@click.argument("pictures")
@click.option("--base", default="google/ddpm-cifar10-32", show_default=True)
@click.option("--steps", default=300, show_default=True)
def main(pictures: str, base: str, steps: int) -> None:
    pipeline = DDIMPipeline.from_pretrained(base)
    leftmod.train("mine", pictures, base=pipeline, steps=steps)
    pipeline(num_inference_steps=20).images[0].save("adapted.png")

    with leftmod.disable_adapter(pipeline.unet):
        pipeline(num_inference_steps=20).images[0].save("original.png")
    print("Wrote adapted.png and original.png")


if __name__ == "__main__":
    main()
