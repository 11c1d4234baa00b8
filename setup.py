"""Builds the CPU kernels: one plain shared library for each instruction set. The rest is in pyproject.toml.

The libraries link to neither Python nor torch, so one wheel serves every version of both. Each is optional: with no
compiler, or one too old for an instruction set, the install goes on without it.
"""

import copy
import os
import platform
import runpy
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

CPU_KERNELS = Path("src/tokenmill/kernels/cpu")


class BuildLibraries(build_ext):
    def finalize_options(self) -> None:
        super().finalize_options()
        self.parallel = self.parallel or os.cpu_count()

    def get_ext_filename(self, fullname: str) -> str:
        return f"{Path(*fullname.split('.'))}.so"

    def build_extension(self, ext: Extension) -> None:
        # The libraries have the same sources, so each needs its own folder of object files.
        builder = copy.copy(self)
        builder.build_temp = str(Path(self.build_temp, ext.name))
        build_ext.build_extension(builder, ext)


class WheelForAnyPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


def libraries() -> list[Extension]:
    if os.name != "posix":
        return []
    variants = CPU_KERNELS / "variants.py"
    return [
        Extension(
            f"tokenmill.kernels.cpu.native.{variant.name}",
            sources=sorted(map(str, CPU_KERNELS.glob("native/*.c"))),
            depends=[*sorted(map(str, CPU_KERNELS.glob("native/*.h"))), str(variants)],
            extra_compile_args=variant.flags,
            extra_link_args=["-pthread"],
            libraries=["m"],
            optional=True,
        )
        for variant in runpy.run_path(str(variants))["variants_for"](platform.machine())
    ]


setup(ext_modules=libraries(), cmdclass={"build_ext": BuildLibraries, "bdist_wheel": WheelForAnyPython})
