"""CUDA graphs of the decoder, by size and by whether any row has an adapter.

A step that only decodes has a full graph. A step with prompt rows has a piecewise one, cut at each call of an attention
backend, which runs between the pieces. Larger steps run without graphs: the GPU then takes longer than Python to
launch them.
"""

from bisect import bisect_left
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from loramux.app.engine.runner.device_memory import DeviceMemory
from loramux.base_model.layers.base import Attend

FULL_SIZES = [1, 2, 4, *range(8, 64, 8), *range(64, 256, 16), *range(256, 1025, 64)]
PIECEWISE_SIZES = [16, 32, *range(64, 1024, 64), *range(1024, 2049, 128)]
FEW_PIECEWISE_SIZES = [32, 64, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048]  # for a small card


class BatchShape(NamedTuple):
    """What a graph is captured for."""

    rows: int
    full: bool  # or else piecewise
    adapted: bool


class _GraphPiece(NamedTuple):
    graph: torch.cuda.CUDAGraph
    then: tuple[Any, ...]  # the arguments of the read that follows it, if one does


class CudaGraphs:
    """The one owner of the graphs: their sizes, their capture and their replay."""

    def __init__(self, max_decoding: int, max_tokens: int, memory: DeviceMemory, few: bool = False) -> None:
        self._memory, piecewise = memory, FEW_PIECEWISE_SIZES if few else PIECEWISE_SIZES
        self._sizes = {True: _up_to(FULL_SIZES, max_decoding), False: _up_to(piecewise, max_tokens)}
        self._pieces: dict[BatchShape, list[_GraphPiece]] = {}
        self._pool = memory.graph_pool()  # shared: nothing in it outlives a replay
        self._stream = torch.cuda.Stream()

    def shapes(self, adapted: bool) -> list[BatchShape]:
        """Largest first, so that the others reuse its memory."""
        return sorted(
            (BatchShape(rows, full, adapted) for full, sizes in self._sizes.items() for rows in sizes), reverse=True
        )

    def fit(self, tokens: int, decoding: bool, adapted: bool) -> BatchShape | None:
        """The smallest captured shape that holds such a step."""
        sizes = self._sizes[decoding]
        at = bisect_left(sizes, tokens)
        shape = BatchShape(sizes[at], decoding, adapted) if at < len(sizes) else None
        return shape if shape in self._pieces else None

    def capture(self, shape: BatchShape, stage: Callable[[], Callable[[Attend], None]], read: Attend) -> None:
        """`stage` puts a step of that shape on the device, and returns its forward pass."""
        with self._memory.kept():
            forward = stage()
        pieces: list[_GraphPiece] = []
        graph = torch.cuda.CUDAGraph()

        def cut(*arguments: Any) -> None:
            nonlocal graph
            graph.capture_end()
            pieces.append(_GraphPiece(graph, arguments))
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")

        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            with self._memory.kept():
                forward(read)  # compiles, loads and allocates whatever this size needs
            graph.capture_begin(self._pool, capture_error_mode="thread_local")
            forward(read if shape.full else cut)
            graph.capture_end()
        torch.cuda.current_stream().wait_stream(self._stream)
        self._pieces[shape] = [*pieces, _GraphPiece(graph, ())]

    def replay(self, shape: BatchShape, read: Attend) -> None:
        for graph, then in self._pieces[shape]:
            graph.replay()
            if then:
                read(*then)


def _up_to(sizes: list[int], limit: int) -> list[int]:
    return sorted({min(size, limit) for size in sizes})
