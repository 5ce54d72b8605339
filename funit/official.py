"""Reading the official checkpoints, `gen_*.pt` and `dis_*.pt`. The shapes give the settings."""

from pathlib import Path

from funit.networks import Discriminator, DiscriminatorConfig, Translator, TranslatorConfig
from leftmod.formats.source import Source
from leftmod.formats.weights import Weights

_CONTENT, _CLASS, _DECODER = "enc_content.model.", "enc_class_model.model.", "dec.model."


def newest(folder: Path, part: str) -> Path | None:
    """Return the last "gen" or "dis" file of a run. Their numbers have a fixed width."""
    return max(folder.glob(f"{part}_{'[0-9]' * 8}.pt"), default=None)


def read_translator(source: Source) -> Translator | None:
    """Return the moving average, or None if the file holds no translator."""
    weights = Weights(source.state("gen_test", "gen"), source.path)
    if not weights.has(_CONTENT):
        return None
    downs = weights.highest(_CONTENT) - 1
    config = TranslatorConfig(
        width=weights.size(f"{_CONTENT}0.conv.weight"),
        content_downs=downs,
        class_downs=weights.highest(_CLASS) - 2,
        blocks=1 + weights.highest(f"{_DECODER}0.model."),
        code_dim=weights.size("mlp.model.0.fc.weight", 1),
        mlp_width=weights.size("mlp.model.0.fc.weight"),
        mlp_depth=1 + weights.highest("mlp.model."),
    )
    return weights.assemble(lambda: Translator(config), lambda name: translator_key(name, config))


def translator_key(name: str, config: TranslatorConfig) -> str:
    """Return the official name of one of our parameters."""
    match name.split("."):
        case ["content_encoder", "convs", index, kind]:
            return f"{_CONTENT}{index}.conv.{kind}"
        case ["content_encoder", "blocks", block, "convs", index, kind]:
            return f"{_CONTENT}{config.content_downs + 1}.model.{block}.model.{index}.conv.{kind}"
        case ["class_encoder", "convs", index, kind]:
            return f"{_CLASS}{index}.conv.{kind}"
        case ["class_encoder", "out", kind]:
            return f"{_CLASS}{config.class_downs + 2}.{kind}"
        case ["decoder", "mlp", index, kind]:
            return f"mlp.model.{int(index) // 2}.fc.{kind}"
        case ["decoder", "blocks", block, "convs", index, kind]:
            return f"{_DECODER}0.model.{block}.model.{index}.conv.{kind}"
        case ["decoder", "ups", index, kind]:
            return f"{_DECODER}{2 * int(index) + 2}.conv.{kind}"
        case ["decoder", "out", kind]:
            return f"{_DECODER}{2 * config.content_downs + 1}.conv.{kind}"
    raise KeyError(name)


def read_discriminator(source: Source) -> Discriminator | None:
    weights = Weights(source.state("dis"), source.path)
    if not weights.has("cnn_f."):
        return None
    config = DiscriminatorConfig(
        classes=weights.size("cnn_c.0.conv.weight"),
        width=weights.size("cnn_f.0.conv.weight"),
        levels=(weights.highest("cnn_f.") + 2) // 4,
    )
    return weights.assemble(lambda: Discriminator(config), discriminator_key)


def discriminator_key(name: str) -> str:
    match name.split("."):
        case ["stem", kind]:
            return f"cnn_f.0.conv.{kind}"
        case ["blocks", block, *_, conv, kind]:
            level, second = divmod(int(block), 2)  # Two layers of pooling follow each level.
            return f"cnn_f.{1 + 4 * level + second}.conv_{conv[0]}.conv.{kind}"
        case ["heads", kind]:
            return f"cnn_c.0.conv.{kind}"
    raise KeyError(name)
