"""The check at the start: our packed, chunked and paged steps must reproduce the model's own forward pass.

Each of our modules compares its input with the one in the model's own pass, and then returns that pass's output. So
rounding never adds up over the layers, the bound stays tight in 16 bits and under quantization, and a refusal can say
where the two part.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from loramux.base_model.layers.attention_backend import AttentionBackends, AttentionResources
from loramux.base_model.layers.base import Step
from loramux.base_model.transformers_backend.attention import Angles, PagedAttention
from loramux.base_model.transformers_backend.decoder import TransformersDecoder
from loramux.base_model.transformers_backend.forward_pass import ForwardPass
from loramux.base_model.transformers_backend.reference import HEAD_CALL, AttentionCall, ReferencePass
from loramux.base_model.transformers_backend.refusals import Unreproducible, refusing
from loramux.kernels.attention.metadata import AttentionMetadata

# Where each step ends in the two reference sequences: two prompts together, a token beside a prompt's later chunk in
# either order, and two tokens.
CUTS = ((17, 5), (18, 22), (39, 23), (40, 24))
QUERIES = 20  # past a window
SCORE_SPREAD = 3.0  # of the random scores there, at which a cap of 50 shows
EXACT, ROUNDED = 1e-3, 5e-2  # a row's relative error in float32, and where the model or its cache has fewer bits


class _Chunk(NamedTuple):
    """Some consecutive tokens of a sequence."""

    sequence: int
    start: int
    end: int


class _PagedRuns:
    """A small KV cache for these layers, with their attention backends."""

    def __init__(self, decoder: TransformersDecoder, layers: Sequence[PagedAttention], length: int, page_size: int):
        """For two sequences of up to that length, whose pages alternate."""
        self._decoder, self._page_size, like = decoder, page_size, decoder.embedding
        pages, most = 2 * -(-length // page_size), sum(CUTS[-1])
        self._pages = like.new_zeros(pages, dtype=torch.int32)
        states = ((each.number, each.state) for each in layers)
        self._states = {n: like.new_zeros(state.shape(pages, page_size), dtype=state.dtype) for n, state in states}
        specs = ((each.backend_specs[0], each.window) for each in layers)
        self._attention = AttentionBackends(specs, AttentionResources(self._pages, page_size, most, 2), self._pages)

    def step(self, chunks: list[_Chunk]) -> Step:
        """With its tokens and positions still to be filled in."""
        size, device = self._page_size, self._pages.device
        at = [(each.sequence, n) for each in chunks for n in range(each.start, each.end)]
        slots = self._pages.new_tensor([(2 * (n // size) + sequence) * size + n % size for sequence, n in at])
        ids = torch.zeros(len(slots), dtype=torch.int64, device=device)
        batch = self._decoder.batch_of(ids, torch.zeros_like(slots), slots, self._states)
        return Step(batch, self._decoder.ops, self._attention)

    def plan(self, chunks: list[_Chunk]) -> None:
        """Those of one token come first."""
        tables = [range(each.sequence, 2 * -(-each.end // self._page_size), 2) for each in chunks]
        pages = self._pages.new_tensor([page for table in tables for page in table])
        new, lengths = np.array([(each.end - each.start, each.end) for each in chunks], np.int32).T.copy()
        starts = np.cumsum([0, *map(len, tables)], dtype=np.int32)
        metadata = AttentionMetadata(
            int((new == 1).sum()), new, lengths, starts, self._pages[: len(pages)].copy_(pages)
        )
        self._attention.plan(metadata, metadata)


class _ComparedPass(ForwardPass):
    """One of our steps, over chunks of the reference sequences."""

    def __init__(self, step: Step, decoder: TransformersDecoder, chunks: list[tuple[ReferencePass, slice]]) -> None:
        super().__init__(step, decoder.attentions, decoder.rope_file)
        self._rows, self._bound = [rows for _, rows in chunks], _bound(decoder.attentions[0])
        self._expected = zip(*(reference.calls for reference, _ in chunks), strict=True)
        batch, own = step.batch, [reference.step.batch for reference, _ in chunks]
        batch.ids.copy_(self._packed([each.ids for each in own]))
        batch.embedded.copy_(self._packed([each.embedded for each in own]))
        batch.positions.copy_(self._packed([each.step.batch.positions + each.start for each, _ in chunks]))

    def _packed(self, tensors: Sequence[Tensor]) -> Tensor:
        return torch.cat([tensor[rows] for tensor, rows in zip(tensors, self._rows, strict=True)])

    def compute(self, path: str, inputs: tuple[Tensor, ...], outputs: int, function: Callable[[], Tensor]) -> Tensor:
        calls = next(self._expected, ())
        if {call.path for call in calls} != {path}:
            raise Unreproducible(f"whether it runs {path} depends on the batch")
        for n, found in enumerate(inputs):
            expected = self._packed([call.inputs[n] for call in calls])
            if not expected.isfinite().all():
                cure = ". Try --dtype bfloat16" * (expected.dtype == torch.float16)
                raise Unreproducible(f"in its own forward pass, the input of {path} is not finite{cure}")
            if n:  # the weights of a token's experts, which come in any order
                found, expected = found.sort().values, expected.sort().values
            error, row = _largest_error(found, expected)
            if not error <= self._bound:
                raise Unreproducible(
                    f"with several sequences in a step and a paged cache, the input of {path} is {error:.1%} off its "
                    f"own forward pass at position {int(self.step.batch.positions[row])}. Something before it "
                    "depends on other tokens than through attention, or on a token's row rather than its position"
                )
        return self._packed([call.output for call in calls])

    def head(self, hidden: Tensor) -> Tensor:
        return self.compute(HEAD_CALL, (hidden[0],), 0, lambda: hidden)[None]


@torch.no_grad()
def check_decoder(decoder: TransformersDecoder, page_size: int) -> None:
    references, decoder.references = decoder.references, []  # they are large
    with refusing(decoder.config.model_type, "running it with our attention"):
        layers = zip(decoder.attentions, references[0].attentions, strict=True)
        for layer, call in {layer.shape: (layer, call) for layer, call in reversed(list(layers))}.values():
            _check_attention(decoder, layer, call, page_size)
        _check_steps(decoder, references, page_size)


def _check_steps(decoder: TransformersDecoder, references: list[ReferencePass], page_size: int) -> None:
    """Attention needs only distances, so the sequence at the context's end has pages as if it were at the start."""
    runs, done = _PagedRuns(decoder, decoder.attentions, max(CUTS[-1]), page_size), [0, 0]
    for cuts in CUTS:
        ends = [min(cut, len(each.step.batch.ids)) for cut, each in zip(cuts, references, strict=True)]
        chunks = [_Chunk(n, done[n], end) for n, end in enumerate(ends) if end > done[n]]
        chunks, done = sorted(chunks, key=lambda each: each.end - each.start > 1), ends
        if chunks:
            runs.plan(chunks)
            own = [(references[each.sequence], slice(each.start, each.end)) for each in chunks]
            _ComparedPass(runs.step(chunks), decoder, own).run(decoder.model)


