"""Weighted mixes, against PEFT with all of the mix's adapters active at once."""

import pytest
import torch

from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.lora.adapter import AdapterRejected
from loramux.lora.mix import mix_adapters
from loramux.lora.peft.saved import open_adapter
from tests.support.adapters.kinds import KINDS
from tests.support.engine.scored_runs import TOLERANCE
from tests.support.engine.top_logprobs import SCORING, error, start
from tests.support.models.tiny import load_oracle, oracle_logprobs

MIXES = [
    {"rank_7": 0.5},
    {"rank_7": 0.0},
    {"rank_7": 0.7, "patterns": -0.4, "only_k": 1.5},
    {"bfloat16": 1.0, "lora_bias": 0.3, "head": 2.0, "embedding": 0.0},
    {"embedding": 0.6, "ends_tied": -1.2, "lora_bias": -1.0},
]


@pytest.fixture(scope="module")
def mix(model_folder, tmp_path_factory):
    root, checkpoint = tmp_path_factory.mktemp("mix"), Checkpoint(model_folder)

    def make(weights, max_rank=1024):
        for name in weights:
            if not (root / name).exists():
                KINDS[name].write(model_folder, root / name, seed=len(name))
        parts = [(open_adapter(root / name, checkpoint, max_rank), weight) for name, weight in weights.items()]
        return mix_adapters(parts, checkpoint, max_rank)

    make.root = root
    return make


def weighted_oracle(model_folder, root, weights):
    model = load_oracle(model_folder, root / next(iter(weights)))
    for name in weights:
        model.load_adapter(root / name, f"mix-{name}")
    model.base_model.set_adapter([f"mix-{name}" for name in weights])
    for module in model.modules():
        for name, weight in weights.items():
            if hasattr(module, "set_scale"):
                module.set_scale(f"mix-{name}", weight)
    return model.eval()


def test_mixes_match_peft(model_folder, mix):
    harness = start(model_folder, {str(n): mix(weights) for n, weights in enumerate(MIXES)})
    ids = KINDS["plain"].prompt(model_folder)
    results = harness.run([harness.request(ids, str(n), **SCORING) for n in range(len(MIXES))])
    for weights, result in zip(MIXES, results, strict=True):
        oracle = weighted_oracle(model_folder, mix.root, weights)
        assert error(result, oracle_logprobs(oracle, result.ids)) < TOLERANCE
        oracle = weighted_oracle(model_folder, mix.root, {name: 1.1 * w or 0.1 for name, w in weights.items()})
        assert error(result, oracle_logprobs(oracle, result.ids)) > 5 * TOLERANCE


@pytest.mark.parametrize(
    ("name", "cause"),
    [("dora", "DoRA"), ("alora", "aLoRA"), ("saved_norms", "norms"), ("tokens", "tokens"), ("padding_cut", "tokens")],
)
def test_kinds_that_cannot_be_summed(mix, name, cause):
    with pytest.raises(AdapterRejected, match=f"Adapter 2 of the mix uses .*{cause}.*by itself"):
        mix({"rank_7": 0.5, name: 0.5})


def test_limits(mix):
    assert len(mix({"rank_7": 1, "only_k": 1}, max_rank=15).updates[0].pairs[1].a) == 15
    with pytest.raises(AdapterRejected, match=r"add up to 15 on .*k_proj"):
        mix({"rank_7": 1, "only_k": 1}, max_rank=14)
    for weight in (1e30, float("nan")):
        with pytest.raises(AdapterRejected, match="smaller weight"):
            mix({"rank_7": weight})
    pair = mix({"rank_7": 1e7, "only_k": 1}).updates[0].pairs[1]
    assert pair.a.to(torch.float16).isfinite().all()
