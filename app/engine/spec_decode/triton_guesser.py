"""The guesser of a GPU: one kernel makes all the drafts of a step."""

from array import array
from collections.abc import Mapping

import numpy as np
import torch

from loramux.app.engine.spec_decode.guesser import Guesses, Sampled
from loramux.app.engine.spec_decode.reply_memory import SLOTS, ReplyMemory
from loramux.app.engine.transfer import upload
from loramux.kernels.drafting.propose import ProposerState, propose
from loramux.kernels.drafting.sources import TEXT

NO_PREDICTION = array("i")


class TritonGuesser:
    """Sends the device what it lacks of each text. It reads the memories in the host's pinned memory."""

    def __init__(self, memories: Mapping[int, ReplyMemory], slots: int, device: torch.device) -> None:
        self._memories, self._device = memories, device
        self._state = ProposerState.new(slots, device)
        self._sent = [(-1, 0)] * slots  # each request slot's sequence, and how many of its tokens the device has

    def guess(self, sampled: Sampled, depth: int, least: float) -> Guesses:
        asked, sent, held, most = array("q"), array("i", [0]), [], TEXT.value
        for sequence, slot in zip(sampled.sequences, sampled.slots, strict=True):
            (id, start), known, prompt = self._sent[slot], len(sequence.tokens), sequence.prompt
            new, prediction = id != sequence.id, prompt.prediction or NO_PREDICTION
            start = max(0 if new else start, known - most)
            memory = None if prompt.memory is None else self._memories.get(prompt.memory)
            table = (memory.address, SLOTS) if memory else (0, 0)
            asked.extend((slot, new, known, known - start, len(sent), min(len(prediction), most), *table))
            sent += sequence.tokens[start:]
            if new:
                sent += prediction[:most]
            self._sent[slot] = sequence.id, known
            held.append(memory)
        texts = upload(np.asarray(asked), self._device), upload(np.asarray(sent), self._device)
        return Guesses(*propose(self._state, *texts, sampled.drawn, sampled.gained, sampled.given, depth, least), held)
