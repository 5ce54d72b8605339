"""Opening a translator: the built-in one, an official checkpoint, our folder, or a Hub repo."""

from collections.abc import Callable
from pathlib import Path

from torch import nn

from funit import official
from funit.builtin import DEFAULT_MODEL, MODELS
from funit.networks import Discriminator, Translator
from leftmod.formats import folder
from leftmod.formats.resolve import open_network
from leftmod.formats.source import Source
from leftmod.formats.weights import NoDiscriminatorError
from leftmod.utils.origin import record_origin

ARCHITECTURE = "funit"


def load(
    source: str | Path = DEFAULT_MODEL, *, revision: str | None = None, token: str | None = None
) -> Translator:
    """Open a translator, which is called as `translator(content, class_images)`.

    Args:
        source: "avatars", an official checkpoint, the folder of a finished run, or a repo on the
            Hub.
        revision: A branch, tag or commit of a repo on the Hub.
        token: A Hugging Face token. By default it is the one that `hf auth login` stored.

    Returns:
        The translator, on the CPU, in eval mode and float32.

    Raises:
        FileNotFoundError: There is no such translator.
        ValueError: The source is damaged, or holds no translator.

    Examples:
        >>> translator = funit.load("avatars")
    """
    translator, origin = _open(source, _translator, revision, token)
    record_origin(translator, origin)
    return translator


def load_discriminator(
    source: str | Path, *, revision: str | None = None, token: str | None = None
) -> Discriminator:
    """Open the discriminator that was trained with a translator.

    Args:
        source: An official checkpoint, the folder of a finished run, or a repo on the Hub.
        revision: A branch, tag or commit of a repo on the Hub.
        token: A Hugging Face token. By default it is the one that `hf auth login` stored.

    Returns:
        The discriminator, on the CPU, in eval mode and float32.

    Raises:
        FileNotFoundError: There is no such source.
        ValueError: The source is damaged, or has no discriminator.

    Examples:
        >>> discriminator = funit.load_discriminator("my-translator")  # doctest: +SKIP
    """
    return _open(source, _discriminator, revision, token)[0]


def _open[Network: nn.Module](
    source: str | Path, read: Callable[[Source], Network], revision: str | None, token: str | None
) -> tuple[Network, str]:
    missing = (
        f"There is no translator {str(source)!r}. Pass --model an official gen_*.pt file, the "
        f"--out folder of `funit train`, a repo on the Hub, or {', '.join(MODELS)}."
    )
    return open_network(source, read, revision, token, named=MODELS, missing=missing)


def _translator(source: Source) -> Translator:
    if folder.architecture(source) == ARCHITECTURE:
        return folder.read_network(source, "generator", Translator)
    source = _official(source, "gen")
    if translator := official.read_translator(source):
        return translator
    raise source.problem or ValueError(
        f"{source.path} is not a FUNIT translator. Pass an official gen_*.pt file, "
        "or the --out folder of a finished `funit train`."
    )


def _discriminator(source: Source) -> Discriminator:
    if folder.architecture(source) == ARCHITECTURE:
        return folder.read_network(source, "discriminator", Discriminator)
    source = _official(source, "dis")
    if discriminator := official.read_discriminator(source):
        return discriminator
    raise source.problem or NoDiscriminatorError(source.path)


def _official(source: Source, part: str) -> Source:
    return Source(official.newest(source.path, part) or source.path)
