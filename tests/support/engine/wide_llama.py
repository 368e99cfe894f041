"""On a GPU, two layers of an 8B Llama's width, and how far their logprobs lie from PEFT's."""

from typing import NamedTuple

import torch

from loramux.app.common.messages import EngineSettings
from tests.support.adapters.kinds import Kind
from tests.support.engine.harness import Harness
from tests.support.models.quantized import round_activations
from tests.support.models.tiny import oracle_logprobs

DEVICE = "cuda"
SHAPE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
KV_BYTES_A_TOKEN = 2 * 2 * SHAPE["hidden_size"] // 4 * 2
# Strong, so that a tenth of the effect stands out of FP8's rounding; but not on q and k, where that makes chaos.
RANKS = {f"rank {r}": Kind({"r": r, "lora_alpha": 6 * r, "alpha_pattern": {"(q|k)_proj": r}}) for r in (1, 7, 16, 64)}
SCORED = {"logprobs": True, "temperature": 1.0}


class Base(NamedTuple):
    folder: object
    oracle_folder: object
    quantize: str | None

    def serve(self, adapters, **settings):
        sizes = {"adapter_memory": 512 << 20, "kv_memory": 8192 * KV_BYTES_A_TOKEN, "max_running": 16} | settings
        place = {"model_folder": str(self.folder), "device": DEVICE, "dtype": "bfloat16", "quantize": self.quantize}
        patient = {"max_queue_wait": 1e9}  # a kernel may compile for minutes while requests wait
        return Harness(EngineSettings(**place, max_step_tokens=2560, **patient | sizes), adapters)

    def expected(self, kind, folder, dtype, results):
        oracle = (
            kind.oracle(self.oracle_folder, folder, dtype, DEVICE)
            if folder
            else kind.base(self.oracle_folder, dtype, DEVICE)
        )
        oracle = round_activations(oracle) if self.quantize else oracle
        return [result.expected(oracle_logprobs(oracle, result.ids)) for result in results]


def rms(found, expected):
    return (torch.cat(found) - torch.cat(expected)).square().mean().sqrt().item()


def errors(base, kind, folder, results):
    """Ours, and that of PEFT in bfloat16."""
    exact = base.expected(kind, folder, torch.float32, results)
    ours, theirs = (
        rms([r.logprobs for r in results], exact),
        rms(base.expected(kind, folder, torch.bfloat16, results), exact),
    )
    return ours, theirs
