"""`adapter_config.json`, which can be read without torch."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self, get_origin, get_type_hints

CONFIG_NAME = "adapter_config.json"
WEIGHTS_NAME = "adapter_model.safetensors"
FORMAT = 1


@dataclass(frozen=True, kw_only=True)
class AdapterConfig:
    format: int = FORMAT
    task: str
    rank: int
    additive: bool
    activation: str
    base: str
    training: dict[str, Any]  # The settings of the run, if leftmod trained it.
    checksum: str
    fingerprint: dict[str, list[float]]

    def to_json(self) -> str:
        return json.dumps(asdict(self), indent=1) + "\n"

    @classmethod
    def from_json(cls, text: str | bytes, path: Path) -> Self:
        try:
            entries = json.loads(text)
            if entries["format"] <= FORMAT:
                for name, hint in get_type_hints(cls).items():
                    if not isinstance(entries[name], get_origin(hint) or hint):
                        raise TypeError(f"{name} has the wrong type")
                return cls(**entries)
        except (ValueError, TypeError, KeyError) as error:
            raise ValueError(
                f"{path} is damaged, or is not a leftmod adapter's ({error!r}). Copy it again."
            ) from error
        raise ValueError(f"{path} was written by a newer leftmod. Upgrade leftmod to open it.")

    @classmethod
    def read(cls, folder: Path) -> Self:
        path = folder / CONFIG_NAME
        if not path.is_file():
            raise FileNotFoundError(
                f"{folder} is not an adapter: pass a folder that holds {CONFIG_NAME} and "
                f"{WEIGHTS_NAME}. A base is opened with load_generator, or with --base."
            )
        return cls.from_json(path.read_bytes(), path)
