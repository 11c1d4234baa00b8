"""Records a part of the step once, and replays it with one call into C."""

import math
import weakref
from collections.abc import Callable, Hashable
from contextvars import ContextVar, copy_context

import torch
from torch import Tensor

from tokenmill.kernels.cpu.call import Call
from tokenmill.kernels.cpu.memory import Bytes, reserve
from tokenmill.kernels.cpu.pool import Pool, Program
from tokenmill.kernels.interface import Recorder


class Recording:
    """A program, and the memory that it works on.

    Intermediate tensors are lent from buffers that all of a recorder's recordings share, as only one runs at a time.
    Once Python drops such a tensor no later call can name it, so its buffer is lent again. A whole model then works in
    a few buffers, which stay in the processor's cache.
    """

    def __init__(self, pool: Pool, buffers: list[Bytes]) -> None:
        self.pool = pool
        self.program = Program(pool.library)
        self._buffers = buffers
        self._borrowers: dict[int, weakref.ref[Bytes]] = {}  # by the buffer's address
        self._operands: list[Tensor] = []  # all that are not lent, kept alive

    def empty(self, *shape: int) -> Tensor:
        size = 4 * math.prod(shape)
        buffer = min((each for each in self._buffers if len(each) >= size and self._free(each)), key=len, default=None)
        if buffer is None:
            buffer = reserve(size)
            self._buffers.append(buffer)
        view = buffer[:size]  # the tensor's storage holds it, so it outlives every view of the tensor
        self._borrowers[buffer.ctypes.data] = weakref.ref(view)
        return torch.from_numpy(view).view(torch.float32).view(shape)

    def append(self, call: Call) -> None:
        self.program.append(call)
        self._operands += [each for each in call.tensors() if each.untyped_storage().data_ptr() not in self._borrowers]

    def _free(self, buffer: Bytes) -> bool:
        borrower = self._borrowers.get(buffer.ctypes.data)
        return borrower is None or borrower() is None


_in_progress: ContextVar[Recording | None] = ContextVar("recording", default=None)


def recording_on(pool: Pool) -> Recording | None:
    """The recording that this thread is making for that pool, if any."""
    recording = _in_progress.get()
    return recording if recording is not None and recording.pool is pool else None


class CpuRecorder(Recorder):
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._buffers: list[Bytes] = []
        self._recorded: dict[Hashable, Recording] = {}

    def padded(self, rows: int) -> int:
        """A power of two. A replay skips the padding, so it costs nothing."""
        return 1 << max(rows - 1, 0).bit_length()

    def run(self, key: Hashable, rows: int, part: Callable[[], object]) -> None:
        if key not in self._recorded:
            # The copy of the context is dropped however `part` ends, so an interrupt leaves nothing half set.
            self._recorded[key] = copy_context().run(self._record, part)
        self._pool.run(self._recorded[key].program, rows)

    def forget(self) -> None:
        self._recorded, self._buffers = {}, []

    def _record(self, part: Callable[[], object]) -> Recording:
        recording = Recording(self._pool, self._buffers)
        _in_progress.set(recording)
        part()
        return recording
