"""The engines of two replicas divide one GPU. They take all of it, so this runs on request."""

import asyncio
import os
import random
from contextlib import ExitStack, closing

import pytest
import torch

from loramux.app.common.host_arena import create_arena
from loramux.app.common.messages import PAGE_SIZE, EngineRequest, EngineSettings
from loramux.app.common.sampling_params import SamplingParams
from loramux.app.engine.client import EngineClient
from tests.support.engine.wide_llama import KV_BYTES_A_TOKEN, SHAPE
from tests.support.models.tiny import VOCAB, make_model

pytestmark = [pytest.mark.fleet, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
DEVICE = "cuda"
SHARERS = 2
CONTEXT = 1 << 17  # so long that the KV cache takes all that it is offered


async def fill(engine, settings):
    """Takes every seat, with prompts for two of the largest steps. Returns the bytes of adapters and KV cache."""
    running = asyncio.create_task(engine.run(timeout=120))
    ready, outputs, rng = await engine.ready(), asyncio.Queue(), random.Random(0)
    sampling = SamplingParams(max_new_tokens=4, temperature=1.0, top_p=0.9, logprobs=True, prompt_logprobs=True)
    for id in range(settings.max_running):
        prompt = rng.choices(range(VOCAB), k=2 * settings.max_step_tokens // settings.max_running)
        engine.submit(EngineRequest(id=id, input_ids=prompt, sampling=sampling, vocab_size=VOCAB), outputs.put_nowait)
    for _ in range(settings.max_running):
        while not (output := await outputs.get()).finish:
            pass
        assert output.finish == "length", output.failure
    running.cancel()
    return ready.adapter_memory + ready.pages * PAGE_SIZE * KV_BYTES_A_TOKEN


def test_engines_that_start_together_get_equal_parts_and_run_their_largest_steps(tmp_path):
    model = make_model(tmp_path, dtype=torch.bfloat16, max_position_embeddings=CONTEXT, **SHAPE)
    settings = EngineSettings(model_folder=str(model), device=DEVICE, dtype="bfloat16", sharers=SHARERS)

    async def fill_all(engines):
        return await asyncio.gather(*(fill(engine, settings) for engine in engines))

    with ExitStack() as stack:
        engines = []
        for _ in range(SHARERS):
            stack.callback(os.close, arena := create_arena(2 << 20))
            engines.append(stack.enter_context(closing(EngineClient(settings, arena))))
        budgets = asyncio.run(fill_all(engines))
    part = torch.cuda.get_device_properties(0).total_memory / SHARERS
    assert part / 2 < min(budgets) and max(budgets) < part
    assert max(budgets) < 1.01 * min(budgets)
