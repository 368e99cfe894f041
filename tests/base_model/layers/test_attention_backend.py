"""The workspace that attention backends share."""

import torch

from loramux.base_model.layers import attention_backend
from loramux.base_model.layers.attention_backend import AttentionResources
from loramux.kernels.attention.metadata import AttentionShape
from loramux.kernels.platform import Platform


def test_the_workspace_is_shared_and_grows_only_for_the_splits_of_flash_attention_2(monkeypatch):
    def size(platform, heads):
        monkeypatch.setattr(attention_backend.Platform, "of", lambda _: platform)
        resources = AttentionResources(torch.empty(0, device="meta"), 16, 1024, 64)
        own = resources.workspace(AttentionShape(heads, 8, 128, None, 1.0, torch.bfloat16, torch.bfloat16))
        assert resources.workspace() is own
        return len(own)

    l4, a100, h100 = Platform("", (8, 9), 58), Platform("", (8, 0), 108), Platform("", (9, 0), 132)
    assert size(l4, 32) == size(h100, 128) == 96 << 20
    outputs_and_totals = 128 * (2 * 108 // 8) * 128 * (128 + 1) * 4  # as FlashInfer's planner takes them
    assert outputs_and_totals < size(a100, 128) < 1.05 * outputs_and_totals
