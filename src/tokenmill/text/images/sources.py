"""The bytes that an image's URL stands for, where the engine's arguments allow it."""

import base64
import os
import re
import stat
from collections.abc import Callable
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

from tokenmill.config.options import EngineArgs
from tokenmill.text.images import limits
from tokenmill.text.images.fetching import checked_url, fetch
from tokenmill.text.images.limits import check_bytes, image_error

_DATA_HEADER = re.compile(r"data:[^,]{0,256};base64,", re.IGNORECASE)
_MAX_URL_CHARACTERS = 2**15  # unless it holds the data
_CHARACTERS_AT_ONCE = 2**18  # decoding holds the interpreter, for about a millisecond


def opener_of(url: str, args: EngineArgs) -> Callable[[], bytes]:
    """Refuses what is not allowed, and leaves all the reading to the function that it returns."""
    scheme = url[:8].partition(":")[0].lower()
    if scheme == "data":
        if not (header := _DATA_HEADER.match(url)):
            raise image_error("The image's data URL is not in base64. Write it as data:image/jpeg;base64,DATA.")
        return partial(_decode, url, header.end())
    if scheme not in ("http", "https", "file") or len(url) > _MAX_URL_CHARACTERS:
        raise image_error("The image's URL is not a data, http, https or file URL. Send data:image/jpeg;base64,DATA.")
    if scheme == "file":
        return partial(_read, _allowed_path(url, args.allowed_local_media_path))
    checked_url(url, hosts := args.allowed_media_domains or ())
    return partial(fetch, url, hosts)


def _decode(url: str, start: int) -> bytes:
    """Line breaks, the alphabet for URLs and a lack of padding are all let by."""
    data, rest = bytearray(), ""
    try:
        for place in range(start, len(url), _CHARACTERS_AT_ONCE):
            text = rest + "".join(url[place : place + _CHARACTERS_AT_ONCE].split())
            whole = len(text) - len(text) % 4
            data += base64.b64decode(text[:whole], b"-_", validate=True)
            rest = text[whole:]
            check_bytes(len(data))
        data += base64.b64decode(rest + "=" * (-len(rest) % 4), b"-_", validate=True)
    except ValueError:
        check_bytes(len(data))
        raise image_error("The image's data is not valid base64. Encode the file again.") from None
    return bytes(data)


def _allowed_path(url: str, folder: str | None) -> Path:
    """The refusal is the same whether or not a file is there."""
    if not folder:
        raise image_error(
            "Images are not read from files. "
            "Send a data URL, or name their folder in allowed_local_media_path (--allowed-local-media-path)."
        )
    try:
        parts = urlsplit(url)
        path = Path(os.path.realpath(unquote(parts.path)))
    except ValueError:
        raise image_error("The image's file URL is not valid. Write it as file:///path/to/image.") from None
    if parts.netloc not in ("", "localhost") or not path.is_relative_to(os.path.realpath(folder)):
        raise image_error("The image's file is outside allowed_local_media_path. Move it there, or send a data URL.")
    return path


def _read(path: Path) -> bytes:
    def open_at_once(name: str, flags: int) -> int:
        """A pipe would wait for a writer, and a link here has appeared since the check."""
        return os.open(name, flags | os.O_NONBLOCK | os.O_NOFOLLOW)

    try:
        with open(path, "rb", opener=open_at_once) as file:
            if not stat.S_ISREG((status := os.fstat(file.fileno())).st_mode):
                raise OSError(0, "It is not a plain file")
            check_bytes(status.st_size)
            return file.read(limits.MAX_IMAGE_BYTES)
    except OSError as error:
        raise image_error(f"The image's file cannot be read ({error.strerror}). Check its path.") from None
