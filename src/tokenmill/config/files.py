"""The files of a model or tokenizer, in a folder or on the Hugging Face Hub."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from tokenmill.config.environment import switch
from tokenmill.config.hub import Repository, Snapshot
from tokenmill.errors import ModelError

NAMED_TEMPLATES = "additional_chat_templates"
_REPOSITORY_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)


@dataclass(frozen=True)
class ModelFiles:
    source: str  # the repository or folder, as the user named it
    folder: Path  # where the files are, or will be once fetched
    names: frozenset[str]  # every file of the source, downloaded or not
    snapshot: Snapshot | None  # None for a folder

    def on_disk(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def fetch(self, names: Iterable[str]) -> list[Path]:
        """The paths of these files, downloading those that are not on disk."""
        paths = []
        for name in names:
            if self.snapshot is not None and not self.on_disk(name):
                self.snapshot.download(name)
            paths.append(self.folder / name)
        return paths


def locate(source: str, *, revision: str | None, download_dir: str | None, token: str | bool | None) -> ModelFiles:
    """A folder of that name wins over a repository, as it does in transformers."""
    try:
        folder = Path(source).expanduser()
        if folder.is_dir():
            return ModelFiles(source, folder.absolute(), _list_folder(folder), None)
        if folder.exists():
            raise ModelError(f"{source!r} is a file; name the folder that holds config.json and the weights.")
    except (OSError, RuntimeError) as error:
        raise ModelError(f"Cannot open {source!r} ({error}); check the path and its permissions.") from None
    if not _REPOSITORY_NAME.fullmatch(source):
        raise ModelError(f"There is no folder {source!r}; check the path, or name a Hub repository as owner/name.")
    if switch("USE_MODELSCOPE"):
        raise ModelError(
            f"TOKENMILL_USE_MODELSCOPE (or VLLM_) is set, and {source!r} cannot be fetched from ModelScope; download "
            "it with `modelscope download` and name the folder, or unset the variable to use the Hugging Face Hub."
        )

    snapshot, names = Repository(source, revision or "main", download_dir, token).open()
    return ModelFiles(source, snapshot.folder, _list_folder(snapshot.folder) if names is None else names, snapshot)


def _list_folder(folder: Path) -> frozenset[str]:
    # A broken link is listed, so that reading it fails and it is not taken for a file that the model lacks.
    paths = [*folder.iterdir(), *folder.glob(f"{NAMED_TEMPLATES}/*")]
    return frozenset(path.relative_to(folder).as_posix() for path in paths if not path.is_dir())
