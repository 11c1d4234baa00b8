"""Compiles CUDA source at run time with the NVRTC that torch brings, and launches it on torch's stream."""

from collections.abc import Mapping
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

from tokenmill.errors import DeviceError
from tokenmill.kernels.disk_cache import cached


def supports(capability: int) -> bool:
    return capability in _checked(nvrtc.nvrtcGetSupportedArchs())


def capability_of(device: torch.device) -> int:
    """The real one, even where tests pose as an older card."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def compile_cubin(source: str, macros: Mapping[str, object], capability: int) -> bytes:
    architecture = "90a" if capability == 90 else capability  # with wgmma, which no later card has
    options = [f"-arch=sm_{architecture}", "-std=c++17", *(f"-D{name}={value}" for name, value in macros.items())]
    return cached(repr((nvrtc.nvrtcVersion()[1:], options, source)), lambda: _compile(source, options))


def _compile(source: str, options: list[str]) -> bytes:
    program = _checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            log = bytes(_checked(nvrtc.nvrtcGetProgramLogSize(program)))
            _checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise DeviceError(f"NVRTC could not compile a kernel with {' '.join(options)}: {log.decode()!r}")
        cubin = bytes(_checked(nvrtc.nvrtcGetCUBINSize(program)))
        _checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernel:
    """A function loaded on the current device, with the shape of its launch."""

    def __init__(
        self,
        cubin: bytes,
        name: str,
        argument_types: tuple[type, ...],
        *,
        threads: int,
        shared_bytes: int,
        dependent: bool,
    ) -> None:
        self._argument_types = argument_types
        self._function = _checked(driver.cuModuleGetFunction(_checked(driver.cuModuleLoadData(cubin)), name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))
        self._shape = (threads, shared_bytes)
        self._overlap = driver.CUlaunchAttribute()
        self._overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        self._overlap.value.programmaticStreamSerializationAllowed = 1
        self._dependent = dependent

    def launch(self, grid: tuple[int, int, int], *arguments: float) -> None:
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.sharedMemBytes = self._shape
        config.blockDimY = config.blockDimZ = 1
        config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        if self._dependent:
            config.attrs, config.numAttrs = [self._overlap], 1
        _checked(driver.cuLaunchKernelEx(config, self._function, (arguments, self._argument_types), 0))


def _checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise DeviceError(f"CUDA failed with {status!r}; check the driver with nvidia-smi.")
    return values[0] if values else None
