"""Pushes and samples with AReaL's remote engine. Arguments: its backend, URL, two adapters, ids, a folder."""

import asyncio
import json
import sys
import time
from pathlib import Path

import httpx
from areal.api import ModelRequest, WeightUpdateMeta
from areal.api.cli_args import GenerationHyperparameters, InferenceEngineConfig, NameResolveConfig
from areal.engine.sglang_remote import RemoteSGLangEngine
from areal.engine.vllm_remote import RemotevLLMEngine
from areal.utils import name_resolve, names


def push(engine, version, adapter):
    """What its trainer does once it has saved a step."""
    name_resolve.add(names.update_weights_from_disk("test", "trial", engine.get_version()), str(time.time()))
    options = {"use_lora": True, "lora_name": "areal", "lora_keep_versions": 1, "clear_checkpoint_after_load": False}
    engine.update_weights_from_disk(WeightUpdateMeta("disk", adapter, version=version, **options)).result()
    engine.set_version(version)


async def main(engine, url, first, second, ids):
    async def sample():
        options = GenerationHyperparameters(max_new_tokens=8, lora_name="areal", ignore_eos=True)
        reply = await engine.agenerate(ModelRequest(input_ids=ids, gconfig=options))
        return reply.output_tokens, reply.output_logprobs

    await asyncio.to_thread(push, engine, 1, first)
    before = await sample()

    await asyncio.to_thread(engine.pause_generation)
    interrupted = asyncio.create_task(sample())  # it names the first version
    async with httpx.AsyncClient(base_url=url) as http:
        while not (await http.get("/status")).json()["sequences"]:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        engine.pause()
        assert (await http.post("/abort_requests")).json()["aborted"] == 1
        while (await http.get("/status")).json()["sequences"]:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    await asyncio.to_thread(push, engine, 2, second)
    await asyncio.to_thread(engine.continue_generation)
    engine.resume()
    return [before], [await interrupted, await sample()]


backend, address, *adapters, prompt, folder = sys.argv[1:]
name_resolve.reconfigure(NameResolveConfig(nfs_record_root=f"{folder}/names"))
config = InferenceEngineConfig(experiment_name="test", trial_name="trial", use_lora=True, backend=f"{backend}:d1")
remote = {"sglang": RemoteSGLangEngine, "vllm": RemotevLLMEngine}[backend](config)
remote.initialize(addr=address.removeprefix("http://"))
try:
    seen = asyncio.run(main(remote, address, *adapters, json.loads(prompt)))
finally:
    remote.destroy()
Path(folder, "seen.json").write_text(json.dumps(seen))
