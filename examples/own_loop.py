"""Train an adapter in a loop of your own. This one turns the base's portraits sepia."""

import click
import torch

import leftmod
from leftmod.grids import grid


@click.command(help=__doc__)
@click.option("--steps", default=100, show_default=True)
def main(steps: int) -> None:
    generator = leftmod.load_generator("portraits")
    # At the other layers' rate, a StyleGAN's mapping would turn seeds into other figures.
    leftmod.wrap(generator, rank=1, task="sepia", exclude="mapping")
    optimizer = torch.optim.Adam([p for p in generator.parameters() if p.requires_grad], 0.003)
    tint = torch.tensor([1.0, 0.85, 0.6])[:, None, None]

    for _ in range(steps):
        z = torch.randn(4, generator.z_dim)
        with torch.no_grad(), leftmod.disable_adapter(generator):
            brightness = (generator(z).mean(1, keepdim=True) + 1) / 2
        loss = (generator(z) - (2 * brightness * tint - 1)).abs().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    leftmod.save_adapter(generator, "sepia")
    grid({"sepia": leftmod.generate(generator, range(10))}).save("sepia.png")
    print("Wrote the adapter sepia/ and the picture sepia.png")


if __name__ == "__main__":
    main()
