"""A request as each protocol spells it: a route and a JSON body."""

from collections.abc import Callable

from loramux.app.cli.loadgen.workload import Request

Post = tuple[str, dict[str, object]]
Protocol = Callable[[Request], Post]


def native(request: Request) -> Post:
    body = {"input_ids": request.ids, "adapter_id": request.adapter, "max_new_tokens": request.output}
    return "/generate", {**body, **sampling(request), "logprobs" if request.logprobs else "stream": True}


def sglang(request: Request) -> Post:
    params = {"max_new_tokens": request.output, **sampling(request)}
    body = {"input_ids": request.ids, "lora_path": request.adapter, "sampling_params": params}
    return "/generate", {**body, "return_logprob" if request.logprobs else "stream": True}


def openai(request: Request) -> Post:
    """The base model must be served under the name `base`."""
    body = {"model": request.adapter or "base", "prompt": request.ids, "max_tokens": request.output}
    streamed: dict[str, object] = {"stream": True, "stream_options": {"include_usage": True}}
    return "/v1/completions", {**body, **sampling(request), **({"logprobs": 0} if request.logprobs else streamed)}


def pooling(request: Request) -> Post:
    """For a request with no output, whatever the protocol of the others."""
    return "/pooling", {"model": request.adapter, "input": request.ids}


def sampling(request: Request) -> dict[str, object]:
    return {"temperature": 0, "ignore_eos": True, **request.sampling}
