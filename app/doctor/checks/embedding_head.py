"""Random adapters of the embedding, the final norm and the head, with their rows interleaved: kernels against torch."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from loramux.app.doctor.checks.lora import specs_of
from loramux.app.doctor.checks.numerics import DEVICE, DTYPE, ON_GPU, Checks, assert_near, expect, normal
from loramux.app.doctor.checks.random_adapters import place, segments_of
from loramux.kernels.operands import Norm
from loramux.lora import embedding_head as e
from loramux.lora.adapter import Adapter
from loramux.lora.backends.torch_embedding_head import AdapterRows, TorchEmbeddingHead, rows_by_adapter
from loramux.lora.backends.triton_embedding_head import TritonEmbeddingHead

VOCAB, HIDDEN, ADDED = (5008, 1088, 3) if ON_GPU else (272, 80, 3)
MIX = [(1, "pair"), (1, None), (2, "all"), (17, "pair"), (1, "tokens"), (1, "cut"), (1, "whole"), (2, "tokens")]


def random_extras(vocab: int = VOCAB, rank: int = 0, ids: Sequence[int] = (), vectors: bool = False) -> Adapter:
    extras = {} if vocab == VOCAB else {e.VOCABULARY: torch.empty(vocab, 0)}
    if rank:
        extras |= {e.EMBED_A: normal(vocab, rank), e.EMBED_B: normal(rank, HIDDEN) * rank**-0.5}
        extras |= {e.HEAD_A: normal(rank, HIDDEN) * HIDDEN**-0.5, e.HEAD_B: normal(vocab, rank) * rank**-0.5}
        extras[e.HEAD_SCALE] = torch.tensor([1.5])
    if ids:
        extras |= {e.EMBED_IDS: torch.tensor(ids), e.EMBED_ROWS: normal(len(ids), HIDDEN)}
        extras |= {e.HEAD_IDS: torch.tensor(ids), e.HEAD_ROWS: normal(len(ids), HIDDEN) * HIDDEN**-0.5}
    if vectors:
        extras |= {e.EMBED_GAIN: normal(HIDDEN), e.NORM: normal(HIDDEN)}
        extras |= {e.HEAD_GAIN: normal(vocab), e.HEAD_BIAS: normal(vocab)}
    return Adapter({}, extras)


def _both(apply: Callable[[TorchEmbeddingHead, AdapterRows, Tensor], None], base: Tensor) -> tuple[Tensor, Tensor]:
    """What the kernels and what their reference make of the base's result."""
    added = range(VOCAB, VOCAB + ADDED)
    adapters = {
        "pair": random_extras(rank=24),
        "all": random_extras(VOCAB + ADDED, rank=19, ids=[5, *added], vectors=True),
        "tokens": random_extras(VOCAB + 1, ids=[0, 7, 9, 200, VOCAB]),
        "cut": random_extras(VOCAB - 21),
        "whole": random_extras(ids=range(VOCAB)),
    }
    (arena, residents), table = place(adapters, specs_of(False), DTYPE, DEVICE), _table()
    rows, found, expected = rows_by_adapter(segments_of(MIX, residents)), base.clone(), base.clone()
    apply(TritonEmbeddingHead(table, arena), rows, found)
    apply(TorchEmbeddingHead(table), rows, expected)
    return found, expected


def _table() -> Tensor:
    torch.manual_seed(0)
    return normal(VOCAB, HIDDEN)


def check_embedding() -> None:
    ids = torch.tensor([3, 4, VOCAB + 2, 6, *range(17), VOCAB, 9, VOCAB - 1, 0, 8], device=DEVICE)
    base = _table()[ids.clamp(max=VOCAB - 1)]
    assert_near(*_both(lambda backend, rows, out: backend.embed(rows, ids, out), base))


def check_final_norm() -> None:
    hidden, norm = normal(sum(rows for rows, _ in MIX), HIDDEN) * 3, Norm(normal(HIDDEN), 0.5)
    base = functional.rms_norm(hidden, (HIDDEN,), *norm)
    assert_near(*_both(lambda backend, rows, out: backend.normalize(rows, hidden, norm, out), base))


def check_head(dtype: torch.dtype) -> None:
    normed = normal(sum(rows for rows, _ in MIX), HIDDEN)
    base = functional.pad(normal(len(normed), VOCAB).to(dtype), (0, 16), value=-torch.inf)
    found, expected = _both(lambda backend, rows, out: backend.head(rows, normed, out), base)
    absent = expected.isneginf()
    expect(found.isneginf().equal(absent), "Other logits are -inf than those past each row's vocabulary.")
    found, expected = found.masked_fill(absent, 0), expected.masked_fill(absent, 0)
    assert_near(found, expected)
    assert_near(found.T[: VOCAB + 1], expected.T[: VOCAB + 1], roundings=3)  # nor can one wrong token hide


CHECKS: Checks = {
    "adapters: of the embedding": check_embedding,
    "adapters: of the final norm": check_final_norm,
    "adapters: of the head": partial(check_head, DTYPE),
    "adapters: of a float32 head": partial(check_head, torch.float32),
}
