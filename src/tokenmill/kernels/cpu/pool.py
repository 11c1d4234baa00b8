"""The threads in C, and the programs that they run."""

import ctypes
import threading
import weakref
from array import array

from tokenmill.errors import DeviceError
from tokenmill.kernels.cpu.call import Call

ALL_ROWS = 2**62


class Program:
    """Calls, as the array that run_program walks. It keeps none of their tensors alive."""

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library
        self._arguments: list[array[int]] = []
        self._calls = array("q")

    def __len__(self) -> int:
        return len(self._arguments)

    @property
    def address(self) -> int:
        return self._calls.buffer_info()[0]

    def append(self, call: Call) -> None:
        operation = ctypes.c_void_p.from_buffer(getattr(self._library, f"op_{call.operation}")).value
        assert operation is not None
        arguments = array("q", call.arguments())
        self._arguments.append(arguments)
        self._calls.extend((operation, arguments.buffer_info()[0], call.rows))


class Pool:
    """Its threads end when it is closed or collected."""

    def __init__(self, library: ctypes.CDLL, threads: int) -> None:
        self.library = library
        self._handle = library.pool_create(threads)
        if not self._handle:
            raise MemoryError(f"No memory for {threads} threads.")
        # C runs without the GIL, and takes one caller at a time. Re-entrant, as an interrupt can skip the release.
        self._lock = threading.RLock()
        self._destroy = weakref.finalize(self, library.pool_destroy, self._handle)
        self._destroy.atexit = False  # a daemon thread may still be inside a step

    def run(self, program: Program, live_rows: int = ALL_ROWS) -> None:
        with self._lock:
            if not self._destroy.alive:
                raise DeviceError("These kernels were closed. Start a new engine.")
            self.library.run_program(self._handle, program.address, len(program), live_rows)

    def run_one(self, call: Call) -> None:
        program = Program(self.library)
        program.append(call)
        self.run(program)

    def close(self) -> None:
        with self._lock:
            self._destroy()
