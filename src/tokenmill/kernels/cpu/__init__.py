"""Kernels in C for any processor. docs/cpu-kernels.md describes them.

Only `CpuKernels` needs torch, so it is imported on first use.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenmill.kernels.cpu.kernels import CpuKernels

__all__ = ["CpuKernels"]


def __getattr__(name: str) -> object:
    if name != "CpuKernels":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tokenmill.kernels.cpu.kernels import CpuKernels

    return CpuKernels
