"""Run by `test_clients.py`, in lorax-client's own environment. Prints what the client makes of the server's replies."""

import asyncio
import json
import sys

from lorax import AsyncClient, Client
from lorax.types import MergedAdapters

url, key = sys.argv[1:]
headers = {"Authorization": f"Bearer {key}"}
client = Client(url, headers=headers)
asked = {"prompt": "Hello", "adapter_id": "a", "adapter_source": "local", "max_new_tokens": 12}
schema = {"type": "object", "properties": {"ok": {"const": 1}}, "required": ["ok"], "additionalProperties": False}


def failure(call):
    try:
        call()
    except Exception as error:
        return [type(error).__name__, str(error)]


async def asynchronously():
    client = AsyncClient(url, headers=headers)
    streamed = [event.token.text async for event in client.generate_stream(**asked)]
    return [(await client.generate(**asked)).generated_text, "".join(streamed)]


whole = client.generate(**asked, decoder_input_details=True, return_k_alternatives=2)
merged = MergedAdapters(ids=["a", "b"], weights=[0.5, 2], merge_strategy="linear", density=0)
seen = {
    "whole": whole.model_dump(mode="json"),
    "events": [event.model_dump(mode="json") for event in client.generate_stream(**asked)],
    "async": asyncio.run(asynchronously()),
    "others": len(client.generate(**asked, do_sample=True, best_of=3).details.best_of_sequences),
    "json": client.generate(
        "x", do_sample=True, response_format={"type": "json_object", "schema": schema}
    ).generated_text,
    "embedding": client.embed("Hello").embeddings,
    "errors": [
        failure(lambda: client.generate("x", adapter_id="nobody")),
        failure(lambda: list(client.generate_stream("x", max_new_tokens=600))),
        failure(lambda: Client(url).generate("x")),
        failure(lambda: client.generate("x", merged_adapters=merged)),
    ],
}
print(json.dumps(seen))