def _check_attention(decoder: TransformersDecoder, layer: PagedAttention, call: AttentionCall, page_size: int) -> None:
    """One layer's attention on random heads, past its window, which may be too long for a pass of the whole model."""
    shape, (key_width, value_width), like = layer.shape, call.widths, decoder.embedding
    window, generator = shape.window or 0, torch.Generator().manual_seed(0)
    length = min(window + 2 * QUERIES, decoder.context)
    first = max(length - QUERIES, 1)

    def heads(tokens: int, count: int, width: int) -> Tensor:
        return torch.randn(tokens, count, width, generator=generator).to(like)

    q = heads(length - first, shape.heads, key_width) * (SCORE_SPREAD / shape.scale / math.sqrt(key_width))
    k, v = heads(length, shape.kv_heads, key_width), heads(length, shape.kv_heads, value_width)
    if window:  # the values at the window's edge weigh as much as all the others
        v[max(first - window, 0) : length - window + 1] *= math.sqrt(window)
    runs, last = _PagedRuns(decoder, [layer], length, page_size), [_Chunk(0, first, length)]
    earlier, step = runs.step([_Chunk(0, 0, first)]), runs.step(last)
    layer.store(q.new_zeros(first, *q.shape[1:]), k[:first], v[:first], earlier, Angles.none(earlier.batch))
    runs.plan(last)
    found = layer.attend(q, k[first:], v[first:], step, Angles.none(step.batch))
    mask = torch.where(call.rule.seen(first, length, length), 0.0, torch.finfo(torch.float32).min)
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    error, _ = _largest_error(found.flatten(1), call.own(q, k, v, mask[None, None])[0].flatten(1))
    if not error <= _bound(layer):
        raise Unreproducible(
            f"our attention is {error:.1%} off that of {call.path}, which has more than a scale, a window, a cap on "
            "its scores and sinks"
        )


def _bound(layer: PagedAttention) -> float:
    return EXACT if layer.shape.cache_dtype == torch.float32 else ROUNDED


def _largest_error(found: Tensor, expected: Tensor) -> tuple[float, int]:
    """And its row. It is relative to the row's own size, or to the mean one if that is larger."""
    sizes = expected.float().norm(dim=1)
    sizes = sizes.maximum(sizes.mean()).clamp(min=torch.finfo(torch.float32).tiny)
    error, row = ((found.float() - expected.float()).norm(dim=1) / sizes).max(0)
    return float(error), int(row)
