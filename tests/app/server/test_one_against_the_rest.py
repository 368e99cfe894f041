"""Large requests beside small ones, on a server with four seats and little patience."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import psutil
import pytest
from safetensors.torch import load_file, save_file

from tests.support.models.tiny import load_oracle, make_adapter, make_model, oracle_logprobs
from tests.support.server.overload import request
from tests.support.server.serving import ADMIN_KEY, engine_paused, scrape, serve, wait_until

pytestmark = pytest.mark.soak

SEATS, WAIT, MIB = 4, 3, 1 << 20
OTHER = {"Authorization": "Bearer the-other-tenants-key"}
ENDLESS = {"prompt": "x", "adapter_id": "shared-a", "max_new_tokens": 4000, "ignore_eos": True, "stream": True}
ONE_TOKEN = {"prompt": "y", "adapter_id": "shared-a", "max_new_tokens": 1}
PROMPT = [2 + n * n % 251 for n in range(2000)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return make_model(tmp_path_factory.mktemp("turns") / "model", max_position_embeddings=4096)


@pytest.fixture(scope="module")
def server(model):
    tenants = (f'[{name}]\nkey = "the-{name}-tenants-key"\nprefixes = ["shared-"]' for name in ("other", "slow"))
    (keys := model.parent / "keys.toml").write_text("\n".join(tenants))
    adapter = make_adapter(model, model.parent / "shared")
    flags = "--max-running", SEATS, "--max-queue-wait", WAIT, "--keys", keys, f"--adapter=shared-a={adapter}"
    with serve(model, *flags, "--max-body-bytes", "4MiB", "--max-buffered-bytes", "16MiB") as server:
        yield server


def status(server):
    return server.http.get("/status").json()


@contextmanager
def running(server, *bodies):
    """Streams that have begun, and that are cancelled at the end."""
    with ExitStack() as stack:
        for body in bodies:
            assert stack.enter_context(server.http.stream("POST", "/generate", json=body)).is_success
        yield
    wait_until(lambda: not status(server)["sequences"])


@contextmanager
def growth(process):
    """Yields a function that gives how far the process's memory has been above its start, in MiB."""
    sizes, done = [process.memory_info().rss], threading.Event()

    def watch():
        while not done.wait(0.01):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield lambda: (max(sizes) - sizes[0]) / MIB
    finally:
        done.set()


