"""Text files as editors save them, for libraries that read only UTF-8 with no byte-order mark."""

import atexit
import io
import json
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tokenmill.errors import ModelError

_SUFFIXES = (".json", ".jinja", ".txt")


def read_text(path: Path) -> str:
    """In any encoding that `json.loads` reads, with every kind of line end as a line feed."""
    data = path.read_bytes()
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()


def plain_folder(paths: Mapping[str, Path], home: Path) -> Path:
    """A folder with these files under these names, all text in plain UTF-8. It is `home` if that will do."""
    foreign = {name for name, path in paths.items() if path.suffix in _SUFFIXES and _is_foreign(path)}
    if not foreign and all(path == home / name for name, path in paths.items()):
        return home
    folder = Path(tempfile.mkdtemp(prefix="tokenmill-files-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    for name, path in paths.items():
        (folder / name).parent.mkdir(exist_ok=True)
        if name not in foreign:
            (folder / name).symlink_to(path)
            continue
        try:
            (folder / name).write_text(read_text(path), "utf-8")
        except (OSError, UnicodeError) as error:
            raise ModelError(f"{path} cannot be turned into UTF-8 ({error}); save it as UTF-8.") from None
    return folder


def _is_foreign(path: Path) -> bool:
    try:
        with path.open("rb") as file:
            return json.detect_encoding(file.read(4)) != "utf-8"
    except OSError:  # whoever reads it says so
        return False
