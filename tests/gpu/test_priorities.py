"""On a GPU, sequences that sit out steps or are displaced by sooner ones keep the bound against PEFT."""

import pytest
import torch

from tests.support.engine.parity import check_parity
from tests.support.engine.priorities import Interrupting
from tests.support.models.families import KINDS, make_family
from tests.support.models.gpu_shapes import DENSE_SHAPE, STRONG_DENSE

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"


def test_interrupted_sequences_go_on_through_graphs_and_overlapped_steps(tmp_path):
    with torch.device(DEVICE):
        model = make_family(tmp_path / "model", "llama", torch.bfloat16, **DENSE_SHAPE)
    others = {"dora": KINDS["dora"], "norms": KINDS["norms"]}
    check_parity("priorities", model, STRONG_DENSE, others, DEVICE, start=Interrupting, max_running=3)
