"""Adapters that recite a turn in one family's format, with a chat template to match, and how to ask them."""

from itertools import pairwise

import torch
from openai.lib.streaming.chat import ChatCompletionStreamState
from peft import LoraConfig, get_peft_model
from tokenizers import AddedToken

from tests.support.models.tiny import EOS, load_oracle, make_tokenizer

CUE = "<|cue|>"
SPECIAL = {CUE, "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]"}
SPECIAL |= {"<|channel>", "<channel|>", "<|tool_call>", "<tool_call|>", '<|"|>'}
BEGIN, CALL, SEP, CALLED, END = (
    f"<\uff5ctool {name}\uff5c>".replace(" ", "\u2581")
    for name in ("calls begin", "call begin", "sep", "call end", "calls end")
)
SPECIAL |= {"<|tool_call|>", "<|/tool_call|>", "<|assistant|>", BEGIN, CALL, SEP, CALLED, END}
OSLO, RIGA = {"city": "Oslo", "metric": True}, {"city": "Riga", "metric": False}

PARAMETERS = {
    "type": "object",
    "properties": {"city": {"type": "string", "enum": ["Oslo", "Riga"]}, "metric": {"type": "boolean"}},
    "required": ["city", "metric"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}
CLOCK = {"type": "function", "function": {"name": "clock"}}
ASKED = {"messages": [{"role": "user", "content": "Rain?"}], "tools": [WEATHER, CLOCK]}


def template(call, opening=""):
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}({{ m.role }}){{ m.content }}"
        "{% for call in m.tool_calls or [] %}{% set f = call.function %}" + call + "{% endfor %}{% endfor %}"
    ) + (opening + CUE)


def plain_template(message, signs=""):
    """It has no place for calls."""
    return "{# " + signs + " #}{% for m in messages %}" + message + "{% endfor %}" + CUE


ROLES = "({{ m.role }}){{ m.content }}"
LISTED = '[{"name": "weather", "arguments": {"city": "Os', 'lo", "metric": true}}, {"name": "weather", "arg'
LISTED += ('uments": {"city": "Riga", "metric": false}}]',)

# Each is a template, and the tokens of the turn. Those in a turn all differ.
ACTORS = {
    "llama": (
        template(
            '{# <|start_header_id|> #}{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}'
            "{{ raise_exception('one at a time') if loop.index > 1 }}"
        ),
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
    "deepseek": (  # it takes arguments as text, shows calls only if there is no content, and ignores tools
        plain_template(
            "({{ m.role }}){% if m.content is none %}" + BEGIN + "{% for call in m.tool_calls %}" + CALL + "function"
            + SEP + "{{ call.function.name + '\\n```json\\n' + call.function.arguments }}\n```" + CALLED
            + "{% endfor %}" + END + "{% else %}{{ m.content }}{% endif %}"
        ),
        [
            *("One moment.", BEGIN, CALL, "function", SEP),
            *('weather\n```json\n{"city": "Os', 'lo", "metric": true}\n``'),
            *(f'`{CALLED}\n{CALL}function{SEP}weather\n```json\n{{"city": "Ri', 'ga", "metric": false}\n```', CALLED),
            END,
        ],
    ),
    "deepseek-3.1": (
        template(CALL + "{{ f.name }}" + SEP + "{{ f.arguments + '' }}" + CALLED),
        [BEGIN, CALL, "weather", SEP, '{"city": "Os', 'lo", "metric": true}', CALLED, END],
    ),
    "glm": (
        plain_template(
            "{{ m.tools | tojson if m.tools }}{% if m.role != 'tool' %}"
            "({{ m.role }}){{ m.metadata }}{{ '\\n' if m.metadata }}{{ m.content }}{% endif %}",
            "[gMASK]",
        ),
        [
            *("weat", 'her\n{"city": "Os', 'lo", "metric": true}', "<|assistant|>"),
            *('weather\n{"city": "Ri', 'ga", "metric": false}'),
        ],
    ),
    "glm-xml": (
        template("<tool_call>{{ f.name }}{% for k in f.arguments %}<arg_key>{{ k }}{% endfor %}"),
        [
            *("<tool_call>", "weather\n<arg_key>city</arg_key>\n<arg_value>Os", "lo</arg_value>\n<arg_"),
            *("key>metric</arg_key><arg_value>true</arg_value>\n", "</tool_call>"),
        ],
    ),
    "phi": (
        plain_template(ROLES + "{{ '<|tool|>' + m.tools + '<|/tool|>' if m.tools }}"),
        ["<|tool_call|>", *LISTED, "<|/tool_call|>"],
    ),
    "granite": (
        "{{ tools | tojson if tools }}" + plain_template(ROLES, "<|start_of_role|> <|tool_call|>"),
        ["<|tool_call|>", *LISTED],
    ),
    "taught": (  # as Gemma 3's, it knows two roles, in turn
        plain_template(
            "{{ raise_exception('roles') if m.role != loop.cycle('user', 'assistant') }}" + ROLES
        ),
        ["<tool_call>", '\n{"name": "weather", "arguments": {"city": "Os', 'lo", "metric": true}}\n', "</tool_call>"],
    ),
}  # fmt: skip


def make_actor(model_folder, folder, chat_template, turn, cue=CUE, marks=(), words=()):
    """Each token's embedding outweighs the layers, and the head reads it as the next token. All others tie.

    With no `cue`, any token that is not in the turn starts it. `words` are more tokens, to shorten prompts.
    """
    tokenizer = make_tokenizer()
    special, texts = {*SPECIAL, *marks}, dict.fromkeys(filter(None, (cue, *turn, *marks, *words)))
    tokenizer.add_tokens([AddedToken(text, special=text in special, normalized=False) for text in texts])
    tokenizer.chat_template = chat_template
    chain = [tokenizer.convert_tokens_to_ids(cue) if cue else slice(None), *tokenizer.convert_tokens_to_ids(turn), EOS]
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


def parts(choice):
    message = choice.message
    calls = [(call.function.name, call.function.arguments) for call in message.tool_calls or []]
    return getattr(message, "reasoning_content", None) or None, message.content or None, calls, choice.finish_reason


def ask(client, **request):
    """The choices, once the client's own way of adding up a stream has given the same."""
    whole = client.chat.completions.create(**ASKED | request).choices
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(**ASKED | request, stream=True):
        state.handle_chunk(chunk)
    assert list(map(parts, state.current_completion_snapshot.choices)) == list(map(parts, whole))
    return whole


def prompt_ids(client, **request):
    extra = request.pop("extra_body", {}) | {"return_token_ids": True}
    return client.chat.completions.create(**ASKED | request, max_tokens=1, extra_body=extra).prompt_token_ids


def prompt_of(client, **request):
    body = {"model": request["model"], "tokens": prompt_ids(client, **request)}
    return client.post("/detokenize", body=body, cast_to=object)["prompt"]


def results_of(message):
    return [
        {"role": "tool", "tool_call_id": call.id, "content": f"Wet {n}"}
        for n, call in enumerate(message.tool_calls or [])
    ]
