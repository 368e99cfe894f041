"""The bound for a GPU, for heads: our scores' error against float32 PEFT is at most twice that of PEFT in bfloat16."""

import torch

from loramux.app.common.messages import EngineSettings, Pooling
from tests.support.adapters.heads import load_classifier, logits_of, make_classifier
from tests.support.adapters.kinds import Kind, misscaled
from tests.support.engine.harness import Harness
from tests.support.engine.parity import SIZES

HEADS = {"texts": ("SEQ_CLS", 16), "reward": ("SEQ_CLS", 1), "tokens": ("TOKEN_CLS", 2)}
STRONG = {"lora_alpha": 48, "alpha_pattern": {"(q|k)_proj": 8}}  # so that a tenth of the effect stands out
TOKENS = 5, 6


def check_score_parity(model, device, prompts=32, **settings):
    """Each head and a writer's logits, while that writer decodes: from cut prompts, and then from cached ones.

    Returns the two waves' results. As a control, a classifier whose scale is 10% off must miss the bound.
    """
    folders = {name: model.parent / name for name in (*HEADS, "writer")}
    for seed, (name, (task, labels)) in enumerate(HEADS.items()):
        make_classifier(model, folders[name], task, labels, seed, **STRONG)
    Kind().write(model, folders["writer"])
    place = {"model_folder": str(model), "device": device, "dtype": "bfloat16"}
    harness = Harness(EngineSettings(**place | SIZES | {"max_running": 16} | settings), folders)
    harness.engine.executor.warm()

    def request(name, n):
        end = len(ids := Kind().prompt(model, 20 + 5 * n, n))
        asked = Pooling(0 if name == "tokens" else end - 1, end, name != "writer", TOKENS * (name == "writer"))
        return harness.request(ids, name, pooling=asked)

    def wave():
        writing = harness.submit(harness.request([5, 6], "writer", max_new_tokens=40))
        results = harness.run([request(name, n) for n in range(prompts) for name in folders])
        assert len(writing.tokens) == 40
        return results

    def expected(name, folder, dtype, results):
        if name == "writer":
            oracle = Kind().oracle(model, folder, dtype, device)
            return torch.cat([logits_of(oracle, each.ids)[-1, list(TOKENS)] for each in results])
        oracle = load_classifier(model, folder, *HEADS[name], dtype, device)
        return torch.cat([logits_of(oracle, each.ids).flatten() for each in results])

    def error(values, exact):
        return (values - exact).square().mean().sqrt().item()

    first, again = wave(), wave()
    assert any(result.cached_tokens for result in again)
    for name, folder in folders.items():
        own = [result for result in first + again if result.request.adapter.key == name]
        found, exact = torch.cat([each.embedding for each in own]), expected(name, folder, torch.float32, own)
        ours, theirs = error(found, exact), error(expected(name, folder, torch.bfloat16, own), exact)
        print(f"{name}: {ours:.4f} against {theirs:.4f}")
        assert ours <= 2 * theirs
        if name == "texts":
            off = expected(name, misscaled(folder, model.parent / "off"), torch.float32, own)
            assert error(found, off) > 2 * theirs, "A wrong scale passes."
    return first, again
