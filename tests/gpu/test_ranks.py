"""On one GPU, a rank that is alone in its group: NCCL in CUDA graphs, and adapters cut on their way to the device."""

from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch import distributed

from loramux.app.common.messages import EngineSettings
from loramux.app.engine.core import EngineCore
from loramux.app.engine.distributed.data_parallel import make_runner
from loramux.app.engine.distributed.tensor_parallel import join_ranks
from loramux.base_model.distributed.parallel_config import ParallelConfig
from tests.support.engine.harness import Harness
from tests.support.engine.parity import check_parity
from tests.support.models.experts import ATTENTION, ROUTERS, STACKS, Eager, make_moe, stacked
from tests.support.models.gpu_shapes import MOE_SHAPE, QWEN_MODEL, STRONG_MOE

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    join_ranks(EngineSettings(model_folder="", device=DEVICE), 0, str(tmp_path_factory.mktemp("group")))
    host = torch.zeros(128 << 20, dtype=torch.uint8)
    yield SimpleNamespace(host=host, engine=lambda own, overlap: EngineCore(own, host, overlap, make_runner(own, host)))
    distributed.destroy_process_group()


@pytest.mark.parametrize("flags", [(), ("expert_parallel", "data_parallel_attention")], ids=["tensor", "both"])
def test_a_rank_alone(tmp_path, monkeypatch, alone, flags):
    monkeypatch.setattr(ParallelConfig, "_check_flag", lambda *_: None)  # which wants several ranks
    with torch.device(DEVICE):
        model = make_moe(tmp_path / "model", "qwen3_moe", torch.bfloat16, **MOE_SHAPE | QWEN_MODEL)
    strong = Eager(stacked(*STACKS, *ROUTERS, target_modules=ATTENTION, **STRONG_MOE))
    start = partial(Harness, ranks=alone)
    check_parity(f"a rank with {flags}", model, strong, {}, DEVICE, Eager, 400, start, **dict.fromkeys(flags, True))
