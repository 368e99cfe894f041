"""On a GPU, with graphs: right and wrong guesses stay within twice the error of PEFT in bfloat16."""

import pytest
import torch
from msgspec.structs import replace

from loramux.app.common.messages import EngineSettings, OpenMemory
from tests.support.adapters.kinds import Kind, misscaled
from tests.support.engine.constraints import allowed, grammar
from tests.support.engine.harness import Harness
from tests.support.engine.parity import distance
from tests.support.engine.speculation import FEW, LETTERS, guess_at_any_cost, spell
from tests.support.models.families import make_family
from tests.support.models.gpu_shapes import DENSE_SHAPE, HYBRID_DENSE, STRONG_DENSE, STRONG_HYBRID
from tests.support.models.hybrids import TARGETS, make_hybrid
from tests.support.models.tiny import VOCAB, oracle_logprobs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
PATTERN = r"([ab]{3}c)+"
KINDS_OF_REQUEST = [{}, {"temperature": 0.6}, {"temperature": 0.8, "frequency_penalty": 0.2}]
NEAR_TIE = 0.25  # in logprob: rounding may put either token first


def common_gaps(result, other):
    """Two texts part for good at a near tie, so only the logprobs of their common start compare."""
    same = (torch.tensor(result.tokens) == torch.tensor(other.tokens)).cumprod(0).bool()
    return (result.logprobs - other.logprobs)[same]


@pytest.mark.parametrize("recurrent", [False, True])
def test_guesses_beside_prompts_and_base_rows(tmp_path, monkeypatch, recurrent):
    guess_at_any_cost(monkeypatch)
    with torch.device(DEVICE):
        if recurrent:
            model = make_hybrid(tmp_path / "model", False, torch.bfloat16, **HYBRID_DENSE)
        else:
            model = make_family(tmp_path / "model", "llama", torch.bfloat16, **DENSE_SHAPE)
    strong = Kind(STRONG_HYBRID | {"target_modules": TARGETS}) if recurrent else STRONG_DENSE
    folder = strong.write(model, tmp_path / "strong")

    def run(speculate):
        """Requests come while others decode, so guesses run in whole graphs and in those cut at attention."""
        place = {"model_folder": str(model), "device": DEVICE, "dtype": "bfloat16", "speculate": speculate}
        sizes = {"adapter_memory": 64 << 20, "kv_memory": 256 << 20, "max_running": 48, "max_step_tokens": 192}
        harness = Harness(EngineSettings(**place, **sizes), {"strong": folder}, overlap=True)
        harness.engine.handle(OpenMemory(0))

        def request(n):
            own = {"logit_bias": FEW, "logprobs": True, "seed": n, "max_new_tokens": 60} | KINDS_OF_REQUEST[n % 3]
            ids, guide = Kind().prompt(model, 20 + 9 * n, n) + spell(12, n), grammar(model, PATTERN)
            plain = harness.request(ids, "strong" if n % 2 else None, grammar=guide if n in (4, 7) else None, **own)
            return replace(plain, memory=0 if n % 3 else None, prediction=spell(20, n) if n % 5 == 1 else [])

        results = []
        for n in range(12):
            results.append(harness.submit(request(n)))
            for _ in range(3):
                harness.step()
        harness.run()
        harness.engine.structured_output.worker.close()
        return results, harness.load

    (plain, plain_load), (results, load) = run(0), run(5)
    accepted = sum(result.accepted_tokens for result in results)
    print(f"{accepted} of {load.draft_tokens} guesses were right, in {load.steps} steps against {plain_load.steps}")
    failed = [] if 50 < accepted < load.draft_tokens - 50 else ["too few right or wrong guesses"]
    for result in results[4], results[7]:
        assert allowed(PATTERN, result.tokens, VOCAB)[range(60), result.tokens].all()

    for name, first in ("base", 0), ("strong", 1):

        def oracle(dtype, folder=folder if first else None):
            return Kind().oracle(model, folder, dtype, DEVICE) if folder else Kind().base(model, dtype, DEVICE)

        own, exact_oracle = results[first::2], oracle(torch.float32)
        ours, exact = distance(exact_oracle, own, False)
        theirs, _ = distance(oracle(torch.bfloat16), own, False, exact)
        gaps = torch.cat(list(map(common_gaps, own, plain[first::2])))
        apart = gaps.square().mean().sqrt().item()
        print(f"{name}: {ours:.4f} against {theirs:.4f}, and {apart:.4f} from plain decoding over {len(gaps)} tokens")
        failed += [] if max(ours, apart) <= 2 * theirs and len(gaps) >= 90 else [name]
        for result in own:
            if not result.request.sampling.temperature:
                rows = oracle_logprobs(exact_oracle, result.ids)[-61:-1]
                behind = rows[:, LETTERS].amax(1) - rows[range(60), result.tokens]
                failed += [] if behind.max() < NEAR_TIE else [f"{name} is not greedy, by {behind.max():.3f}"]
        if first:
            missed, _ = distance(oracle(torch.float32, misscaled(folder, tmp_path / "off")), own, False)
            print(f"scale off by 10%: {missed:.4f} against a bound of {2 * theirs:.4f}")
            failed += [] if missed > 2 * theirs else ["a wrong scale passes"]
    assert not failed
