"""What trainers do to a server: pauses, and large requests."""

import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from tests.support.models.tiny import VOCAB
from tests.support.server.serving import engine_paused, wait_until

KEEP = "/pause?mode=keep&clear_cache=false"
DEFAULT_MEMORY = {"LORAMUX_KV_MEMORY": "", "LORAMUX_ADAPTER_MEMORY": "", "LORAMUX_HOST_ADAPTER_MEMORY": ""}


def call(server, path, **options):
    return server.http.post(path, **options).raise_for_status().json()


def status(server):
    return server.http.get("/status").json()


def is_paused(server):
    return server.http.get("/is_paused").json()["is_paused"]


def await_sequences(server, count):
    wait_until(lambda: status(server)["sequences"] == count, describe=lambda: status(server))


@contextmanager
def pausing(server):
    """Yields threads for the requests that a pause will hold. The server is idle before, and not paused after."""
    await_sequences(server, 0)
    with ThreadPoolExecutor(24) as pool:
        try:
            yield pool
        finally:
            if server.process.poll() is None:
                server.http.post("/abort_requests")
                server.http.post("/resume")


def pause_behind(server, pool, body, pause):
    """Send a request and then a pause, while the engine can act on neither. Returns the futures of both."""
    with engine_paused(server):
        reply = pool.submit(server.generate, **body)
        await_sequences(server, body.get("n", 1))
        paused = pool.submit(call, server, pause)
        wait_until(lambda: is_paused(server))
    return reply, paused


def freeze_midway(server):
    """Pause while sequences decode. The server must have far more work than it can finish meanwhile."""

    def frozen():
        call(server, "/resume")
        call(server, KEEP)
        return status(server)["running"]

    wait_until(frozen)


def check_a_whole_batch_is_served(server, adapter, tokens):
    """One request of 512 prompts with 8 samples of each, as TRL sends it."""
    rng = random.Random(0)
    prompts = [rng.choices(range(2, VOCAB), k=rng.randint(8, 40)) for _ in range(512)]
    body = {"model": adapter, "prompt": prompts, "n": 8, "max_tokens": tokens, "temperature": 1.0, "logprobs": 0}
    body |= {"ignore_eos": True, "seed": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
    choices = call(server, "/v1/completions", json=body, timeout=600)["choices"]
    assert [choice["prompt_token_ids"] for choice in choices] == [prompt for prompt in prompts for _ in range(8)]
    assert {(len(each["token_ids"]), len(each["logprobs"]["token_logprobs"])) for each in choices} == {(tokens, tokens)}
    assert all(len({tuple(each["token_ids"]) for each in choices[at : at + 8]}) > 1 for at in range(0, 4096, 8))
    return choices
