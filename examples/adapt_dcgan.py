"""Adapt a generator that leftmod has never seen: a DCGAN, which belongs to no backbone here.

    python examples/adapt_dcgan.py

No DCGAN ships with leftmod, so this first teaches one to imitate `portraits`. Start from yours.
"""

import click
import torch
from dcgan_backbone import Config, Generator
from torch.nn import functional as F

import leftmod
from leftmod.store import AdapterStore


def imitate_portraits(steps: int) -> Generator:
    teacher = leftmod.load_generator("portraits")
    z = torch.randn(min(steps, 500), teacher.z_dim)
    with torch.no_grad():
        images = torch.cat([teacher(batch).clamp(-1, 1) for batch in z.split(20)])
    # The portraits' principal components are a latent space that a small network can learn.
    codes = torch.pca_lowrank(F.avg_pool2d(images, 4).flatten(1), q=min(len(z), 16))[0]
    codes = codes[:, :, None, None] * len(z) ** 0.5
    generator = Generator(Config(widths=(128, 64, 32, 16), z_dim=codes.shape[1]))
    optimizer = torch.optim.Adam(generator.parameters(), 0.003)
    for batch in torch.randint(len(z), (steps, 16)):
        optimizer.zero_grad()
        F.l1_loss(generator(codes[batch]), images[batch]).backward()
        optimizer.step()
    return generator.eval()


@click.command(help=__doc__)
@click.option("--task", default="martians", show_default=True, help="A built-in task.")
@click.option("--steps", default=500, show_default=True, help="Of adaptation.")
@click.option("--store", default="dcgan-adapters", show_default=True)
def main(task: str, steps: int, store: str) -> None:
    torch.manual_seed(0)
    generator = imitate_portraits(4 * steps)

    # So few layers need a higher rank. If you have the discriminator, pass it too.
    leftmod.train(task, base=generator, rank=8, steps=steps, store=store)

    print(leftmod.summary(generator))
    print(f"Picture: {AdapterStore(store).picture(task)}")


if __name__ == "__main__":
    main()
