"""What every command does alike: flags from settings, short errors, and reports."""

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any, get_args, get_type_hints

import click

from leftmod.builtin import BASES, DEFAULT_BASE, NAMED
from leftmod.settings import RunSettings, takes_several
from leftmod.store import DEFAULT_STORE
from leftmod.utils.extras import MissingExtraError
from leftmod.utils.memory import keep_freed_memory

PICTURE_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
PATH = click.Path(path_type=Path)
FOLDER = click.Path(path_type=Path, file_okay=False)
store_option = click.option(
    "--store", type=PATH, default=DEFAULT_STORE, help="The folder of adapters."
)
base_option = click.option(
    "--base",
    default=DEFAULT_BASE,
    help=f"A checkpoint file, a folder, a repo on the Hub, or {', '.join([*BASES, *NAMED])}.",
)
discriminator_option = click.option(
    "--discriminator", help="Where to find the base's discriminator, if it comes with none."
)
overwrite_option = click.option("--overwrite", is_flag=True, help="Replace what is there.")
json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")


class Command(click.Command):
    """Shows a user's mistake as a message, with no traceback. Its help shows the defaults."""

    def __init__(self, name: str, **options: Any) -> None:
        super().__init__(name, context_settings={"show_default": True}, **options)

    def invoke(self, ctx: click.Context) -> Any:
        keep_freed_memory()
        try:
            return super().invoke(ctx)
        except (ValueError, OSError, FloatingPointError, MissingExtraError) as error:
            raise click.ClickException(str(error)) from error
        except MemoryError as error:
            advice = "Out of memory. Close other programs, or pass smaller or fewer pictures."
            raise click.ClickException(advice) from error


def options_from(settings: type[RunSettings]) -> list[click.Parameter]:
    """Return a flag for each field."""
    hints, options = get_type_hints(settings), []
    for field in fields(settings):
        kind = next(iter(get_args(hints[field.name])), hints[field.name])  # `int | None` is an int.
        several = takes_several(hints[field.name])
        name, choices = field.name.replace("_", "-"), field.metadata["choices"]
        options.append(
            click.Option(
                [f"--{name}/--no-{name}" if kind is bool else f"--{name}"],
                type=click.Choice(choices) if choices else str if several else kind,
                multiple=several,
                default=field.default,
                help=field.metadata["help"],
            )
        )
    return [*options]


def report(as_json: bool, result: Mapping[str, Any], text: str) -> None:
    """Print a command's result once, however many processes ran it."""
    if os.environ.get("RANK", "0") == "0":
        click.echo(json.dumps(result, default=str) if as_json else text)


def store_arguments(store: Path) -> list[str]:
    """Return what a suggested command needs in order to use the same store."""
    return [] if store == Path(DEFAULT_STORE) else ["--store", str(store)]


def require_absent(paths: Iterable[Path], overwrite: bool, flag: str = "--out") -> None:
    if not overwrite and (taken := next((path for path in paths if path.exists()), None)):
        raise FileExistsError(f"{taken} exists. Choose another {flag}, or pass --overwrite.")


def require_picture(path: Path, overwrite: bool, flag: str = "--out") -> None:
    """Refuse, before any work is done, a picture that could not be written."""
    if path.suffix.lower() not in PICTURE_SUFFIXES:
        raise ValueError(f"{flag} names one picture. End it in {', '.join(PICTURE_SUFFIXES)}.")
    require_absent([path], overwrite, flag)


def table(rows: list[list[Any]]) -> str:
    """Control characters, which a pulled adapter's text may hold, are shown escaped."""
    cells = [[str(c) if str(c).isprintable() else repr(c) for c in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
