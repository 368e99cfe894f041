"""On a GPU, each family: our error against float32 PEFT is at most twice that of PEFT in bfloat16."""

import pytest
import torch
from transformers import DynamicCache

from loramux.app.messages import EngineSettings
from tests.engines import Harness
from tests.families import GEMMA, GRANITE, KINDS, TARGETS, longrope, make_family, rope
from tests.kinds import Kind, misscaled
from tests.tiny import oracle_logprobs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE, DTYPE = "cuda", "bfloat16"
SHAPE = {"hidden_size": 2048, "intermediate_size": 6144, "num_attention_heads": 16, "num_key_value_heads": 4}
WINDOW = {"sliding_window": 70}
# Those from "mistral" on make FlashInfer build more kernels: one for windows, and one for the FP8 cache.
CASES = {
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", rope("yarn", factor=4.0, original_max_position_embeddings=128)),
    "phi3": ("phi3", longrope(48, partial_rotary_factor=0.75)),
    "phi3 narrow heads": ("phi3", {"hidden_size": 1536}),
    "granite": ("granite", GRANITE),
    "glm4": ("glm4", {}),
    "mistral": ("mistral", WINDOW),
    "gemma3": ("gemma3_text", GEMMA | WINDOW | {"head_dim": 128, "query_pre_attn_scalar": 168}),
    "fp8 cache": ("llama", {}),
}
# Strong, so that a tenth of the effect stands out of rounding; but not on q and k, where that makes chaos.
STRONG = Kind({"target_modules": TARGETS, "lora_alpha": 48, "alpha_pattern": {"(q|k|qkv)_proj": 8}})
ADAPTERS = {"strong": STRONG, "dora": KINDS["dora"], "norms": KINDS["norms"]}


class RoundedCache(DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(*(x.to(torch.float8_e4m3fn).to(x.dtype) for x in (keys, values)), *args, **kwargs)


def distance(oracle, results, fp8_cache, others=None):
    """The RMS difference of the oracle's logprobs from ours or from `others`, and those logprobs."""
    if fp8_cache:
        oracle.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"past_key_values": RoundedCache()}), with_kwargs=True
        )
    expected = torch.cat([result.expected(oracle_logprobs(oracle, result.ids)) for result in results])
    found = torch.cat([result.logprobs for result in results]) if others is None else others
    return (found - expected).square().mean().sqrt().item(), expected


@pytest.mark.parametrize("case", CASES)
def test_adapters_and_base_rows_in_one_batch(tmp_path, case):
    (family, overrides), fp8 = CASES[case], case == "fp8 cache"
    with torch.device(DEVICE):
        model = make_family(tmp_path / "model", family, torch.bfloat16, **SHAPE | overrides)
    folders = {name: kind.write(model, tmp_path / name, n) for n, (name, kind) in enumerate(ADAPTERS.items())}
    place = {"model_folder": str(model), "device": DEVICE, "dtype": DTYPE, "kv_dtype": "fp8" if fp8 else "auto"}
    sizes = {"adapter_memory": 128 << 20, "kv_memory": 64 << 20, "max_running": 4, "max_step_tokens": 256}
    harness, names = Harness(EngineSettings(**place, **sizes), folders), [*folders, None]

    def wave(names, length):
        scored = {"max_new_tokens": 40, "logprobs": True, "prompt_logprobs": True, "temperature": 1.0}
        return harness.run([harness.request(Kind().prompt(model, length, n), a, **scored) for n, a in enumerate(names)])

    results = {name: [result] for name, result in zip(names, wave(names, 180), strict=True)}
    results[None] += wave([None], 50)  # alone, on the graphs that have no adapters
    failed = []
    for name in names:

        def oracle(dtype, folder=folders.get(name)):  # noqa: B008
            return Kind().oracle(model, folder, dtype, DEVICE) if folder else Kind().base(model, dtype, DEVICE)

        ours, exact = distance(oracle(torch.float32), results[name], fp8)
        theirs, _ = distance(oracle(torch.bfloat16), results[name], fp8, exact)
        print(f"{case}, {name}: {ours:.4f} against {theirs:.4f}")
        failed += [] if ours <= 2 * theirs else [name]
        if name == "strong":
            missed, _ = distance(oracle(torch.float32, misscaled(folders[name], tmp_path / "off")), results[name], fp8)
            print(f"{case}, scale off by 10%: {missed:.4f} against a bound of {2 * theirs:.4f}")
            failed += [] if missed > 2 * theirs else ["a wrong scale passes"]
    assert not failed
