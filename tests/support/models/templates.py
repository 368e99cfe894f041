"""Named chat templates, saved and applied by transformers."""

from transformers import AutoTokenizer

from tests.support.models.tiny import TEMPLATE, make_tokenizer

HI = [{"role": "user", "content": "Hi"}]
TOOLS = [{"type": "function", "function": {"name": "ring", "description": "Rings.", "parameters": {"type": "object"}}}]
NAMED = {
    "default": TEMPLATE,
    "tool_use": "{{ tools | tojson }} Call with <tool_call>\n" + TEMPLATE,
    "rag": "Sources first.\n" + TEMPLATE,
}


def chat_ids(server, model, **fields):
    body = {"model": model, "messages": HI, "max_tokens": 1, "return_token_ids": True}
    reply = server.http.post("/v1/chat/completions", json=body | fields)
    assert reply.status_code == 200, reply.text
    return reply.json()["prompt_token_ids"]


def expected_ids(folder, **options):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(HI, add_generation_prompt=True, return_dict=False, **options)


def save_templates(folder, templates, **options):
    tokenizer = make_tokenizer()
    tokenizer.chat_template = templates
    tokenizer.save_pretrained(folder, **options)


def assert_each_template_is_used(server, model, folder):
    rag = {"chat_template": "rag"}
    found = [chat_ids(server, model, **fields) for fields in ({}, {"tools": TOOLS}, {"chat_template_kwargs": rag})]
    assert found == [expected_ids(folder, **options) for options in ({}, {"tools": TOOLS}, rag)]
    assert len(set(map(tuple, found))) == 3