def test_a_trainers_batch_outlasts_the_queues_timeout_and_lets_others_in(server, model):
    prompts = [[2 + n % 250, 2 + n // 250, 7] for n in range(512)]
    body = {"model": "shared-a", "prompt": prompts, "n": 8, "max_tokens": 1, "temperature": 0, "return_token_ids": True}
    with ThreadPoolExecutor(1) as pool:
        batch = pool.submit(server.http.post, "/v1/completions", json=body)
        wait_until(lambda: status(server)["running"] or scrape(server)("loramux_generated_tokens_total"))
        with engine_paused(server):
            time.sleep(WAIT)
        server.generate(**ONE_TOKEN)
        assert server.http.post("/generate", json=ONE_TOKEN, headers=OTHER).is_success
        assert not batch.done()
    choices = batch.result().raise_for_status().json()["choices"]
    assert [choice["prompt_token_ids"] for choice in choices] == [prompt for prompt in prompts for _ in range(8)]
    oracle = load_oracle(model, model.parent / "shared")
    for choice in choices[::97]:
        assert choice["token_ids"] == [oracle_logprobs(oracle, choice["prompt_token_ids"])[-1].argmax()]


@pytest.mark.parametrize(
    ("holders", "headers"),
    [([ENDLESS] * SEATS, OTHER), ([ENDLESS | {"n": 64}], OTHER), ([ENDLESS | {"n": 64}], {})],
    ids=["many requests against another tenant", "one against another tenant", "one against its own tenant"],
)
def test_whoever_holds_every_seat_gives_one_up(server, holders, headers):
    with running(server, *holders):
        wait_until(lambda: status(server)["running"] == SEATS)
        before = scrape(server)("loramux_preemptions_total"), status(server)["sequences"]
        assert server.http.post("/generate", json=ONE_TOKEN, headers=headers).is_success
        assert (scrape(server)("loramux_preemptions_total"), status(server)["sequences"]) == (before[0] + 1, before[1])


def test_a_request_that_never_begins_still_times_out(server):
    with running(server, *[ENDLESS] * SEATS), ThreadPoolExecutor(1) as pool:
        reply = pool.submit(server.http.post, "/generate", json=ONE_TOKEN | {"n": 3})
        wait_until(lambda: status(server)["waiting"] == 3)
        with engine_paused(server):
            time.sleep(WAIT)
        assert (reply.result().status_code, reply.result().json()["code"]) == (429, "queue_timeout")


def test_a_prompt_is_computed_and_scored_once_for_all_its_choices(server, model):
    body = {"input_ids": PROMPT, "max_new_tokens": 2, "prompt_logprobs": True, "temperature": 1, "seed": 5, "n": 12}
    first, *others = server.generate(**body)
    expected = oracle_logprobs(load_oracle(model), PROMPT)[range(len(PROMPT) - 1), PROMPT[1:]]
    assert first["prompt_logprobs"][1:] == pytest.approx(expected.tolist(), abs=1e-3)
    for other in others:
        assert other["prompt_logprobs"] == first["prompt_logprobs"]
        assert other["usage"]["cached_tokens"] >= len(PROMPT) - 16
    assert others[2]["output_ids"] == server.generate(**body | {"n": 1, "seed": 8})["output_ids"]


SCORED = {"prompt": PROMPT, "n": 64, "max_tokens": 1}
REPEATED = {
    "native": (
        "/generate",
        {"input_ids": PROMPT, "n": 64, "max_new_tokens": 1, "prompt_logprobs": True, "top_logprobs": 20},
    ),
    "vLLM": ("/v1/completions", SCORED | {"prompt_logprobs": 20}),
    "echo": ("/v1/completions", SCORED | {"echo": True, "logprobs": 20, "stream": True}),
    "SGLang": (
        "/generate",
        {"input_ids": PROMPT, "sampling_params": {"n": 64, "max_new_tokens": 1}, "return_logprob": True}
        | {"logprob_start_len": 0, "top_logprobs_num": 20},
    ),
}


@pytest.mark.parametrize("protocol", REPEATED)
def test_scores_that_a_reply_repeats_are_held_once(server, protocol):
    route, body = REPEATED[protocol]
    with growth(psutil.Process(server.process.pid)) as grown, server.http.stream("POST", route, json=body) as reply:
        size = sum(map(len, reply.raise_for_status().iter_raw())) / MIB
        assert size > 40 and grown() < size / 2


def test_a_tenant_that_leaves_its_replies_unread_is_the_only_one_refused(server):
    def status_for(key):
        return server.http.post("/generate", json=ONE_TOKEN, headers={"Authorization": f"Bearer {key}"}).status_code

    echoed = {"best_of": 16, "do_sample": True, "return_full_text": True, "details": True}
    body = {"inputs": "\1" * (MIB // 4), "parameters": echoed | {"truncate": 1, "max_new_tokens": 1}}  # 24 MiB back
    with server.connect() as unread:
        kept_alive = request(body, key="the-slow-tenants-key").replace(b"Connection: close\r\n", b"")
        unread.sendall(kept_alive + b"GET /health HTTP/1.1\r\n\r\n")  # a later request with no key shifts no blame
        wait_until(lambda: scrape(server)("loramux_buffered_bytes") > 16 * MIB)
        keys = "the-slow-tenants-key", "the-other-tenants-key", ADMIN_KEY
        assert list(map(status_for, keys)) == [429, 200, 200]
    wait_until(lambda: status_for("the-slow-tenants-key") == 200)


def test_a_grammar_is_compiled_once_for_all_its_choices(server):
    fields = {f"property_{n}": {"type": "string", "pattern": f"^[a-z]{{{n % 7 + 1}}}{n}$"} for n in range(1800)}
    body = {
        "prompt": "x",
        "json_schema": {"type": "object", "properties": fields, "required": [*fields]},
        "temperature": 1,
    }
    server.generate(prompt="x", regex="a")
    [grammars] = psutil.Process(server.engine_pid).children()
    with growth(grammars) as grown:
        server.generate(**body, max_new_tokens=30)
        alone = grown()
        server.generate(**body, max_new_tokens=30, n=SEATS)
        assert grown() < 2.5 * alone


def test_a_trial_that_is_lost_is_not_the_clients_fault(server):
    server.generate(prompt="x", regex="b")
    [grammars] = psutil.Process(server.engine_pid).children()
    [trial] = grammars.children()
    assert trial.cmdline() != grammars.cmdline()  # no fork
    slow = {"patternProperties": {f"^a{n}b": {} for n in range(40_000)}}
    with ThreadPoolExecutor(1) as pool:
        used = trial.cpu_times().user
        reply = pool.submit(server.http.post, "/generate", json={"prompt": "x", "json_schema": slow})
        wait_until(lambda: trial.cpu_times().user > used + 0.05)
        trial.kill()
    assert (reply.result().status_code, reply.result().json()["code"]) == (503, "grammar_process_failed")
    assert server.generate(prompt="x", regex="c")["text"] == "c"


@pytest.fixture(scope="module")
def overflowing(server, model):
    folder = make_adapter(model, model.parent / "overflowing")
    weights = load_file(file := folder / "adapter_model.safetensors")
    save_file({name: weight * 1e30 for name, weight in weights.items()}, file)
    server.add("overflowing", folder)


NAMED, ONLY_SCORES = {"model": "overflowing"}, {"max_new_tokens": 0}
SCORING = {
    "native": ("/generate", {"prompt": "abc", "adapter_id": "overflowing", "prompt_logprobs": True} | ONLY_SCORES),
    "echo": ("/v1/completions", NAMED | {"prompt": "abc", "echo": True, "logprobs": 1, "max_tokens": 0, "n": 3}),
    "stream": ("/v1/completions", NAMED | {"prompt": "abc", "prompt_logprobs": 1, "max_tokens": 0, "stream": True}),
    "chat": ("/v1/chat/completions", NAMED | {"messages": [{"role": "user", "content": "x"}], "prompt_logprobs": 1}),
    "SGLang": (
        "/generate",
        {"text": "abc", "lora_path": "overflowing", "sampling_params": ONLY_SCORES}
        | {"return_logprob": True, "logprob_start_len": 0},
    ),
    "TGI": ("/", {"inputs": "abc", "parameters": {"adapter_id": "overflowing", "decoder_input_details": True}}),
    "embeddings": ("/v1/embeddings", NAMED | {"input": "abc"}),
    "SGLang's embeddings": ("/encode", {"text": "abc", "lora_path": "overflowing"}),
}


@pytest.mark.parametrize("protocol", SCORING)
def test_scores_that_are_not_numbers_are_refused(server, overflowing, protocol):
    route, body = SCORING[protocol]
    reply = server.http.post(route, json=body)
    assert (reply.status_code, "not numbers" in reply.text) == (422, True), reply.text
