"""What the kernels need to know about a GPU, and how they are launched on it."""

from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import torch
import triton
import triton.language as tl

from tokenmill.kernels.triton.cache import run_as_ours


@dataclass(frozen=True)
class Card:
    name: str
    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one program may use
    # torch 2.10 and later bring a Triton that has dependent launch, and cuda-bindings for NVRTC.
    recent_stack: bool
    deterministic: bool = False  # no choice that changes the order of a sum may then depend on the batch

    @classmethod
    def of(cls, device: torch.device, *, deterministic: bool = False) -> "Card":
        properties = torch.cuda.get_device_properties(device)
        return cls(
            properties.name,
            10 * properties.major + properties.minor,
            properties.multi_processor_count,
            properties.shared_memory_per_multiprocessor - (1024 if properties.major >= 8 else 0),
            torch.__version__ >= "2.10" and find_spec("cuda") is not None,
            deterministic,
        )

    @property
    def has_dependent_launch(self) -> bool:
        return self.capability >= 90 and self.recent_stack

    @property
    def has_room(self) -> bool:
        """For deep pipelines, with any Triton: 3.2 takes up to twice the shared memory that 3.6 does."""
        return self.shared_bytes > 160_000

    def multiplies_on_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Triton has no such path for sm_75, and for float32 it would round the operands."""
        return self.capability >= 80 and dtype != torch.float32

    def multiplies_fp8(self, dtype: torch.dtype) -> bool:
        return self.capability >= 89 and self.multiplies_on_tensor_cores(dtype)

    def launch(self, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
        """A kernel whose DEPENDENT is set may start while the one before it runs. See `await_inputs`."""
        if options.get("DEPENDENT"):
            options["launch_pdl"] = True
        run_as_ours(kernel[grid], *args, **options)


@triton.jit
def release_next(DEPENDENT: tl.constexpr):
    """Lets the next kernel start once every program of this one has come here or ended."""
    if DEPENDENT:
        tl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], tl.int32, False, 1)


@triton.jit
def await_inputs(DEPENDENT: tl.constexpr):
    """Returns once all earlier kernels have finished.

    Before this, a kernel may write nothing, and read only what no kernel since the last ordinary launch writes.
    At least one of its programs must come here: that is how the kernel after it waits for those before it.
    """
    if DEPENDENT:
        tl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r", [], tl.int32, False, 1)
