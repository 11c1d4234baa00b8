"""Keeps the Python that runs on a fuzzed input off the network, and within its temporary folder."""

import os
import sys
from pathlib import Path

_NEVER = (
    "socket.connect",
    "socket.bind",
    "socket.sendto",
    "socket.gethostby",
    "socket.getaddrinfo",
    "subprocess.Popen",
)
_ON_PATHS = ("open", "os.listdir", "os.scandir", "os.mkdir", "os.remove", "os.rename", "os.rmdir", "os.truncate")
_READING = ("os.listdir", "os.scandir")


class Confinement:
    """While it is entered, anything else fails as if the system had forbidden it.

    Modules may still be imported, and the engine may still read what the system says of its memory and cores.
    """

    def __init__(self, folder):
        self._folder, self._is_entered = folder, False
        self._readable = [Path(each).resolve() for each in (*sys.path, "/proc/self", "/proc/meminfo", "/sys")]
        sys.dont_write_bytecode = True
        sys.addaudithook(self._audit)

    def __enter__(self):
        self._is_entered = True

    def __exit__(self, *_):
        self._is_entered = False

    def _audit(self, event, arguments):
        if not self._is_entered:
            return
        if event.startswith(_NEVER):
            raise PermissionError(13, f"{event} is not allowed while fuzzing")
        if event in _ON_PATHS and isinstance(arguments[0], str | bytes | os.PathLike):
            only_reads = event in _READING or (event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR))
            path = Path(os.path.realpath(os.fsdecode(arguments[0])))
            if not any(map(path.is_relative_to, [self._folder, *(self._readable if only_reads else ())])):
                raise PermissionError(13, f"{path} is outside the fuzzer's folder")
