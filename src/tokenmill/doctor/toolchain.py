"""What compiling the GPU kernels takes: Triton, a C compiler and Python's headers for its launchers, and a cache."""

import os
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from tokenmill.doctor.findings import Finding, notices, problem
from tokenmill.doctor.packages import check_package
from tokenmill.doctor.probe import Probe
from tokenmill.kernels.disk_cache import Entry, tritons_root

_TOPIC = "Triton"
_COST = "Without it, generation is many times slower."


def check(probe: Probe) -> Iterator[Finding]:
    triton = check_package(probe, _TOPIC, "triton")
    if triton.level == "problem":
        triton = triton._replace(text=f"{triton.text} It must be of the version that torch asks for. {_COST}")
    yield triton
    if (named := os.environ.get("CC")) and not shutil.which(named):
        yield problem(_TOPIC, f"CC names {named!r}, which is no program; unset it, or name a C compiler. {_COST}")
    elif not (named or shutil.which("gcc") or shutil.which("clang")):
        yield problem(_TOPIC, f"It needs a C compiler; install gcc or clang, or name one in CC. {_COST}")
    if not (header := Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")).is_file():
        package = f"python{sys.version_info.major}.{sys.version_info.minor}-dev"
        yield problem(_TOPIC, f"It needs {header}; install Python's headers, such as Debian's {package}. {_COST}")


def check_cache() -> Iterator[Finding]:
    """By storing something in it, as a kernel would be."""
    for root in dict.fromkeys([None, tritons_root()]):
        with notices("Cache") as complaints:
            try:
                path = Entry(f"doctor {os.getpid()}", root).store("trial", b"")
            except OSError as error:
                remedy = "make room, or name a folder that can be written in TOKENMILL_CACHE_ROOT"
                complaints.append(problem("Cache", f"Compiled kernels cannot be kept anywhere ({error}); {remedy}."))
            else:
                with suppress(OSError):
                    path.unlink()
                    path.parent.rmdir()
        yield from (problem(each.topic, each.text) for each in complaints)
        if not complaints:
            yield Finding("Cache", f"Compiled kernels are kept in {path.parents[1]}")
