"""Repos on the Hugging Face Hub, with failures told in plain words. It does not import torch."""

import glob
import hashlib
import logging
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from leftmod.utils.files import DamagedError, write_atomically

logger = logging.getLogger("leftmod")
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
    if (suffix := Path(repo_id).suffix) in _FILE_SUFFIXES:
        raise ValueError(f"{repo_id!r} would be taken for a file. Leave {suffix} out of the name.")


def require_repo_for_revision(source: str | Path, revision: str | None) -> None:
    if revision is not None and not names_a_repo(source):
        raise ValueError(f"Only a repo on the Hub has revisions, and {source} is none.")


def names_a_repo(source: str | Path) -> bool:
    """Tell `user/repo[@revision]` from a path. Whatever exists on this machine is a path."""
    return (
        isinstance(source, str)
        and REPO_ID.fullmatch(source.partition("@")[0]) is not None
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
        if any(isinstance(e, transport_error | ConnectionError | TimeoutError) for e in causes):
            raise HubUnavailableError(
                f"Cannot reach the Hub for {repo_id} ({causes[-1]}). "
                "Check the connection, or the path if you meant a local one."
            ) from error
        if type(error) is RuntimeError:  # As hf_xet reports any failure.
            raise HubUnavailableError(
                f"A transfer for {repo_id} failed ({error}). Try later."
            ) from error
        raise


def _in_time[Answer](request: Callable[[], Answer]) -> Answer:
    """The client sets no timeout on API calls, and its session belongs to the whole process."""
    from huggingface_hub import constants

    answer: Future[Answer] = Future()

    def ask() -> None:
        try:
            answer.set_result(request())
        except BaseException as error:
            answer.set_exception(error)

    threading.Thread(target=ask, daemon=True).start()
    if not wait([answer], seconds := constants.HF_HUB_ETAG_TIMEOUT).done:
        raise TimeoutError(f"no answer in {seconds} s, which HF_HUB_ETAG_TIMEOUT sets")
    return answer.result()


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
    if writing and status in (401, 403):  # A full private storage gives 403 too.
        return HubError(
            f"The Hub refused to write to {repo_id} ({status}): {error.server_message}. "
            f"If the token may not write there: {LOG_IN} to one that may."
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
    """One commit of a repo: the names of its `files`, and the `folder` that they are fetched to.

    If the Hub is unavailable, the cached commit serves in offline mode, or if `stale` allows it.
    `outage` then says what went wrong, and `files` are those in the cache.
    """

    commit: str
    folder: Path

    def __init__(
        self, source: str, revision: str | None, token: str | None, *, stale: bool = True
    ) -> None:
        from huggingface_hub import HfApi, constants
        from huggingface_hub.hf_api import RepoFile

        self.repo_id, _, named = source.partition("@")
        self.revision, self.token = revision or named or "main", token
        self.outage: HubError | None = None
        self.digests: dict[str, str] = {}
        self.fetched: set[str] = set()
        try:
            with explained(self.repo_id):
                api = HfApi(token=token)
                info = _in_time(lambda: api.model_info(self.repo_id, revision=self.revision))
                tree = api.list_repo_tree(self.repo_id, recursive=True, revision=info.sha)
                files = _in_time(lambda: [entry for entry in tree if isinstance(entry, RepoFile)])
        except HubError as error:
            pinned = re.fullmatch("[0-9a-f]{40}", self.revision)  # Its cached copy cannot be old.
            allowed = stale or constants.HF_HUB_OFFLINE
            if not (pinned or (allowed and isinstance(error, HubUnavailableError))):
                raise
            self._use_cache(error)
            if not pinned:
                logger.warning("%s Using the cached revision %s.", error, self.commit)
        else:
            self.commit, self.private = str(info.sha), info.private
            self.files = [file.path for file in files]
            self.digests = {file.path: file.lfs.sha256 for file in files if file.lfs}

    def open[Opened](
        self, names: Sequence[str], read: Callable[[], Opened], keep: bool = False
    ) -> Opened:
        """Fetch files and read them. The client caches a corrupted download, so try a new one.

        With `keep`, this commit becomes the one that the revision's name gives offline.
        """
        names = [] if self.outage else [name for name in names if name in self.files]
        for again in (False, True):
            try:
                self._fetch([name for name in names if again or name not in self.fetched], again)
                opened = read()
                if keep and names and self.revision != self.commit:
                    reference = self.folder.parents[1] / "refs" / self.revision
                    write_atomically(reference, self.commit.encode())
                return opened
            except DamagedError as error:
                if self.outage:
                    raise self.outage from error
                problem = error
        raise DamagedError(
            f"The download of {self.repo_id} at {self.commit[:7]} is corrupted, twice over. "
            f"Try later, or ask its owner to push it again. ({problem})"
        ) from problem

    def _use_cache(self, outage: HubError) -> None:
        self.outage = outage
        try:
            self.folder = self._download([], self.revision, local_files_only=True)
        except FileNotFoundError:
            raise outage from None
        self.commit, self.private = self.folder.name, None
        cached = (path for path in self.folder.rglob("*") if path.is_file())
        self.files = sorted(path.relative_to(self.folder).as_posix() for path in cached)

    def _fetch(self, names: list[str], again: bool) -> None:
        if not names:
            return
        # By commit: given a name, the client answers a failure with its old copy, silently.
        self.folder = self._download(names, self.commit, force_download=again)
        self.fetched.update(names)
        for name in filter(self.digests.__contains__, names):
            with (path := self.folder / name).open("rb") as file:
                whole = hashlib.file_digest(file, "sha256").hexdigest() == self.digests[name]
            if not whole:
                path.resolve().unlink()  # Offline, there would be no digest to refuse it by.
                raise DamagedError(f"{name} does not have the digest that the Hub gives.")

    def _download(self, names: list[str], revision: str, **options: Any) -> Path:
        from huggingface_hub import snapshot_download
        from tqdm.auto import tqdm

        class Progress(tqdm):  # type: ignore[type-arg]
            """Shown on a terminal, once a download has taken a second."""

            def __init__(self, *arguments: Any, name: str = "", **settings: Any) -> None:
                settings |= {"disable": None, "delay": 1}
                super().__init__(*arguments, **settings)

        with explained(self.repo_id):
            folder = snapshot_download(
                self.repo_id,
                revision=revision,
                token=self.token,
                allow_patterns=[*map(glob.escape, names)],
                tqdm_class=Progress,
                **options,
            )
        return Path(folder)
