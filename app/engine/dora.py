"""Finishes DoRA adapters in the host arena, a piece after each step, with norms from the weights on the device."""

from collections import deque
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from loramux.app.common.messages import Failure, FinishDora, Output
from loramux.app.engine.runner.row_norms import RowNorms
from loramux.app.engine.transfer import download
from loramux.kernels.lora import table
from loramux.lora.adapter import AdapterRejected
from loramux.lora.memory.packed import read_layout
from loramux.lora.peft.dora import gain_of

PIECE = 1 << 28  # of the base's values, which bounds what a step waits


class _Launched(NamedTuple):
    indices: list[int]
    measured: Tensor  # on the host, once `done` has passed
    done: Any


class DoraFinisher:
    """Carries out `FinishDora` commands, which take turns. It never waits for the device."""

    def __init__(self, norms: RowNorms) -> None:
        self._norms = norms
        self._jobs: deque[tuple[int, Iterator[bool]]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def add(self, command: FinishDora) -> None:
        self._jobs.append((command.id, self._finish(command.offset)))

    def advance(self, has_weights: bool = True) -> list[Output]:
        """Do the next piece. Returns the answers that are due, after which the host's bytes are left alone."""
        if not self._jobs:
            return []
        id, job = self._jobs.popleft()
        if not has_weights:
            return [Output(id, finish="cancelled")]
        try:
            if not next(job, False):
                return [Output(id, finish="stop")]
        except AdapterRejected as error:
            return [Output(id, finish="error", failure=Failure("adapter_refused", str(error)))]
        self._jobs.append((id, job))
        return []

    def _finish(self, offset: int) -> Iterator[bool]:
        pieces, launched = deque(self._pieces(offset)), deque[_Launched]()
        while pieces or launched:
            if pieces and len(launched) < 2:
                measured = self._norms.measure(offset, pieces[0])
                done = torch.get_device_module(measured.device).Event()
                launched.append(_Launched(pieces.popleft(), download(measured), done))
                done.record()
            if launched[0].done.query():
                self._write(offset, launched.popleft())
            yield True

    def _pieces(self, offset: int) -> list[list[int]]:
        specs, room = self._norms.specs, 0
        pieces: list[list[int]] = []
        for spec, gain in zip(specs, read_layout(self._norms.host[offset:], specs).table[:, table.GAIN], strict=True):
            if gain and spec.has_own_gemm:
                if room <= 0:
                    pieces.append([])
                    room = PIECE
                pieces[-1].append(spec.index)
                room -= spec.outputs * spec.inputs
        return pieces

    def _write(self, offset: int, piece: _Launched) -> None:
        """`build_adapter` says what it has left to do."""
        squares, base_bias = piece.measured
        for index, update in self._norms.updates(offset, piece.indices).items():
            assert update.gain is not None
            spec, start = self._norms.specs[index], 0
            for (module, width), pair in zip(spec.slices, update.pairs, strict=True):
                rows = slice(start, start := start + width)
                if pair:
                    update.gain[rows] = gain_of(module, update.gain[rows], squares[rows])
                    if update.bias is not None:
                        update.bias[rows] -= update.gain[rows] * base_bias[rows]
            squares, base_bias = squares[start:], base_bias[start:]
