"""`adapter_config.json`, which can be read without torch."""

import json
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Self

import msgspec

from leftmod.utils.files import DamagedError
from leftmod.utils.limits import MAX_CONFIG_BYTES, require_at_most

CONFIG_NAME = "adapter_config.json"
WEIGHTS_NAME = "adapter_model.safetensors"
FORMAT = 2


class ForeignAdapterError(ValueError):
    pass


@dataclass(frozen=True, kw_only=True)
class AdapterConfig:
    format: int = FORMAT
    task: str
    rank: int
    additive: bool
    activation: str
    base: str
    base_revision: str = ""  # Its commit, if it is from the Hub. Format 1 has none.
    training: dict[str, Any]  # The settings of the run, if leftmod trained it.
    checksum: str
    fingerprint: dict[str, Annotated[list[float], msgspec.Meta(min_length=3, max_length=3)]]

    @property
    def base_source(self) -> str:
        return f"{self.base}@{self.base_revision}" if self.base_revision else self.base

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes, path: Path) -> Self:
        try:
            entries = json.loads(text)
            if "peft_type" in entries:
                raise ForeignAdapterError(f"{path} is a PEFT adapter's. Open it with PEFT.")
            if entries["format"] <= FORMAT:
                return msgspec.convert(entries | {"format": FORMAT}, cls)
        except ForeignAdapterError:
            raise
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise DamagedError(
                f"{path} is damaged, or is not a leftmod adapter's ({error!r}). Copy it again."
            ) from error
        raise ValueError(f"{path} was written by a newer leftmod. Upgrade leftmod to open it.")

    @classmethod
    def from_weights(cls, file: BinaryIO, path: Path) -> Self:
        """Read the copy in the header of the safetensors file."""
        length = min(int.from_bytes(file.read(8), "little"), 2 * MAX_CONFIG_BYTES)
        try:
            text = json.loads(file.read(length))["__metadata__"]["config"]
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            raise DamagedError(f"{path} is damaged. Copy the adapter again.") from error
        return cls.from_json(text, path)

    @classmethod
    def read(cls, folder: Path) -> Self:
        """Return the config of the weights that are there, which a crash can leave newer."""
        config, path = cls.read_json(folder), folder / WEIGHTS_NAME
        with suppress(DamagedError, FileNotFoundError), path.open("rb") as file:
            if (own := cls.from_weights(file, path)).checksum != config.checksum:
                return own
        return config

    @classmethod
    def read_json(cls, folder: Path) -> Self:
        path = folder / CONFIG_NAME
        if not path.is_file():
            raise FileNotFoundError(
                f"{folder} is not an adapter: pass a folder that holds {CONFIG_NAME} and "
                f"{WEIGHTS_NAME}. A base is opened with load_generator, or with --base."
            )
        require_at_most(path, MAX_CONFIG_BYTES)
        return cls.from_json(path.read_bytes(), path)
