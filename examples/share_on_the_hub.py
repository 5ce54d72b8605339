"""Push a stored task of `portraits` to a private repo, and load it as another machine would.

Run `hf auth login` first.
"""

import click

import leftmod


@click.command(help=__doc__)
@click.argument("repo")
@click.option("--task", default="sketches", show_default=True)
def main(repo: str, task: str) -> None:
    mine = leftmod.AdapterStore("adapters").load(leftmod.load_generator("portraits"), task)
    print(leftmod.push_to_hub(mine, repo))

    theirs = leftmod.load_adapter(leftmod.load_generator("portraits"), repo, task)
    same = leftmod.generate(theirs, range(4)).equal(leftmod.generate(mine, range(4)))
    print(f"The same images come back: {same}")


if __name__ == "__main__":
    main()
