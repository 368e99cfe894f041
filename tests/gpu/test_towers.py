"""On a GPU, images through two layers of each other tower, at its published widths."""

import pytest
import torch

from loramux.app.engine.runner import multimodal
from tests.support.engine.parity import check_parity
from tests.support.models.families import rope
from tests.support.models.gpu_shapes import TOWER_SHAPES
from tests.support.models.images import data_url, pictures_for, saved
from tests.support.models.tiny import BOS, oracle_logprobs
from tests.support.models.towers import Seeing, TowerHarness, make_tower_model, tower_kinds
from tests.support.server.serving import serve

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
TEXT = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "head_dim": 128}
GEMMA = TEXT | {"head_dim": 256, "num_key_value_heads": 4, "sliding_window": 48}
GEMMA4 = GEMMA | {"global_head_dim": 512, "rms_norm_eps": 1e-6, "final_logit_softcapping": 30.0}
CASES = {  # the text model's shape, and the operations of a step's piece
    "gemma3": (GEMMA | {"query_pre_attn_scalar": 256}, 3e9),
    "qwen2_5_vl": (TEXT | rope("default", mrope_section=[16, 24, 24]), 3e9),
    "qwen3_vl": (TEXT | rope("default", mrope_section=[24, 20, 20]), 2e13),
    "gemma4 31B": (GEMMA4, 2e13),
    "gemma4 12B": (GEMMA4 | {"sliding_window": 80}, 2e13),
    "ministral": (TEXT, 2e13),
}


@pytest.mark.parametrize("name", CASES)
def test_images_with_adapters_and_base_rows_in_one_batch(tmp_path, monkeypatch, name):
    (text, flops), kinds = CASES[name], tower_kinds(name)
    monkeypatch.setitem(multimodal.STEP_FLOPS, DEVICE, flops)
    with torch.device(DEVICE):
        model = make_tower_model(tmp_path / "model", name, torch.bfloat16, TOWER_SHAPES[name], **text)
    weak = {r"qkv|[qk]_proj(\.linear)?": 8}  # where strength makes chaos
    strong = Seeing(kinds.pop("plain").config | {"lora_alpha": 48, "alpha_pattern": weak})
    check_parity(name, model, strong, kinds, DEVICE, Seeing, 60, TowerHarness, kv_memory=256 << 20)


def test_gemma_3_over_http(tmp_path):
    """A server warms the tower and sets its memory aside. The adapter changes only the tower."""
    with torch.device(DEVICE):
        model = make_tower_model(
            tmp_path / "model", "gemma3", torch.bfloat16, TOWER_SHAPES["gemma3"], **CASES["gemma3"][0]
        )
    kind, side = tower_kinds("gemma3")["tower only"], TOWER_SHAPES["gemma3"]["image_size"] // 6
    content = [{"type": "image_url", "image_url": {"url": data_url(saved(x))}} for x in pictures_for([BOS], side)]
    body = {"messages": [{"role": "user", "content": [*content, {"type": "text", "text": "Which is brightest?"}]}]}
    sizes = "--max-running", 4, "--max-step-tokens", 256, "--kv-memory", "256MiB"
    with serve(model, "--device", DEVICE, "--dtype", "bfloat16", *sizes) as server:
        server.add("a", folder := kind.write(model, tmp_path / "a"))
        reply = server.generate(**body, adapter_id="a", max_new_tokens=1, prompt_logprobs=True)
        ids = server.http.post("/tokenize", json=body | {"model": "a"}).json()["tokens"]

    def logprobs(oracle):
        return oracle_logprobs(oracle, ids)[range(len(ids) - 1), ids[1:]]

    exact, theirs = (logprobs(kind.oracle(model, folder, dtype, DEVICE)) for dtype in (torch.float32, torch.bfloat16))
    base, bound = logprobs(kind.base(model, torch.float32, DEVICE)), 2 * (theirs - exact).norm()
    error = (torch.tensor(reply["prompt_logprobs"][1:]) - exact).norm()
    print(f"{error:.3f} against a bound of {bound:.3f}, and {(base - exact).norm():.3f} for the base")
    assert error <= bound < (base - exact).norm()
