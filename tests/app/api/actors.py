"""Adapters that recite a turn in one family's format, with a chat template that shows that format."""

from itertools import pairwise

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import AddedToken

from tests.tiny import EOS, load_oracle, make_tokenizer

CUE = "<|cue|>"
SPECIAL = {CUE, "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"}
SPECIAL |= {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'}
OSLO, RIGA = {"city": "Oslo", "metric": True}, {"city": "Riga", "metric": False}


def template(call, opening=""):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}({{ m.role }}){{ m.content }}"
        "{% for call in m.tool_calls or [] %}{% set f = call.function %}" + call + "{% endfor %}{% endfor %}"
    ) + (opening + CUE)


# Each is a template, and the tokens of the turn. Those in a turn all differ.
ACTORS = {
    "llama": (
        template('{# <|start_header_id|> #}{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'),
        ["<|python_tag|>", '{"name": "wea', 'ther", "param', 'eters": {"city": "Os', 'lo", "metric": true}', "} "],
    ),
    "qwen": (
        template(
            "<tool_call>{{ f | tojson }}</tool_call>",
            "{% if enable_thinking is false %}<think></think>{% endif %}",
        ),
        [
            *("<think>", "\nTwo ci", "ties.\n", "</think>", "\n\nOne mom", "ent.\n", "<tool_call>"),
            *('\n{"name": "weather", "arguments": {"city', '": "Oslo", "metric": true}}\n</tool_'),
            *('call>\n<tool_call>\n{"name": "weather", "arguments": {"city": "Ri', 'ga", "metric": false}}\n'),
            "</tool_call>",
        ],
    ),
    "qwen-xml": (
        template("<tool_call><function={{ f.name }}>{% for k in f.arguments %}<parameter={{ k }}>{% endfor %}"),
        [
            *("<tool_call>", "\n<function=weather>\n<parameter=city>\nOs", "lo\n</parameter>\n"),
            *("<parameter=metric>\nTrue\n</param", "eter>\n</function>\n", "</tool_call>"),
        ],
    ),
    "mistral": (
        template("[TOOL_CALLS] [{{ f | tojson }}]{{ raise_exception('id') if call.id | length != 9 }}"),
        [
            *("[TOOL_CALLS]", ' [{"name": "weather", "arguments": {"city": "Oslo",', ' "metric": true}}, {"argu'),
            *('ments": {"city": "Riga", "metric": false}, ', '"name": "weather"}]'),
        ],
    ),
    "mistral-args": (
        template("{# [THINK] #}[TOOL_CALLS]{{ f.name }}[ARGS]{{ f.arguments | tojson }}"),
        [
            "[THINK]",
            "One city.",
            "[/THINK]",
            "[TOOL_CALLS]",
            "weath",
            "er",
            "[ARGS]",
            '{"city": "Oslo", "metric": true}',
        ],
    ),
    "gemma": (
        template('{# <|channel> #}<|tool_call>call:{{ f.name }}{city:<|"|>{{ f.arguments.city }}<|"|>}<tool_call|>'),
        [
            *("<|channel>", "thought\nOne ci", "ty.\n", "<channel|>", "<|tool_call>", "call:weather{city:", '<|"|>'),
            *('Oslo<|"|>,metric:true}', "<tool_call|>"),
        ],
    ),
}


def make_actor(model_folder, folder, chat_template, turn, cue=CUE, marks=()):
    """Each token's embedding outweighs the layers, and the head reads it as the next token. All others tie."""
    tokenizer = make_tokenizer()
    special, extra = {*SPECIAL, *marks}, [mark for mark in marks if mark not in turn]
    tokenizer.add_tokens([AddedToken(text, special=text in special, normalized=False) for text in (cue, *turn, *extra)])
    tokenizer.chat_template = chat_template
    chain = [*tokenizer.convert_tokens_to_ids([cue, *turn]), EOS]
    model = load_oracle(model_folder)
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    with torch.no_grad():
        model.lm_head.weight.zero_()
        for n, (token, following) in enumerate(pairwise(chain)):
            model.model.embed_tokens.weight[token] = 1000 * torch.eye(model.config.hidden_size)[n]
            model.lm_head.weight[following, n] = 0.5
    config = LoraConfig(target_modules=["q_proj"], modules_to_save=["embed_tokens", "lm_head"], task_type="CAUSAL_LM")
    get_peft_model(model, config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
