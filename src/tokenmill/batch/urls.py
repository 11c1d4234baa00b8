"""An input that is fetched with GET, and an output that is sent with PUT, such as a bucket's signed URLs."""

import hashlib
import os
import re
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from http.client import HTTPException, InvalidURL
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from tokenmill.errors import TokenmillError, ValidationError
from tokenmill.logs import logger

SILENCE_SECONDS = 300
PAUSES_SECONDS = (1, 4, 16)  # between the tries of an upload
_URL = re.compile(r"(?P<scheme>[A-Za-z][\w+.-]+)://(?P<user>[^/?#]*@)?(?P<place>[^?#]*)")
_FAULTS = (OSError, HTTPException, ValueError)


def is_url(place: str) -> bool:
    """Refuses one that cannot be used."""
    if (match := _URL.match(place)) and (match["scheme"].lower() not in ("http", "https") or match["user"]):
        raise ValidationError(
            f"{shown(place)} is not an http(s) URL with no user. Use a path or a signed URL, or pipe it through -."
        )
    return match is not None


def shown(place: str) -> str:
    """Without the parts of a URL that may be secret."""
    return repr(f"{match['scheme']}://{match['place']}" if (match := _URL.match(place)) else place)


def download(url: str) -> Iterator[bytes]:
    """Piece by piece."""
    try:
        with urlopen(url, timeout=SILENCE_SECONDS) as response:
            yield from iter(partial(response.read, 2**20), b"")
            if response.length:
                raise HTTPException("the connection closed early")
    except _FAULTS as error:
        raise ValidationError(
            f"The input {shown(url)} cannot be fetched ({_cause(error)}). Check -i.", parameter="input_file"
        ) from None


def staging_path(url: str, scratch: str | None) -> Path:
    """Where the rows for a URL gather. A later run finds them, even with a new signature."""
    if scratch is None:
        folder = Path(tempfile.gettempdir(), f"tokenmill-batch-{os.getuid()}")
        folder.mkdir(0o700, exist_ok=True)
        if folder.lstat().st_uid != os.getuid():
            raise ValidationError(f"{folder} belongs to another user. Name a folder in --output-tmp-dir.")
    else:
        folder = Path(scratch)
    return folder / f"tokenmill-batch-{hashlib.blake2b(shown(url).encode(), digest_size=8).hexdigest()}.jsonl"


def upload(path: Path, url: str, *, overwrite: bool) -> None:
    headers = {"Content-Type": "application/octet-stream", "Content-Length": str(path.stat().st_size)}
    if not overwrite:
        headers["If-None-Match"] = "*"
    for pause in (*PAUSES_SECONDS, None):
        try:
            with path.open("rb") as file, urlopen(Request(url, file, headers, method="PUT"), timeout=SILENCE_SECONDS):
                return
        except _FAULTS as error:
            status = error.code if isinstance(error, HTTPError) else None
            failure = f"The output cannot be sent to {shown(url)} ({_cause(error)})"
            if status in (412, 501) and not overwrite:
                raise TokenmillError(
                    f"{failure}: it exists, or the host cannot tell. The rows are safe in {path}. "
                    "To replace it, run again with --resume --overwrite."
                ) from None
            if pause is None or (status is not None and status < 500 and status not in (408, 429)):
                raise TokenmillError(
                    f"{failure}. The rows are safe in {path}. Check the URL, and run again with --resume."
                ) from None
            logger.warning("%s. Trying again in %g s.", failure, pause)
            time.sleep(pause)


def _cause(error: Exception) -> object:
    if isinstance(error, HTTPError):
        return f"status {error.code}"
    if isinstance(error, ValueError | InvalidURL):  # their own words would quote a signature
        return "the URL is malformed"
    return getattr(error, "reason", error)
