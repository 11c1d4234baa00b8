"""Finds the compiled libraries that this processor can run, and loads them."""

import ctypes
import platform
from ctypes import c_bool, c_char_p, c_int64, c_void_p
from functools import cache
from pathlib import Path

from tokenmill.errors import DeviceError
from tokenmill.kernels.cpu.variants import VARIANTS, Variant, variants_for

FOLDER = Path(__file__).with_name("native")


def runnable_variants() -> list[str]:
    """Best first, switched on or not. Empty if the package was installed without a compiler."""
    baseline = load("baseline")
    if baseline is None:
        return []
    return [
        variant.name
        for variant in variants_for(platform.machine())
        if all(baseline.processor_has(feature.encode()) for feature in variant.features) and load(variant.name)
    ]


def choose_variant(name: str | None) -> tuple[Variant, ctypes.CDLL]:
    """The variant of that name, or the best that is switched on, with its library."""
    runnable = runnable_variants()
    if not runnable:
        raise DeviceError("The C kernels were not built. Install gcc or clang, then reinstall tokenmill.")
    if name is None:
        name = next(name for name in runnable if _is_a_default(VARIANTS[name]))
    library = load(name) if name in runnable else None
    if library is None:
        raise DeviceError(f"The {name!r} kernels cannot run on this machine. Choose from {', '.join(runnable)}.")
    return VARIANTS[name], library


def _is_a_default(variant: Variant) -> bool:
    library = load(variant.name)
    is_outrun = library and variant.slower_with and library.processor_has(variant.slower_with.encode())
    return variant.switched_on and not is_outrun


def load(name: str) -> ctypes.CDLL | None:
    return _open(FOLDER / f"{name}.so")


@cache
def _open(path: Path) -> ctypes.CDLL | None:
    try:
        library = ctypes.CDLL(str(path))
    except OSError:
        return None
    library.processor_has.argtypes, library.processor_has.restype = [c_char_p], c_bool
    library.pool_create.argtypes, library.pool_create.restype = [c_int64], c_void_p
    library.pool_destroy.argtypes, library.pool_destroy.restype = [c_void_p], None
    library.run_program.argtypes, library.run_program.restype = [c_void_p, c_void_p, c_int64, c_int64], None
    return library
