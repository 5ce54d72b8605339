"""Learn five tasks in turn on one base, and see that none changes an earlier one."""

import click

import leftmod
from leftmod.grids import grid


@click.command(help=__doc__)
@click.option("--steps", default=200, show_default=True, help="Of each task.")
def main(steps: int) -> None:
    generator, when_learned = leftmod.load_generator("portraits"), {}
    for task in ("sketches", "sunglasses", "martians", "neon", "manga"):
        leftmod.train(task, base=generator, steps=steps, store="five-tasks")
        when_learned[task] = leftmod.generate(generator, range(10))

    for task, before in when_learned.items():
        leftmod.set_adapter(generator, task)
        change = (leftmod.generate(generator, range(10)) - before).abs().max()
        print(f"{task}: the largest change since it was learned is {change:g}")
    grid(when_learned).save("five-tasks.png")


if __name__ == "__main__":
    main()
