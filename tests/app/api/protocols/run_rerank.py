"""python run_rerank.py URL KEY MODEL QUERY DOCUMENT...: what the rerank clients of LiteLLM and Cohere get."""

import asyncio
import json
import sys

import cohere
import litellm

URL, KEY, MODEL, QUERY, *DOCUMENTS = sys.argv[1:]
ASKED = {"query": QUERY, "documents": DOCUMENTS, "top_n": 3}
litellm.suppress_debug_info = True


def through(provider, base):
    return {"model": f"{provider}/{MODEL}", "api_base": base, "api_key": KEY} | ASKED


def raised(model, key):
    try:
        cohere.ClientV2(key, base_url=URL).rerank(model=model, **ASKED)
    except cohere.core.ApiError as error:
        return type(error).__name__


by_litellm = {
    "hosted_vllm": litellm.rerank(**through("hosted_vllm", URL)),
    "hosted_vllm /v1, async": asyncio.run(litellm.arerank(**through("hosted_vllm", f"{URL}/v1"))),
    "cohere": litellm.rerank(**through("cohere", URL)),
    "jina_ai": litellm.rerank(**through("jina_ai", URL)),
}
first = cohere.Client(KEY, base_url=URL)
objects = ASKED | {"documents": [{"text": text, "title": "Unread"} for text in DOCUMENTS]}
by_cohere = {
    "v1": first.rerank(model=MODEL, return_documents=True, **ASKED),
    "v1 with objects": first.rerank(model=MODEL, rank_fields=["text"], **objects),
    "v2": cohere.ClientV2(KEY, base_url=URL).rerank(model=MODEL, max_tokens_per_doc=4096, priority=0, **ASKED),
}
rankings = {name: [[r["index"], r["relevance_score"]] for r in reply.results] for name, reply in by_litellm.items()}
rankings |= {name: [[r.index, r.relevance_score] for r in reply.results] for name, reply in by_cohere.items()}
texts = [
    [result["document"]["text"] for result in by_litellm["hosted_vllm"].results],
    [result.document.text for result in by_cohere["v1"].results],
]
errors = [raised("nobody", KEY), raised("a", KEY), raised(MODEL, "not a key")]
print(json.dumps({"rankings": rankings, "texts": texts, "errors": errors}))
