"""The server's side: what it says of itself, and the tokens, logprobs and scores that it gives."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from loramux.app.cli.client import ServerClient, check
from loramux.app.cli.verify.examples import Example
from loramux.app.cli.verify.trials import WINDOW, Arithmetic, Trial
from loramux.app.common.errors import Problem

AT_ONCE = 4  # requests, so that they share steps
LEAST_REPLY = 32  # tokens, which span pages of the KV cache
# A bound that is estimated from few numbers is luck, so few prompts get longer replies, or more prefixes.
LEAST_DECODED = 256
LEAST_PREFIXES = 128
RAW_SAMPLES = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "ignore_eos": True, "logprobs_mode": "raw"}


class ServedModel:
    """A running server. An `adapter` is ID@VERSION, or None for the base."""

    def __init__(self, client: ServerClient) -> None:
        self._client = client
        config = client.call("GET", "/server_info", params={"config_format": "json"})["vllm_config"]
        model, self.vocab_size = config["model_config"], client.call("GET", "/status")["vocab_size"]
        self.name: str = model["served_model_name"]
        self.max_context: int = model["max_model_len"]
        self.quantization: str | None = model["quantization"]
        if model["quantized_at_load"]:
            self.quantization = f"--quantize {self.quantization}"
        fp8_cache = config["cache_config"]["cache_dtype"] == "fp8"
        self.arithmetic = Arithmetic(model["dtype"].removeprefix("torch."), model["activation_quantization"], fp8_cache)

    def tokenize(self, example: Example, adapter: str, opens_reply: bool) -> list[int]:
        """A server that has no template gives a chat no tokens."""
        body = example.chat | {"add_generation_prompt": opens_reply} if example.chat else {"prompt": example.text}
        try:
            return list(self._post("/tokenize", body | {"lora_path": adapter})["tokens"])
        except Problem as problem:
            if problem.code != "no_chat_template":
                raise
            return []

    def detokenize(self, ids: list[int], adapter: str) -> str:
        return str(self._post("/detokenize", {"tokens": ids, "lora_path": adapter})["prompt"])

    def generate(self, prompts: list[list[int]], adapter: str | None) -> list[Trial]:
        """The logprobs of each prompt, and of a reply that is sampled: the likeliest token's would hide errors."""
        length = max(LEAST_REPLY, -(-LEAST_DECODED // len(prompts)))

        def ask(seed: int, ids: list[int]) -> Trial:
            body = {"input_ids": ids, "adapter_id": adapter, "logprobs": True, "prompt_logprobs": True, "seed": seed}
            new = min(length, self.max_context - len(ids))
            reply = self._post("/generate", {**body, **RAW_SAMPLES, "max_new_tokens": new})
            logprobs = reply["prompt_logprobs"][1:] + reply["output_logprobs"]
            return Trial(ids, logprobs[-WINDOW:], reply["output_ids"])

        return for_each(ask, prompts)

    def classify(self, prompts: list[list[int]], adapter: str, each_token: bool, pad: int | None) -> list[Trial]:
        """The scores before their activation: of each token, or of each prompt and of some of its prefixes."""
        common = {"lora_path": adapter, "use_activation": False, "task": "token_classify" if each_token else "classify"}

        def ask(_: int, ids: list[int]) -> Trial:
            stride = max(1, len(ids) * len(prompts) // LEAST_PREFIXES)
            ends = [] if each_token else [end for end in range(stride, len(ids), stride) if ids[end - 1] != pad]
            reply = self._post("/pooling", common | {"input": [*(ids[:end] for end in ends), ids]})
            rows = reply["data"][0]["data"] if each_token else [item["data"] for item in reply["data"]]
            return Trial(ids, [score for row in rows for score in row], ends=ends)

        return for_each(ask, prompts)

    def _post(self, path: str, body: dict[str, Any]) -> Any:
        response = self._client.http.post(path, content=json.dumps(body), headers={"Content-Type": "application/json"})
        if response.is_error:
            with suppress(ValueError, KeyError, TypeError):  # it is not in OpenAI's shape
                error = response.json()["error"]
                raise Problem(error["code"], error["message"])
        return check(response).json()


def for_each(ask: Callable[[int, list[int]], Trial], prompts: list[list[int]]) -> list[Trial]:
    with ThreadPoolExecutor(AT_ONCE) as pool:
        return list(pool.map(ask, range(len(prompts)), prompts))
