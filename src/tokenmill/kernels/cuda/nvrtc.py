"""Compiles CUDA source at run time with the NVRTC that torch brings, and launches it on torch's stream."""

from collections.abc import Mapping
from typing import Any

import torch
from cuda.bindings import driver, nvrtc

from tokenmill.errors import DeviceError
from tokenmill.kernels.disk_cache import cached


def supports(capability: int) -> bool:
    return capability in checked(nvrtc.nvrtcGetSupportedArchs())


def capability_of(device: torch.device) -> int:
    """The real one, even where tests pose as an older card."""
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


def compile_cubin(source: str, macros: Mapping[str, object], capability: int) -> bytes:
    architecture = "90a" if capability == 90 else capability  # with wgmma, which no later card has
    options = [f"-arch=sm_{architecture}", "-std=c++17", *(f"-D{name}={value}" for name, value in macros.items())]
    return cached(repr((nvrtc.nvrtcVersion()[1:], options, source)), lambda: _compile(source, options))


def _compile(source: str, options: list[str]) -> bytes:
    program = checked(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        if status:
            log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
            checked(nvrtc.nvrtcGetProgramLog(program, log))
            raise DeviceError(f"NVRTC could not compile a kernel with {' '.join(options)}: {log.decode()!r}")
        cubin = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
        checked(nvrtc.nvrtcGetCUBIN(program, cubin))
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)


class Kernel:
    """A function loaded on the current device, with the shape of its launch. An argument of type None is a struct."""

    def __init__(
        self,
        cubin: bytes,
        name: str,
        argument_types: tuple[type | None, ...],
        *,
        threads: int,
        shared_bytes: int,
        dependent: bool,
        cluster: int = 1,
    ) -> None:
        self._argument_types = argument_types
        self._function = checked(driver.cuModuleGetFunction(checked(driver.cuModuleLoadData(cubin)), name.encode()))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        checked(driver.cuFuncSetAttribute(self._function, limit, shared_bytes))
        self._shape = (threads, shared_bytes)
        overlap, blocks = driver.CUlaunchAttribute(), driver.CUlaunchAttribute()
        overlap.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        overlap.value.programmaticStreamSerializationAllowed = 1
        blocks.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        blocks.value.clusterDim.x, blocks.value.clusterDim.y, blocks.value.clusterDim.z = cluster, 1, 1
        self._attributes = [overlap] * dependent + [blocks] * (cluster > 1)

    def launch(self, grid: tuple[int, int, int], *arguments: object) -> None:
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.sharedMemBytes = self._shape
        config.blockDimY = config.blockDimZ = 1
        config.hStream = driver.CUstream(torch.cuda.current_stream().cuda_stream)
        if self._attributes:
            config.attrs, config.numAttrs = self._attributes, len(self._attributes)
        checked(driver.cuLaunchKernelEx(config, self._function, (arguments, self._argument_types), 0))


def checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if status:
        raise DeviceError(f"CUDA failed with {status!r}; check the driver with nvidia-smi.")
    return values[0] if values else None
