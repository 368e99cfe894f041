"""On a GPU: a trainer's whole batch with default flags, and pauses among overlapped steps and graphs."""

import pytest
import torch

from loramux.app.common.messages import EngineSettings
from tests.support.engine.harness import Harness
from tests.support.engine.pauses import run_with_pauses
from tests.support.engine.speculation import spell
from tests.support.engine.wide_llama import SHAPE
from tests.support.models.tiny import load_oracle, make_adapter, make_model, oracle_logprobs
from tests.support.server.serving import serve
from tests.support.server.trainers import DEFAULT_MEMORY, check_a_whole_batch_is_served

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("trainers")
    model = make_model(root / "model", dtype=torch.bfloat16, **SHAPE)
    return model, make_adapter(model, root / "a")


@pytest.mark.fleet  # with default flags, the server takes all of the GPU
def test_512_prompts_with_8_samples_each(folders):
    model, adapter = folders
    with serve(model, "--adapter", f"a={adapter}", env=DEFAULT_MEMORY | {"LORAMUX_DEVICE": DEVICE}) as server:
        check_a_whole_batch_is_served(server, "a", tokens=128)


def test_pauses_and_resets_keep_the_error_of_an_undisturbed_run(folders):
    model, adapter = folders
    sizes = {"adapter_memory": 64 << 20, "kv_memory": 64 << 20, "max_running": 16, "max_step_tokens": 192}
    harness = Harness(EngineSettings(model_folder=str(model), device=DEVICE, dtype="bfloat16", **sizes), {"a": adapter})
    oracle = load_oracle(model, adapter).to(DEVICE)

    def requests():
        options = {"max_new_tokens": 60, "temperature": 1.0, "logprobs": True}
        return [harness.request(spell(20 + 9 * n, n), "a", seed=n, **options) for n in range(8)]

    def error(results):
        gaps = [each.logprobs - each.expected(oracle_logprobs(oracle, each.ids)) for each in results]
        return torch.cat(gaps).square().mean().sqrt()

    assert error(run_with_pauses(harness, requests())) < 2 * error(harness.run(requests()))
