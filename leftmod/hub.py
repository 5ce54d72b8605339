"""Repos on the Hugging Face Hub, with failures told in plain words. It does not import torch."""

import logging
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from leftmod.files import DamagedError

logger = logging.getLogger("leftmod")
Opened = TypeVar("Opened")
LOG_IN = "Run `hf auth login`, or set HF_TOKEN"
REPO_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_FILE_SUFFIXES = {".pkl", ".pt", ".pth", ".ckpt", ".safetensors", ".json", ".bin"}


class HubError(OSError):
    pass


class HubUnavailableError(HubError):
    """The Hub gave no answer about the repo. The same request may succeed later."""


class HubNotFoundError(HubError):
    pass


def require_repo_id(repo_id: str) -> None:
    if not REPO_ID.fullmatch(repo_id):
        raise ValueError(f"{repo_id!r} is not a repo's id. Write it as USER/NAME.")


def names_a_repo(source: str | Path) -> bool:
    """Tell `user/repo` from a path. Whatever exists on this machine is a path."""
    return (
        isinstance(source, str)
        and REPO_ID.fullmatch(source) is not None
        and not Path(source).exists()
        and Path(source).suffix not in _FILE_SUFFIXES
    )


@contextmanager
def explained(repo_id: str, writing: bool = False) -> Iterator[None]:
    """Turn the client's errors into ones that name the cause and the mend."""
    from huggingface_hub import errors

    transport_error = errors.HfHubHTTPError.__bases__[0]  # Of the HTTP library that it is built on.
    try:
        yield
    except Exception as error:
        causes: list[BaseException] = [error]  # A 429 arrives wrapped as a missing local file.
        while cause := causes[-1].__cause__:
            causes.append(cause)
        if answer := next((e for e in causes if isinstance(e, errors.HfHubHTTPError)), None):
            raise _refusal(answer, repo_id, writing) from error
        if any(isinstance(e, errors.OfflineModeIsEnabled) for e in causes):
            raise HubUnavailableError(
                f"HF_HUB_OFFLINE is set. Unset it to reach {repo_id}."
            ) from error
        if any(isinstance(e, transport_error | ConnectionError) for e in causes):
            raise HubUnavailableError(
                f"Cannot reach the Hub for {repo_id} ({causes[-1]}). Check the connection."
            ) from error
        raise


def _refusal(error: Exception, repo_id: str, writing: bool) -> HubError:
    from huggingface_hub import errors

    assert isinstance(error, errors.HfHubHTTPError)
    status = error.response.status_code
    if status == 429:
        return HubUnavailableError(
            f"The Hub's rate limit was reached (429) for {repo_id}. Wait a few minutes."
        )
    if status >= 500:
        return HubUnavailableError(f"The Hub is unavailable ({status}) for {repo_id}. Try later.")
    if isinstance(error, errors.RevisionNotFoundError):
        return HubNotFoundError(
            f"{repo_id} has no such revision. Pass a branch, a tag or a commit of it."
        )
    if status == 412:
        return HubError(f"{repo_id} changed during this push, which has not been made. Push again.")
    if writing and status in (401, 403):
        return HubError(
            f"The token may not write to {repo_id} ({status}). {LOG_IN} to one that may."
        )
    if isinstance(error, errors.GatedRepoError):
        return HubError(f"{repo_id} is gated. Accept its terms on the Hub. {LOG_IN}.")
    if status in (401, 403, 404):
        return HubNotFoundError(
            f"{repo_id} was not found on this machine or on the Hub ({status}). Check the name. "
            f"A private repo needs a token. {LOG_IN}."
        )
    return HubError(f"The Hub refused a request for {repo_id} ({status}): {error.server_message}")


class Snapshot:
    """One commit of a repo. `folder` starts with the files that match `first`.

    If the Hub is unavailable, the cached commit serves in offline mode, or if `stale` allows it.
    """

    def __init__(
        self,
        repo_id: str,
        first: Sequence[str],
        revision: str | None = None,
        token: str | None = None,
        *,
        stale: bool = True,
    ) -> None:
        from huggingface_hub import HfApi, constants

        self.repo_id, self.token, self.cached = repo_id, token, False
        self.private: bool | None = None
        try:
            with explained(repo_id):
                info = HfApi().repo_info(repo_id, revision=revision or "main", token=token)
            latest, self.private = info.sha, info.private
            self.folder = self._download(first, revision)
            if self.commit != latest:  # On a failure the client returns its old copy, silently.
                self.folder = self._download(first, latest)
        except HubUnavailableError as outage:
            if not (stale or constants.HF_HUB_OFFLINE):
                raise
            self.cached = True
            try:
                self.folder = self._download(first, revision)
            except FileNotFoundError:
                raise outage from None
            logger.warning("%s Using the cached revision %s.", outage, self.commit)

    @property
    def commit(self) -> str:
        return self.folder.name

    def fetch(self, patterns: Sequence[str]) -> None:
        self._download(patterns, self.commit)

    def open(self, patterns: Sequence[str], read: Callable[[], Opened]) -> Opened:
        """Fetch files and read them. The client caches a corrupted download, so try a new one."""
        self.fetch(patterns)
        try:
            return read()
        except DamagedError:
            if self.cached:
                raise
        self._download(patterns, self.commit, force=True)
        try:
            return read()
        except DamagedError as error:
            raise DamagedError(
                f"The download of {self.repo_id} at {self.commit[:7]} is corrupted, twice over. "
                f"Try later, or ask its owner to push it again. ({error})"
            ) from error

    def _download(self, patterns: Sequence[str], revision: str | None, force: bool = False) -> Path:
        from huggingface_hub import snapshot_download
        from tqdm.auto import tqdm

        class Progress(tqdm):  # type: ignore[type-arg]
            """Shown on a terminal, once a download has taken a second."""

            def __init__(self, *arguments: Any, name: str = "", **options: Any) -> None:
                options |= {"disable": None, "delay": 1}
                super().__init__(*arguments, **options)

        with explained(self.repo_id):
            folder = snapshot_download(
                self.repo_id,
                revision=revision,
                token=self.token,
                allow_patterns=list(patterns),
                ignore_patterns=["*.fp16.*", "*.non_ema.*"],
                local_files_only=self.cached,
                force_download=force,
                tqdm_class=Progress,
            )
        return Path(folder)
