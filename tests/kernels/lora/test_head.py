"""The kernels of the embedding and the head give a row the same bits among any others."""

import pytest
import torch

pytest.importorskip("triton", reason="Triton has no build for this platform")

from loramux.app.doctor.checks.embedding_head import HIDDEN, VOCAB, random_extras
from loramux.app.doctor.checks.lora import specs_of
from loramux.app.doctor.checks.numerics import DEVICE, DTYPE, normal
from loramux.app.doctor.checks.random_adapters import place, segments_of
from loramux.kernels.operands import Norm
from loramux.lora.backends.torch_embedding_head import rows_by_adapter
from loramux.lora.backends.triton_embedding_head import TritonEmbeddingHead
from tests.support.kernels.interpreter import tensor_core_sums  # noqa: F401


@pytest.mark.usefixtures("tensor_core_sums")
def test_a_row_alone_and_after_others():
    torch.manual_seed(0)
    adapters = {"own": random_extras(rank=7, ids=[3, 9], vectors=True), "wider": random_extras(rank=24)}
    arena, residents = place(adapters, specs_of(False), DTYPE, DEVICE)
    backend, norm = TritonEmbeddingHead(normal(VOCAB, HIDDEN), arena), Norm(normal(HIDDEN), 1e-5)
    backend.warm(DTYPE)
    inputs = torch.arange(10, device=DEVICE), normal(10, HIDDEN), normal(10, VOCAB)

    def last_row(mix):
        segments = segments_of(mix, residents)
        rows, (ids, hidden, logits) = rows_by_adapter(segments), (x[-segments[-1].end :].clone() for x in inputs)
        backend.embed(rows, ids, hidden)
        backend.normalize(rows, hidden, norm, normed := hidden.clone())
        backend.head(rows, normed, logits)
        return torch.cat([hidden[-1], normed[-1], logits[-1]])

    assert last_row([(1, "own")]).equal(last_row([(4, "own"), (2, "wider"), (1, None), (3, "own")]))
