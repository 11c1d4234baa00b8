"""Recording, on a GPU: CUDA graphs, captured as the sizes come up."""

from collections.abc import Callable, Hashable

import torch

from tokenmill.kernels.interface import Recorder

# Beyond this many tokens a step takes so long that launching its kernels one by one leaves the card no gaps.
MAX_CAPTURED_ROWS = 1024


class GraphRecorder(Recorder):
    """A key's first run is an ordinary one, which loads its kernels. Only if it comes again is it captured.

    So start-up captures nothing, and a capture, about 10 ms of the host's time, is made while the card is busy.
    """

    def __init__(self) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph | None] = {}
        self._pool = torch.cuda.graph_pool_handle()  # the graphs run one at a time, and leave nothing in it

    def padded(self, rows: int) -> int:
        if rows > MAX_CAPTURED_ROWS:
            return rows
        if rows <= 16:
            return 1 << (rows - 1).bit_length()
        step = 16 if rows <= 256 else 64
        return -(-rows // step) * step

    def run(self, key: Hashable, rows: int, part: Callable[[], object]) -> None:
        if rows > MAX_CAPTURED_ROWS:
            part()
        elif key not in self._graphs:
            part()
            self._graphs[key] = None
        else:
            graph = self._graphs[key] = self._graphs[key] or self._capture(part)
            graph.replay()

    def forget(self) -> None:
        """A pool ends with its last graph, so later ones need another."""
        self._graphs, self._pool = {}, torch.cuda.graph_pool_handle()

    def _capture(self, part: Callable[[], object]) -> torch.cuda.CUDAGraph:
        # Not torch.cuda.graph, which waits for the card and collects garbage each time. "relaxed" leaves the
        # process's other threads free to use CUDA.
        graph = torch.cuda.CUDAGraph()
        try:
            graph.capture_begin(self._pool, capture_error_mode="relaxed")
            part()
        finally:
            if torch.cuda.is_current_stream_capturing():
                graph.capture_end()
        return graph
