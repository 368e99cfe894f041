"""Both ways to attend with sinks, against a softmax that has them as one more column."""

import math

import numpy as np
import pytest
import torch

from loramux.kernels.attention.metadata import AttentionMetadata, AttentionShape, CacheView
from loramux.kernels.attention.reference import TorchAttention
from tests.support.kernels.numerics import DEVICE, DTYPE, assert_near, normal

pytest.importorskip("triton", reason="Triton has no build for this platform")
from loramux.kernels.attention.sinks import apply_sinks


def test_sinks():
    torch.manual_seed(0)
    queries, cache, sinks = normal(5, 20, 16), normal(2, 1, 5, 1, 16), 2 * normal(20).float()
    (keys, values), future = cache.float().view(2, 5, 16), torch.ones(5, 1, 5, device=DEVICE).bool()
    future[:, 0] = future[:, 0].triu(1)
    scores = (queries.float() @ keys.T / 4).masked_fill(future, -torch.inf)
    expected = (torch.cat([scores, sinks[:, None].expand(5, 20, 1)], 2).softmax(2)[..., :5] @ values).to(DTYPE)

    out = (scores.softmax(2) @ values).to(DTYPE)
    apply_sinks(out, scores.logsumexp(2) / math.log(2), sinks)
    assert_near(out, expected, 2)

    attention, five = TorchAttention(AttentionShape(20, 1, 16, None, 1 / 4, DTYPE, DTYPE), 5), np.int32([5])
    attention.plan(
        AttentionMetadata(0, five, five, np.int32([0, 1]), torch.zeros(1, dtype=torch.int32, device=DEVICE)), False
    )
    attention.run(queries, cache, out.zero_(), CacheView(sinks=sinks))
    assert_near(out, expected, 3)
