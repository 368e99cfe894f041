"""Pushes and samples with SkyRL's inference client. Arguments: URL, the base's name, two adapters, ids, a folder."""

import asyncio
import json
import sys
from pathlib import Path

from skyrl.backends.skyrl_train.inference_servers.engine_utils import get_vllm_sampling_params
from skyrl.backends.skyrl_train.inference_servers.remote_inference_client import (
    SKYRL_LORA_ADAPTER_NAME,
    RemoteInferenceClient,
)
from skyrl.train.config import SamplingParams


async def main(url, base, first, second, ids):
    params = get_vllm_sampling_params(SamplingParams(max_generate_length=8))
    batch = {"prompt_token_ids": [ids, ids], "sampling_params": params, "session_ids": [1, 2], "cache_salt": "step"}
    async with RemoteInferenceClient(url, [url], 1, base, uses_lora_weight_sync=True) as client:
        assert await client.get_world_size() == (1, 1)
        await client.load_lora_adapter(SKYRL_LORA_ADAPTER_NAME, first)
        before = await client.generate(batch, SKYRL_LORA_ADAPTER_NAME)

        await client.finish_session("1")

        await client.pause_generation()
        held = asyncio.create_task(client.generate(batch, SKYRL_LORA_ADAPTER_NAME))
        await client.load_lora_adapter(SKYRL_LORA_ADAPTER_NAME, second)
        await client.reset_prefix_cache(reset_running_requests=True)
        assert not held.done()
        await client.resume_generation()
        after = await held

        tinker = {"model": SKYRL_LORA_ADAPTER_NAME, "prompt": {"chunks": [{"tokens": ids}]}, "num_samples": 2}
        tinker |= {"sampling_params": {"max_tokens": 8, "temperature": 1.0}, "include_prompt_logprobs": True}
        sampled = await client.sample({"json": tinker})
        assert len(sampled["prompt_logprobs"]) == len(ids)
        await client.unload_lora_adapter(SKYRL_LORA_ADAPTER_NAME)
    samples = [list(zip(each["response_ids"], each["response_logprobs"], strict=True)) for each in (before, after)]
    return samples[0], samples[1] + [(each["tokens"], each["logprobs"]) for each in sampled["sequences"]]


*arguments, prompt, folder = sys.argv[1:]
Path(folder, "seen.json").write_text(json.dumps(asyncio.run(main(*arguments, json.loads(prompt)))))
