"""From a name, a path or a repo on the Hub to the network that it holds."""

from collections.abc import Callable, Mapping
from pathlib import Path

from torch import nn

from leftmod import hub
from leftmod.formats.base_repos import BaseRepo
from leftmod.formats.source import Source, reading


def open_network[Network: nn.Module](
    source: str | Path,
    read: Callable[[Source], Network],
    revision: str | None = None,
    token: str | None = None,
    *,
    named: Mapping[str, Path],
    missing: str,
) -> tuple[Network, str]:
    """Return the network, and a source that gives the same one from any folder, at any time.

    `named` has the paths that go by a name, and `missing` is the message for an unknown one.
    """

    def checked(found: Source) -> Network:
        with reading(found.path):
            return read(found).float().eval()

    hub.require_repo_for_revision(source, revision)
    if hub.names_a_repo(source):
        repo = BaseRepo(str(source), revision, token)
        return repo.read(checked), f"{repo.repo_id}@{repo.commit}"
    if source in named:
        return checked(Source(named[str(source)])), str(source)
    if not (path := Path(source).expanduser()).exists():
        raise FileNotFoundError(missing)
    return checked(Source(path)), str(path.resolve())
