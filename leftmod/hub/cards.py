"""A repo's model card. Each model in it has one marked section, and all other text is kept."""

import re
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from huggingface_hub import ModelCard

from leftmod import hub
from leftmod.builtin import NAMED
from leftmod.hub import downloads
from leftmod.store.config import AdapterConfig

CARD_NAME, PICTURE_NAME = "README.md", "samples.png"
_NOTICE = "<!-- Each push rewrites this part. Write above or below it. -->"
_LICENCE_NAME = "nvidia-source-code-license"


@dataclass(frozen=True)
class Usage:
    """How a kind of model is opened and run."""

    opener: str = "leftmod.load_generator"
    purpose: str = "which leftmod adapts to a new domain from ten pictures"
    lines: tuple[str, ...] = ()  # Python that runs `model`.


@dataclass
class Section:
    folder: str  # In the repo. The top is ".".
    title: str
    about: str  # Markdown.
    code: list[str]
    base: str | None  # What an adapter adapts, or the named base that a base is a copy of.
    is_base: bool = False


def adapter_section(
    repo_id: str, folder: str, config: AdapterConfig, origin: str | None, usage: Usage
) -> Section:
    """`origin` is where the base was opened from, if leftmod opened it."""
    local = origin is not None and Path(origin).is_absolute()
    base = literal(f"./{config.base}" if local else config.base)
    pinned = f", revision={literal(config.base_revision)}" if config.base_revision else ""
    where = "" if folder == "." else f", subfolder={literal(folder)}"
    code = [
        *(f"import {name}" for name in sorted({"leftmod", usage.opener.partition(".")[0]})),
        "",
        f"model = {usage.opener}({base}{pinned})" if origin else f"model = ...  # A {base}.",
        f"leftmod.load_adapter(model, {literal(repo_id)}{where})",
        *usage.lines,
    ]
    about = f"A LeFT adapter of rank {config.rank} for {_text(config.base)}"
    if isinstance(count := config.training.get("images"), int):
        about += f", trained on {count} picture(s)"
    about += f". {_licence_of(config.base)}"
    if local:
        about += " The base is not on the Hub: put your copy of it in the working folder."
    return Section(folder, config.task, about, code, config.base if origin else None)


def base_section(repo_id: str, architecture: str, origin: str | None, usage: Usage) -> Section:
    opening = f"model = {usage.opener}({literal(repo_id)})"
    code = [f"import {usage.opener.partition('.')[0]}", "", opening, *usage.lines]
    about = f"A {_text(architecture)} base, {usage.purpose}."
    named = origin if origin in NAMED else None
    about += f" It is a copy of {named}. {_licence_of(named)}" if named else ""
    return Section(".", repo_id.partition("/")[2], about, code, named, is_base=True)


def _licence_of(base: str) -> str:
    if base in NAMED:
        return f"The base is under the [{downloads.LICENCE}]({downloads.licence_url(base)})."
    return "The base's own licence applies too."


def updated_card(old: str, section: Section, pictured: bool, license: str | None) -> str:
    try:
        card = ModelCard(old if old.lstrip().startswith("---") else f"---\n{{}}\n---\n{old}")
    except Exception as error:  # The YAML parser has errors of its own.
        raise ValueError(f"The header of the repo's {CARD_NAME} is not valid. Mend it.") from error
    data = card.data
    data["library_name"] = data.get("library_name") or "leftmod"
    data["tags"] = list(dict.fromkeys([*(data.get("tags") or []), "leftmod"]))
    if license and license != data.get("license"):
        data.pop("license_name"), data.pop("license_link")
    data["license"] = license or data.get("license") or "unknown"
    if section.is_base:
        data.pop("base_model")
    # NVIDIA's weights keep their licence. An adapter of them has it, unless it has its own.
    if section.base in NAMED and (section.is_base or data["license"] == "unknown"):
        data["license"], data["license_name"] = "other", _LICENCE_NAME
        data["license_link"] = downloads.licence_url(str(section.base))
    # The Hub refuses a card whose base_model does not have the form of a model's id.
    if section.base and any(map(hub.REPO_ID.fullmatch, [section.base, f"user/{section.base}"])):
        known = data.get("base_model") or []
        bases = list(dict.fromkeys([*([known] if isinstance(known, str) else known), section.base]))
        data["base_model"] = bases if len(bases) > 1 else bases[0]

    folder = quote(section.folder)
    start, end = (f"<!-- leftmod {edge}: {folder} -->" for edge in ("start", "end"))
    code = "\n".join(["```python", *section.code, "```"])
    picture = [f"![Samples]({folder}/{PICTURE_NAME})"] if pictured else []
    body = "\n\n".join([f"{start}\n{_NOTICE}", section.about, *picture, code, end])
    head, closed, after = card.text.rpartition(end)
    before, opened, _ = head.rpartition(start)
    if not (opened and closed):
        before, after = f"{card.text.rstrip()}\n\n## {_text(section.title)}", ""
    card.text = f"{before.rstrip()}\n\n{body}\n\n{after.lstrip()}".rstrip() + "\n"
    return str(card)


def _text(text: str) -> str:
    """Markdown that shows `text` as it is."""
    return re.sub(r"[^\w ,.-]|_", lambda match: f"&#{ord(match[0])};", text)


def literal(text: object) -> str:
    """A Python value that can end neither its code block nor its section."""
    return repr(text).replace("`", r"\x60").replace("<", r"\x3c")
