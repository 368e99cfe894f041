"""On a GPU, `--deterministic` gives a request the same bits in any batch, within the bound of the parity tests.

When one of these fails, `tests/kernels/test_batch_invariant.py` tells which operation is at fault.
"""

import pytest
import torch

from loramux.app.common.messages import EngineSettings
from tests.support.adapters.kinds import misscaled
from tests.support.engine.batches import NEIGHBOURS, Batches
from tests.support.engine.harness import Harness
from tests.support.engine.wide_llama import KV_BYTES_A_TOKEN, RANKS, errors, rms
from tests.support.models.experts import EVERYTHING, make_moe
from tests.support.models.families import GEMMA, KINDS, make_family
from tests.support.models.gpu_shapes import DENSE_SHAPE, WINDOW

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
BATCHES, FEW_BATCHES, LENGTH = 200, 24, 300
SIZES = [0, 1, 3, 7, 14, 30, 62, 62, 120, 200]


def check(batches, count, sizes):
    differences = batches.differences(count, sizes)
    print(f"{count} batches, {dict(batches.seen)}: {len(differences)} differences {differences[:20]}")
    assert not differences and batches.scores_its_reply_alike()
    assert min(batches.seen[what] for what in ("cached", "chunked", "preempted")) > 0


def test_a_request_in_many_batches(base, tmp_path):
    kinds = {"strong": RANKS["rank 16"]} | {name: kind for name, kind in NEIGHBOURS.items() if name != "plain"}
    folders = {name: kind.write(base.folder, tmp_path / name) for name, kind in kinds.items()}
    sizes = {"max_running": 256, "kv_memory": 32768 * KV_BYTES_A_TOKEN}
    harness = base.serve(folders, deterministic=True, float32_head=not base.quantize, **sizes)
    batches = Batches(harness, base.folder, kinds, LENGTH)
    kind, results = kinds["strong"], [batches.alone["strong"]]
    ours, theirs = errors(base, kind, folders["strong"], results)
    wrong = base.expected(kind, misscaled(folders["strong"], tmp_path / "wrong"), torch.float32, results)
    missed = rms([results[0].logprobs], wrong)
    print(f"{base.quantize}: {ours:.4f} against {theirs:.4f}; scale off by 10%: {missed:.4f}")
    check(batches, BATCHES if base.quantize else FEW_BATCHES, SIZES)
    assert ours <= 2 * theirs < missed


@pytest.mark.parametrize("case", ["windows, an FP8 cache and INT8", "experts in FP8"])
def test_other_layers(tmp_path, case):
    with torch.device(DEVICE):
        if case == "experts in FP8":
            shape = DENSE_SHAPE | {"moe_intermediate_size": 768, "head_dim": 128}
            model, settings = (
                make_moe(tmp_path / "model", "qwen3_moe", torch.bfloat16, **shape),
                {"quantize": "fp8"},
            )
            kinds = {"everything": EVERYTHING}
        else:
            shape = DENSE_SHAPE | GEMMA | WINDOW | {"head_dim": 128}
            model = make_family(tmp_path / "model", "gemma3_text", torch.bfloat16, **shape)
            kinds, settings = {name: KINDS[name] for name in ("dora", "norms")}, {"quantize": "int8", "kv_dtype": "fp8"}
    folders = {name: kind.write(model, tmp_path / name) for name, kind in kinds.items()}
    sizes = {"adapter_memory": 256 << 20, "kv_memory": 64 << 20, "max_running": 40, "max_step_tokens": 512}
    place = {"model_folder": str(model), "device": DEVICE, "dtype": "bfloat16", "deterministic": True}
    harness = Harness(EngineSettings(**place, **sizes, **settings), folders)
    check(Batches(harness, model, kinds, LENGTH), FEW_BATCHES, SIZES[:6])
