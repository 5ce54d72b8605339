"""Adding an adapter to a model, from a folder, a repo on the Hub, or an official LFS-GAN file."""

from pathlib import Path

from torch import nn

from leftmod import hub
from leftmod.adapter_config import CONFIG_NAME, WEIGHTS_NAME
from leftmod.adapter_files import Adapter, Host
from leftmod.adapter_repos import AdapterRepo
from leftmod.adapters import Model


def load_adapter(
    model: Model,
    source: str | Path,
    task: str | None = None,
    *,
    subfolder: str | None = None,
    revision: str | None = None,
    token: str | None = None,
    trainable: bool = False,
    check_base: bool = True,
    activation: str | None = None,
) -> Model:
    """Add a saved adapter to a model under the name `task` (its own by default), and activate it.

    The model does not change unless the whole adapter is sound and fits. `check_base=False`
    allows a deliberate transfer to another base with the same layers. `activation` is for an
    LFS-GAN file, which does not record it: ReLU if not given.
    """
    host, path = Host(model), Path(source).expanduser() / (subfolder or "")
    hub.require_repo_for_revision(source, revision)
    if hub.names_a_repo(source):
        repo = AdapterRepo(str(source), revision, token)
        adapter = repo.read(repo.folder_for(task) if subfolder is None else subfolder)
    elif path.is_file() and path.name not in (CONFIG_NAME, WEIGHTS_NAME):
        adapter = _official(path, host.part, "relu" if activation is None else activation)
    else:
        adapter = Adapter.read(path.parent if path.is_file() else path)
    if activation not in (None, adapter.config.activation):
        raise ValueError(
            f"The adapter {source} records its activation, {adapter.config.activation!r}. "
            "Leave `activation` out."
        )
    host.add(adapter, path, task, trainable, check_base)
    return model


def _official(path: Path, model: nn.Module, activation: str) -> Adapter:
    from leftmod.models.readers import lfs_gan
    from leftmod.models.readers.source import Source, reading

    if lfs_gan.recognises(source := Source(path)):
        with reading(path):
            return lfs_gan.read_task(source, model, activation)
    raise source.problem or ValueError(
        f"{path} is not an adapter. If it is a base, open it with load_generator, or with --base."
    )
