"""Picks the device, the dtype and the fastest kernels that work there. Every step down is said aloud."""

from typing import TYPE_CHECKING

import torch

from tokenmill import __version__
from tokenmill.config import host
from tokenmill.config.model import ModelConfig
from tokenmill.config.parallel import Seat
from tokenmill.errors import DeviceError, ValidationError
from tokenmill.kernels.disk_cache import cached
from tokenmill.kernels.interface import Kernels
from tokenmill.kernels.operands import CacheKind
from tokenmill.kernels.reference import ReferenceKernels
from tokenmill.logs import logger

if TYPE_CHECKING:
    from tokenmill.kernels.triton import TritonKernels

_FP8 = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def choose_device(wanted: str, seat: Seat) -> torch.device:
    if wanted == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        if wanted == "auto" and not host.nvidia_card_visible():
            return torch.device("cpu")
        raise DeviceError(f'{_why_no_cuda()}, or pass device="cpu" to run on the processor.')
    index, num_cards = torch.cuda.current_device() if seat.card is None else seat.card, torch.cuda.device_count()
    if index >= num_cards and seat.count > 1:
        raise ValidationError(
            f"The {seat.count} ranks need the card cuda:{index}, and this machine shows {num_cards}; lower the "
            "parallel sizes, check CUDA_VISIBLE_DEVICES, or span nodes with distributed_executor_backend='ray'.",
            parameter="tensor_parallel_size",
        )
    if index >= num_cards:
        raise ValidationError(
            f"device='cuda:{index}' does not exist; choose from cuda:0 to cuda:{num_cards - 1}.", parameter="device"
        )
    try:
        torch.ones(1, device=f"cuda:{index}").item()
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # a card that this build has no code for, or that another process has locked
        raise DeviceError(
            f"torch {torch.__version__} cannot run on {torch.cuda.get_device_name(index)} ({_first_line(error)}); "
            'free the card or install a build of torch made for it, or pass device="cpu" to run on the processor.'
        ) from error
    return torch.device("cuda", index)


def _why_no_cuda() -> str:
    if not host.nvidia_card_visible():
        return "No NVIDIA card is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES"
    if torch.version.cuda is None:
        return f"An NVIDIA card is visible, but torch {torch.__version__} is built without CUDA; install a CUDA build"
    return (
        f"An NVIDIA card is visible, but torch cannot use it, most likely because the driver is too old for CUDA "
        f"{torch.version.cuda}; update the driver or install a torch built for an older CUDA"
    )


def choose_dtype(wanted: str, model: ModelConfig, device: torch.device) -> torch.dtype:
    """With "auto", the checkpoint's; but on a GPU 16 bits, and float16 where the card lacks bfloat16, if that fits."""
    dtype: torch.dtype = getattr(torch, model.checkpoint_dtype if wanted == "auto" else wanted)
    if dtype == torch.float16 and not model.fits_float16:
        if wanted != "auto":
            raise ValidationError(
                f'The activations of {model.family} models overflow in float16; pass dtype="bfloat16" or "float32".',
                parameter="dtype",
            )
        dtype = torch.bfloat16
    if device.type != "cuda":
        return dtype
    if _has_bfloat16(device):
        return torch.bfloat16 if wanted == "auto" and dtype == torch.float32 else dtype
    if wanted == "bfloat16":
        others = '"float16" or "float32"' if model.fits_float16 else '"float32"'
        raise ValidationError(
            f"{torch.cuda.get_device_name(device)} has no bfloat16; pass dtype={others}.", parameter="dtype"
        )
    if wanted != "auto":
        return dtype
    return torch.float16 if model.fits_float16 else torch.float32


def choose_cache_dtype(wanted: str, dtype: torch.dtype) -> torch.dtype:
    if wanted in _FP8:
        return _FP8[wanted]
    if wanted != "auto" and getattr(torch, wanted) != dtype:
        raise ValidationError(
            f"kv_cache_dtype={wanted!r} is neither FP8 nor the model's dtype, {str(dtype).removeprefix('torch.')}; "
            "remove it, or set dtype to the same.",
            parameter="kv_cache_dtype",
        )
    return dtype


def _has_bfloat16(device: torch.device) -> bool:
    return torch.cuda.get_device_capability(device) >= (8, 0)


def choose_kernels(
    device: torch.device, dtype: torch.dtype, model: ModelConfig, cache: CacheKind, *, deterministic: bool = False
) -> Kernels:
    if device.type == "cuda":
        kernels = _gpu_kernels(device, dtype, model, cache, deterministic)
    else:
        kernels = _cpu_kernels(device, dtype)
    if deterministic and type(kernels) is ReferenceKernels:
        raise DeviceError(
            "deterministic=True needs Tokenmill's own kernels, since torch's vary with the batch; "
            "follow the warning above, or leave it out."
        )
    return kernels


def _cpu_kernels(device: torch.device, dtype: torch.dtype) -> Kernels:
    from tokenmill.kernels.cpu import CpuKernels, library

    if library.runnable_variants():
        return CpuKernels(dtype, host.usable_cores())
    logger.warning(
        "The C kernels were not built, so generation is several times slower, and a seeded request may vary with its "
        "batch; install a C compiler, then reinstall tokenmill with pip's --no-cache-dir."
    )
    return ReferenceKernels(device, dtype)


def _gpu_kernels(
    device: torch.device, dtype: torch.dtype, model: ModelConfig, cache: CacheKind, deterministic: bool
) -> Kernels:
    try:
        kernels = _proven_triton_kernels(device, dtype, model, cache, deterministic)
    except Exception as error:  # no Triton, no C compiler, no Python.h, a card it does not know: each fails its own way
        logger.warning(
            "Triton cannot run here (%s), so generation is many times slower; "
            "it needs its own package, a C compiler, Python's headers and an NVIDIA card of sm_75 or later.",
            _first_line(error),
        )
        return ReferenceKernels(device, dtype)
    card = kernels.card
    if card.recent_stack and card.multiplies_on_tensor_cores(dtype):
        from tokenmill.kernels.cuda import CudaKernels, nvrtc

        if nvrtc.supports(card.capability):
            return CudaKernels(device, dtype, card)
    return kernels


def _proven_triton_kernels(
    device: torch.device, dtype: torch.dtype, model: ModelConfig, cache: CacheKind, deterministic: bool
) -> "TritonKernels":
    import triton

    from tokenmill.kernels.triton import TritonKernels
    from tokenmill.kernels.triton.card import Card
    from tokenmill.kernels.triton.trial import first_wrong_operation

    if torch.version.hip:
        raise DeviceError("the kernels are written for NVIDIA's cards")
    kernels = TritonKernels(device, dtype, Card.of(device, deterministic=deterministic))
    with kernels.active():  # the smallest kernel shows whether Triton can compile and launch at all
        kernels.fill_pending(*torch.zeros(2, 4, dtype=torch.int32, device=device))
    if kernels.card.capability < 80:
        key = repr(("trial", __version__, triton.__version__, kernels.card, dtype, model, cache))
        if wrong := cached(key, lambda: (first_wrong_operation(kernels, model, cache) or "").encode()):
            raise DeviceError(f"on this card it gets {wrong.decode()} wrong")
    return kernels


def _first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
