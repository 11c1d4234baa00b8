"""A repository on the Hugging Face Hub, read through huggingface_hub's cache.

The cache alone cannot tell a file that a repository lacks from one that nobody has downloaded, and a missed
generation_config.json would change answers. So each commit's list of files is asked for once and kept beside it.
After that a start needs neither the network nor the import of an HTTP client.
"""

import contextlib
import errno
import json
import re
from dataclasses import dataclass, field
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

from tokenmill.config.json_file import read_json
from tokenmill.errors import ModelError
from tokenmill.logs import logger, prepare_progress_bars

_COMMIT = re.compile(r"[0-9a-f]{40}")
_LISTING_TIMEOUT_SECONDS = 10


class HubError(ModelError):
    """The Hub did not give what was asked of it."""


@dataclass(frozen=True)
class Repository:
    name: str
    revision: str
    download_dir: str | None
    token: str | bool | None = field(repr=False)

    @property
    def cache(self) -> Path:
        return Path(self.download_dir or constants.HF_HUB_CACHE).expanduser().absolute()

    @property
    def folder(self) -> Path:
        return self.cache / f"models--{self.name.replace('/', '--')}"

    @property
    def ref_path(self) -> Path:
        """The file in which the cache notes the commit of a branch or tag."""
        return self.folder / "refs" / self.revision

    def open(self) -> "tuple[Snapshot, frozenset[str] | None]":
        """The cached commit, else the Hub's, and its files. None: the Hub cannot say, so those on disk must do."""
        prepare_progress_bars()
        cached = self.cached_snapshot()
        if cached is None:
            return self._ask_hub(self.revision)
        names = cached.recall_listing()
        if names is None and not constants.HF_HUB_OFFLINE:
            try:
                return self._ask_hub(cached.commit)
            except HubError as error:
                logger.warning("Using the cached files, which may not be all of them. %s", error)
        return cached, names

    def cached_snapshot(self) -> "Snapshot | None":
        commit = self.revision
        with contextlib.suppress(OSError, ValueError):
            commit = self.ref_path.read_text(encoding="ascii").strip()
        snapshot = Snapshot(self, commit)
        return snapshot if _COMMIT.fullmatch(commit) and snapshot.folder.is_dir() else None

    def _ask_hub(self, revision: str) -> "tuple[Snapshot, frozenset[str]]":
        if constants.HF_HUB_OFFLINE:
            raise self.explain(ConnectionError(), repr(self.name))
        try:
            info = huggingface_hub.HfApi(token=self.token).model_info(
                self.name, revision=revision, timeout=_LISTING_TIMEOUT_SECONDS
            )
        except Exception as error:  # the HTTP client, and so its errors, differ between versions of huggingface_hub
            raise self.explain(error, repr(self.name)) from None
        snapshot = Snapshot(self, str(info.sha))
        names = frozenset(file.rfilename for file in info.siblings or ())
        snapshot.remember_listing(names)
        return snapshot, names

    def explain(self, error: BaseException, wanted: str) -> HubError:
        from huggingface_hub import errors

        if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
            error = error.__cause__
        status = getattr(getattr(error, "response", None), "status_code", None)
        log_in = "set HF_TOKEN or pass hf_token"
        if constants.HF_HUB_OFFLINE:
            problem = f"{wanted} is not in {self.cache} and HF_HUB_OFFLINE is set; unset it, or name a folder"
        elif isinstance(error, errors.GatedRepoError):
            problem = f"{self.name!r} is gated; accept its terms at {constants.ENDPOINT}/{self.name}, then {log_in}"
        elif isinstance(error, errors.RevisionNotFoundError):
            problem = f"{self.name!r} has no revision {self.revision!r}; name one of its branches, tags or commits"
        elif isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            problem = f"{self.name!r} is no folder or Hub repository; check the name or, if it is private, {log_in}"
        elif status in (401, 403):
            problem = f"The Hub refused access to {wanted} (HTTP {status}); {log_in} with a token that may read it"
        elif status is not None:
            problem = f"The Hub answered HTTP {status} for {wanted}; check the name, or try again later"
        elif isinstance(error, OSError) and (error.filename or error.errno in (errno.ENOSPC, errno.EDQUOT)):
            problem = f"Cannot save {wanted} in {self.cache} ({error.strerror}); make room, or set download_dir"
        else:
            problem = (
                f"Cannot download {wanted} from {constants.ENDPOINT} ({type(error).__name__}); "
                "check the network and try again, or name a folder"
            )
        return HubError(f"{problem}.")


@dataclass(frozen=True)
class Snapshot:
    """One commit of a repository. Every file comes from it, though the branch may move on meanwhile."""

    repository: Repository
    commit: str

    @property
    def folder(self) -> Path:
        return self.repository.folder / "snapshots" / self.commit

    @property
    def _listing_path(self) -> Path:
        return self.repository.folder / ".tokenmill" / f"{self.commit}.json"

    def download(self, name: str) -> None:
        repository = self.repository
        try:
            huggingface_hub.hf_hub_download(
                repository.name,
                name,
                revision=self.commit,
                cache_dir=repository.cache,
                token=repository.token,
                local_files_only=constants.HF_HUB_OFFLINE,
            )
            # huggingface_hub notes a branch's commit only when it is asked for the branch.
            if repository.revision != self.commit and repository.cached_snapshot() is None:
                repository.ref_path.parent.mkdir(parents=True, exist_ok=True)
                repository.ref_path.write_text(self.commit, encoding="ascii")
        except Exception as error:
            raise repository.explain(error, f"{name} of {repository.name!r}") from None

    def size_of(self, name: str) -> int:
        """In bytes. It downloads nothing, and fails as a download would."""
        repository = self.repository
        try:
            if constants.HF_HUB_OFFLINE:
                raise ConnectionError
            url = huggingface_hub.hf_hub_url(repository.name, name, revision=self.commit)
            return huggingface_hub.get_hf_file_metadata(url, token=repository.token).size or 0
        except Exception as error:
            raise repository.explain(error, f"{name} of {repository.name!r}") from None

    def remember_listing(self, names: frozenset[str]) -> None:
        with contextlib.suppress(OSError):  # a read-only cache costs one request at each start
            self._listing_path.parent.mkdir(parents=True, exist_ok=True)
            self._listing_path.write_text(json.dumps({"files": sorted(names)}), encoding="ascii")

    def recall_listing(self) -> frozenset[str] | None:
        with contextlib.suppress(ModelError, KeyError):
            return frozenset(read_json(self._listing_path)["files"])
        # Recent versions of huggingface_hub keep such a list too, for a repository that `hf download` fetched.
        with contextlib.suppress(Exception):
            repository = self.repository
            tree = huggingface_hub.get_cached_repo_tree(
                repository.name, revision=self.commit, cache_dir=repository.cache
            )
            return frozenset(file.path for file in tree)
        return None
