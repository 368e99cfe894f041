"""On a GPU, models that transformers runs: our error against float32 PEFT is at most twice that of PEFT in bfloat16."""

import pytest
import torch

from loramux.app.common.messages import EngineSettings
from tests.support.adapters.kinds import Kind
from tests.support.engine.harness import Harness
from tests.support.engine.parity import check_parity
from tests.support.models.causal_types import CAPPED, make_type
from tests.support.models.families import KINDS, rope
from tests.support.models.gpu_shapes import DENSE_SHAPE, STRONG_DENSE, STRONG_MOE, WINDOW

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
SHAPE = DENSE_SHAPE | {"num_hidden_layers": 2, "max_position_embeddings": 512}
CASES = {
    "llama": ("llama", {"head_dim": 128}),
    "gemma2": ("gemma2", CAPPED | WINDOW | {"head_dim": 128, "query_pre_attn_scalar": 128}),
    "narrow heads": ("olmo2", {"hidden_size": 1536}),
    "fp8 cache": ("smollm3", {}),
    "experts": ("olmoe", {"intermediate_size": 768, "num_experts": 16, "num_experts_per_tok": 8}),
    "no graphs": ("llama", {"head_dim": 128} | rope("dynamic", factor=2.0)),
}


@pytest.mark.parametrize("case", CASES)
def test_adapters_and_base_rows_in_one_batch(tmp_path, case):
    model_type, overrides = CASES[case]
    with torch.device(DEVICE):
        model = make_type(tmp_path / "model", model_type, torch.bfloat16, **SHAPE | overrides)

    def start(settings: EngineSettings, adapters):
        harness = Harness(settings, adapters)
        assert harness.engine.runner.decoder.capturable == (case != "no graphs")
        return harness

    strong, others = STRONG_DENSE, {"dora": KINDS["dora"]}
    if case == "experts":
        strong, others = Kind({"target_modules": "all-linear"} | STRONG_MOE), {}
    settings = {"model_impl": "transformers", "kv_dtype": "fp8" if case == "fp8 cache" else "auto"}
    check_parity(case, model, strong, others, DEVICE, start=start, **settings)
