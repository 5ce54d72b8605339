"""MkDocs hooks, which add the README, the changelog and the API reference to the manual."""

import re
from dataclasses import fields
from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

import funit
import leftmod
from funit.settings import FunitSettings, SharpenSettings
from leftmod.settings import PretrainSettings, RunSettings, TrainSettings

ROOT = Path(__file__).parents[1]
PUBLIC = {
    "leftmod": [f"leftmod.{name}" for name in (*leftmod.__all__, "interface.serve")],
    "funit": [f"funit.{name}" for name in funit.__all__],
    "loop": [f"leftmod.training.{name}" for name in ("Recipe", "Step", "fit")],
}
TITLES = {"loop": "The training loop"}
PREAMBLE = """\
The examples assume the built-in tasks `neon` and `sketches` in the store `adapters/`, and:

```python
import pathlib, torch, funit, leftmod

generator = leftmod.load_generator("portraits")
leftmod.AdapterStore().load_all(generator, ["neon", "sketches"])
```
"""
_LINK = re.compile(r"(?<=\]\()(?!http|#)([^)]+)(?=\))")


def on_files(files: Files, config: Any) -> Files:
    pages = {
        "index.md": (ROOT / "README.md").read_text(encoding="utf-8"),
        "changelog.md": (ROOT / "CHANGELOG.md").read_text(encoding="utf-8"),
        "reference/settings.md": "\n".join(
            [
                "# Settings\n\nEach is a keyword argument, and with hyphens, a flag.\n",
                *map(_table, (TrainSettings, PretrainSettings, FunitSettings, SharpenSettings)),
            ]
        ),
    }
    for part, names in PUBLIC.items():
        entries = "\n".join(f"::: {name}" for name in names)
        pages[f"reference/{part}.md"] = f"# {TITLES.get(part, part)}\n\n{PREAMBLE}\n{entries}\n"
    for name, content in pages.items():
        files.append(File.generated(config, name, content=content))
    for page in list(files.documentation_pages()):
        if not page.src_uri.startswith("reference/"):
            folder = ROOT if page.src_uri in pages else ROOT / "docs"
            page.content_string = _relinked(page.content_string, folder, files, config)
    return files


def _relinked(markdown: str, folder: Path, files: Files, config: Any) -> str:
    """Make a page's links suit the site, and copy the files outside docs/ that it links to."""

    def target(link: re.Match[str]) -> str:
        name = (folder / link[1]).resolve().relative_to(ROOT).as_posix()
        if name.startswith("docs/"):
            return name.removeprefix("docs/")
        if not files.get_file_from_path(copy := f"source/{name}.txt"):
            files.append(File.generated(config, copy, content=(ROOT / name).read_bytes()))
        return copy

    return _LINK.sub(target, markdown)


def _table(settings: type[RunSettings]) -> str:
    rows = [f"## {settings.__name__}\n\n{settings.__doc__}\n", "| Setting | Default | Meaning |"]
    rows.append("| --- | --- | --- |")
    for field in fields(settings):
        meaning, _, default = field.metadata["help"].removesuffix("]").partition(" [default: ")
        rows.append(f"| `{field.name}` | {default or f'`{field.default}`'} | {meaning} |")
    return "\n".join(rows) + "\n"
