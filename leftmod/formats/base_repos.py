"""The base in a repo on the Hub. Only the files that it is made of are fetched."""

import re
from collections.abc import Callable
from pathlib import PurePosixPath

from leftmod import hub
from leftmod.formats import folder, pipelines, text_to_image
from leftmod.formats.source import Source
from leftmod.store.config import CONFIG_NAME, WEIGHTS_NAME

MARKS = (folder.CONFIG_NAME, pipelines.INDEX_NAME)
_CONFIGS = re.compile(r"((unet|vqvae|vae|scheduler)/)?(config|scheduler_config|model_index)\.json")
_CHECKPOINT_SUFFIXES = (".pkl", ".pt", ".pth", ".ckpt")


def sole_checkpoint(files: list[str]) -> str | None:
    """Return a repo's one checkpoint. Beside a config, safetensors are another library's model."""
    suffixes = _CHECKPOINT_SUFFIXES + (() if folder.CONFIG_NAME in files else (".safetensors",))
    found = [n for n in files if n.endswith(suffixes) and not n.endswith(WEIGHTS_NAME)]
    return found[0] if len(found) == 1 else None


class BaseRepo(hub.Snapshot):
    def read[Opened](self, reader: Callable[[Source], Opened]) -> Opened:
        configs = list(filter(_CONFIGS.fullmatch, self.files))
        if configs and (weights := self.open(configs, lambda: self._weights(configs))):
            return self.open([*configs, *weights], lambda: reader(Source(self.folder)), keep=True)
        if checkpoint := sole_checkpoint(self.files):
            return self.open([checkpoint], lambda: reader(Source(self.folder / checkpoint)), True)
        if any(name.endswith(CONFIG_NAME) for name in self.files):
            raise ValueError(
                f"{self.repo_id} is an adapter, not a base. Open its base, then add it with "
                "load_adapter, or with `leftmod pull`."
            )
        raise self.outage or ValueError(
            f"{self.repo_id} holds no leftmod base, no diffusers pipeline, and not just one "
            "checkpoint. Download the file that you want, and pass its path."
        )

    def _weights(self, configs: list[str]) -> list[str]:
        source = Source(self.folder)
        if folder.architecture(source):
            return [name for name in folder.WEIGHTS_NAMES if name in self.files]
        if text_to_image.family_of(source):
            return text_to_image.files_of(source, self.files)
        pipelines.require_unconditional(source, self.repo_id)
        if not (pipelines.INDEX_NAME in configs or pipelines.is_autoencoder(source)):
            return []
        return [name for config in configs for name in self._weights_beside(config)]

    def _weights_beside(self, config: str) -> list[str]:
        """Return one model's files, whole or in shards, and in safetensors if there is a choice."""
        stem = re.escape(str(PurePosixPath(config).with_name("diffusion_pytorch_model")))
        for suffix in ("safetensors", "bin"):
            pattern = re.compile(rf"{stem}(-\d+-of-\d+)?\.{suffix}(\.index\.json)?")
            if names := list(filter(pattern.fullmatch, self.files)):
                return names
        return []
