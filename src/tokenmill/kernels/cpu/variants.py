"""The builds of the C source, one library for each instruction set.

setup.py runs this file by its path, so it imports nothing of the package.
"""

from typing import NamedTuple

STRIP = 2  # panels that one row multiplies at once; see native/panel.h

COMMON_FLAGS = ("-std=gnu11", "-O2", "-g0", "-pthread", "-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno")


class Variant(NamedTuple):
    name: str
    title: str  # for the start-up line
    switched_on: bool  # whether it is chosen unasked; only after it has passed the tests
    lanes: int  # floats in a vector
    tile_rows: int  # each takes two vector registers
    architecture: str | None = None  # None is any
    features: tuple[str, ...] = ()  # as the compiler and native/processor.c name them
    macros: tuple[str, ...] = ()
    slower_with: str | None = None  # a feature that marks processors on which the next variant is faster

    @property
    def flags(self) -> list[str]:
        macros = (f"LANES={self.lanes}", f"TILE_ROWS={self.tile_rows}", f"STRIP={STRIP}", *self.macros)
        return [*COMMON_FLAGS, *(f"-m{feature}" for feature in self.features), *(f"-D{macro}" for macro in macros)]


_AVX2 = ("avx2", "fma", "f16c")
_AVX512 = (*_AVX2, "avx512f", "avx512dq", "avx512bw", "avx512vl")
_VNNI = (*_AVX512, "avx512vnni")
_BF16 = (*_VNNI, "avx512bf16")
_VNNI_MACROS = ("USE_AVX512", "USE_VNNI")

# Best first. On the Xeons that have AMX, vdpbf16ps gives only 0.6 of the speed of plain float32 multiply-adds.
VARIANTS = {
    variant.name: variant
    for variant in (
        Variant(
            "avx512_bf16", "AVX-512 BF16", True, 16, 12, "x86_64", _BF16, (*_VNNI_MACROS, "USE_BF16_DOT"), "amxtile"
        ),
        Variant("avx512_vnni", "AVX-512 VNNI", True, 16, 12, "x86_64", _VNNI, _VNNI_MACROS),
        Variant("avx512", "AVX-512", True, 16, 12, "x86_64", _AVX512, ("USE_AVX512",)),
        Variant("avx2", "AVX2", True, 8, 6, "x86_64", _AVX2, ("USE_AVX2",)),
        Variant("neon", "NEON", True, 4, 8, "aarch64", (), ("USE_NEON",)),
        Variant("baseline", "baseline", True, 4, 4),
    )
}


def variants_for(machine: str) -> list[Variant]:
    """Those that can be compiled for a `platform.machine()`."""
    architecture = {"arm64": "aarch64", "amd64": "x86_64"}.get(machine.lower(), machine)
    return [variant for variant in VARIANTS.values() if variant.architecture in (architecture, None)]
