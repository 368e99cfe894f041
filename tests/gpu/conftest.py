"""Fixtures of the tests that need a GPU."""

import shutil

import pytest
import torch

from tests.support.engine.wide_llama import DEVICE, SHAPE, Base
from tests.support.models.quantized import write_dequantized
from tests.support.models.tiny import make_model


@pytest.fixture(scope="module", params=[None, "fp8"])
def base(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("wide")
    with torch.device(DEVICE):
        folder = make_model(
            root / "model", dtype=torch.bfloat16, attention_bias=True, max_position_embeddings=1024, **SHAPE
        )
    yield Base(folder, write_dequantized(folder, root / "oracle", DEVICE) if request.param else folder, request.param)
    shutil.rmtree(root)
