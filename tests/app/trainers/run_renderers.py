"""Samples with `renderers`, as prime-rl does. Arguments: URL, the adapter's name, the model's folder, a folder."""

import asyncio
import json
import sys
from pathlib import Path

from openai import AsyncOpenAI
from renderers import create_renderer
from renderers.client import generate
from transformers import AutoTokenizer

PRIME_RL = {"temperature": 1.0, "top_p": 1.0, "top_k": -1, "min_p": 0.0, "return_token_ids": True, "max_tokens": 8}


async def main(url, name, model):
    async with AsyncOpenAI(base_url=f"{url}/v1", api_key="EMPTY", max_retries=0) as client:
        renderer, chat = create_renderer(AutoTokenizer.from_pretrained(model)), [{"role": "user", "content": "Hi"}]
        reply = await generate(
            client=client, renderer=renderer, messages=chat, model=name, sampling_params=PRIME_RL, cache_salt="3"
        )
    return reply["prompt_ids"], reply["completion_ids"], reply["completion_logprobs"]


*arguments, folder = sys.argv[1:]
Path(folder, "seen.json").write_text(json.dumps(asyncio.run(main(*arguments))))
