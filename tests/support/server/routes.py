"""One greedy request on every route that generates, whole and streamed."""

import json

CHAT = [{"role": "user", "content": "Hi"}]
PROMPT = "[user]Hi\n[assistant]"  # the same tokens


def _replies(server, path, body):
    reply = server.http.post(path, json=body)
    assert reply.status_code == 200, reply.text
    if not body["stream"]:
        return [reply.json()]
    events = [line.removeprefix("data:").strip() for line in reply.text.split("\n") if line]
    return [json.loads(event) for event in events if event != "[DONE]"]


def on_every_route(server, adapter, tokens, stop=None):
    """The text and the ids that each gives, by its name. TGI's text keeps a stop string."""
    seen = {}
    for stream in False, True:
        common = {"temperature": 0, "stop": stop, "stream": stream}
        body = common | {"prompt": PROMPT, "adapter_id": adapter, "max_new_tokens": tokens}
        parts = [(each["text"], each["output_ids"]) for each in _replies(server, "/generate", body)]
        routes = {"native": parts}

        body = common | {"model": adapter, "max_tokens": tokens, "return_token_ids": True}
        choices = [each["choices"][0] for each in _replies(server, "/v1/completions", body | {"prompt": PROMPT})]
        routes["completions"] = [(each["text"], each["token_ids"]) for each in choices]
        choices = [each["choices"][0] for each in _replies(server, "/v1/chat/completions", body | {"messages": CHAT})]
        part = "delta" if stream else "message"
        routes["chat"] = [(each[part].get("content") or "", each.get("token_ids") or []) for each in choices]

        params = {"temperature": 0, "stop": stop, "max_new_tokens": tokens}
        body = {"text": PROMPT, "lora_path": adapter, "sampling_params": params, "stream": stream}
        last = _replies(server, "/generate", body)[-1]
        routes["sglang"] = [(last["text"], last["output_ids"])]

        params = {"adapter_id": adapter, "stop": stop, "max_new_tokens": tokens, "details": True}
        body = {"inputs": PROMPT, "parameters": params, "stream": stream}
        replies = _replies(server, "/generate_stream" if stream else "/generate", body)
        written = [each["token"] for each in replies] if stream else replies[0]["details"]["tokens"]
        routes["tgi"] = [("" if each["special"] else each["text"], [each["id"]]) for each in written]
        assert "".join(text for text, _ in routes["tgi"]) == replies[-1]["generated_text"]

        for name, parts in routes.items():
            texts, ids = zip(*parts, strict=True)
            seen[f"{name} stream" if stream else name] = "".join(texts), [id for some in ids for id in some]
    return seen
