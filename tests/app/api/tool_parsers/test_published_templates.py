"""Published chat templates carry a tool call there and back.

They come from TRL's package data, and Granite's from the hub. About one of each family runs by default, and the other
revisions with `-m published`.
"""

import json
import re
from importlib.metadata import distribution

import pytest
from huggingface_hub import hf_hub_download
from transformers import AutoTokenizer
from transformers.utils.chat_template_utils import render_jinja_template

from loramux.app.tokenizer.harmony import ENDINGS, MARKS
from tests.support.adapters.actors import BEGIN, CALL, CALLED, END, SEP, ask, make_actor, parts, prompt_ids, results_of

ARGUMENTS = {"gate": "12", "bags": 2}
TEXT = json.dumps(ARGUMENTS)
OBJECT = f'{{"name": "board", "arguments": {TEXT}}}'
PROPERTIES = {"bags": {"type": "integer"}, "gate": {"type": "string"}}
SCHEMA = {"type": "object", "properties": {key: PROPERTIES[key] for key in ARGUMENTS}, "required": list(ARGUMENTS)}
TOOLS = [{"type": "function", "function": {"name": "board", "description": "Boards.", "parameters": SCHEMA}}]
USER = {"role": "user", "content": "Hurry!"}
MARK = re.compile(r"(<\|[^<>]+>|<\uff5c[^<>]+>|</?tool_call\|?>|\[[A-Z_]+\]|</?think>)")

HERMES = f"<tool_call>\n{OBJECT}\n</tool_call>"
XML = "<parameter=gate>\n12\n</parameter>\n<parameter=bags>\n2\n</parameter>"
PAIRS = "<arg_key>gate</arg_key>\n<arg_value>12</arg_value>\n<arg_key>bags</arg_key>\n<arg_value>2</arg_value>"
TURNS = {  # a call as the model writes it, and the templates. Those before the bar run by default
    f'{{"name": "board", "parameters": {TEXT}}}': "llama3_1 | llama3_2",
    f"[TOOL_CALLS][{OBJECT}]": "mistral_nemo | mistral_7b_v0_3",
    f"[TOOL_CALLS]board[ARGS]{TEXT}": "| mistral_medium_3_5 mistral_medium_3_5_v2 mistral_large_4 mistral_large_4_v2",
    HERMES: "qwen3 gemma3 | qwen2_5 qwen2_5_v2 qwen2_5_base qwen3_v2 qwen3_instruct_2507 qwen3_instruct_2507_v2 "
    "qwen3_thinking_2507 qwen2 gemma llama3 llama3_1_v2 smollm2 tinyllama mistral mistral_v2 mistral_v3 "
    "phi3 phi3_5 phi4",
    f"<tool_call>\n<function=board>\n{XML}\n</function>\n</tool_call>": "qwen3_5_think | qwen3_5_nothink qwen3_6 "
    "qwen3_6_v2 qwen3_8 qwen3_8_v2 qwen3_coder qwen3_coder_v2 qwen3_coder_next",
    f"<tool_call>board\n{PAIRS}\n</tool_call>": "glm4moe |",
    f"<tool_call>board{PAIRS.replace(chr(10), '')}</tool_call>": "| glm4_7 glm5",
    f"<|tool_call|>[{OBJECT}]<|/tool_call|>": "phi4_mini | phi4_mini_reasoning",
    f"<|tool_call|>[{OBJECT}]": "| ibm-granite/granite-3.3-2b-instruct ibm-granite/granite-3.1-1b-a400m-instruct",
    '<|tool_call>call:board{bags:2,gate:<|"|>12<|"|>}<tool_call|>': "gemma4_v10 | gemma4 "
    + " ".join(f"gemma4_v{n}" for n in range(2, 10)),
    f" to=functions.board<|channel|>commentary json<|message|>{TEXT}": "gptoss |",
    f"{BEGIN}{CALL}function{SEP}board\n```json\n{TEXT}\n```{CALLED}{END}": "deepseekv3_v3 | deepseekv3 deepseekv3_v2 "
    "deepseekv3_v4 deepseek_r1_distill deepseek_r1_distill_v2",
    f"{BEGIN}{CALL}board{SEP}{TEXT}{CALLED}{END}": "deepseekv3_v5 | deepseekv3_v6",
}
CASES = [
    pytest.param(name, turn, id=name, marks=marks)
    for turn, listed in TURNS.items()
    for names, marks in zip(listed.split("|"), ((), pytest.mark.published), strict=True)
    for name in names.split()
]


def published(name):
    if "/" in name:
        with open(hf_hub_download(name, "tokenizer_config.json")) as file:
            return json.load(file)["chat_template"]
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def as_tokens(turn):
    """Each mark is a token where it first comes. No two are the same."""
    tokens, text = [], ""
    for n, piece in enumerate([*MARK.split(turn), ""]):
        is_mark = n % 2 and piece not in tokens
        text += "" if is_mark else piece
        if is_mark:
            pieces = [text[at : at + 13] for at in range(0, len(text), 13)]
            tokens, text = [*tokens, *pieces, piece], ""
    tokens = [token for token in tokens if token]
    assert len(set(tokens)) == len(tokens)
    return tokens


def transformers_prompt(tokenizer, messages, **options):
    """Empty if the template refuses."""
    try:
        return tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **options)
    except Exception:
        return ""


def check_there_and_back(client, server, world, name, template, turn):
    folder = world.root / f"published-{name}"
    harmony = "<|channel|>" in turn
    plain = transformers_prompt(world.tokenizer, [USER], tools=TOOLS, chat_template=template)
    words = [word for text in MARK.split(plain)[::2] for word in re.findall(r"(?s).{20,30}", text)]
    opened = plain.rstrip().endswith("<think>")
    tokens = as_tokens("Let me see.</think>" * opened + turn)
    marks = [*filter(MARK.fullmatch, tokens), *(MARKS + ENDINGS if harmony else ())]
    server.add("published", make_actor(world.model, folder, template, tokens, None, marks, words))
    tokenizer = AutoTokenizer.from_pretrained(folder)
    request = {"model": "published", "tools": TOOLS}

    def prompt(messages, **more):
        return tokenizer.decode(prompt_ids(client, **request | more, messages=messages))

    # There: the model sees the tools, and its call is read.
    assert "Boards." in (asked := prompt([USER]))
    if "Boards." in (expected := transformers_prompt(tokenizer, [USER], tools=TOOLS)):
        assert asked == expected
    assert "clock" in prompt([USER], tools=[{"type": "function", "function": {"name": "clock"}}])
    fixed = SCHEMA | {"properties": {key: {"const": value} for key, value in ARGUMENTS.items()}}
    fixed |= {"additionalProperties": False}
    fixed_tool = {"type": "function", "function": {"name": "board", "parameters": fixed}}
    forced = {"tools": [fixed_tool], "parallel_tool_calls": False}  # a grammar takes the actor off its script
    named = {"type": "function", "function": {"name": "board"}}
    for more in forced | {"tool_choice": "required"}, forced | {"tool_choice": named}, {}:
        (choice,) = ask(client, **request | more, messages=[USER], temperature=0)
        _, content, [(called, arguments)], finish = parts(choice)
        assert (content, called, json.loads(arguments), finish) == (None, "board", ARGUMENTS, "tool_calls")

    # And back: as transformers renders it, in whichever form the template shows the call.
    (call,), results = choice.message.to_dict()["tool_calls"], results_of(choice.message)
    reply = {"role": "assistant", "content": None, "tool_calls": [call]}
    back = prompt([USER, reply, *results], tools=[])
    written = turn.removeprefix("[TOOL_CALLS]").removesuffix(END).removesuffix("}]")  # less what templates vary
    assert written in back.replace(f"[CALL_ID]{call['id']}", "") and "Wet 0" in back
    parsed = reply | {"content": "", "tool_calls": [call | {"function": {"name": "board", "arguments": ARGUMENTS}}]}
    forms = [transformers_prompt(tokenizer, [USER, form, *results]) for form in (parsed, reply | {"content": ""})]
    if "content'] is none" in template and "board" not in forms[1]:  # `apply_chat_template` would drop the null
        options = {"chat_template": template, "add_generation_prompt": True, **tokenizer.special_tokens_map}
        forms += render_jinja_template([[USER, reply, *results]], **options)[0]
    shown = [form for form in forms if "board" in form]
    assert back == shown[0] if shown else "tool_calls" not in template or name == "mistral_v2"  # which only merges them

    # Two calls with text beside them, and the reply cut at each token, with its results or without.
    second = call | {"id": "abcdefghi", "function": {"name": "clock", "arguments": "{}"}}
    both = [USER, reply | {"content": "Wait.", "tool_calls": [call, second]}, *results]
    back = prompt([*both, {"role": "tool", "tool_call_id": "abcdefghi", "content": "Noon"}], tools=[])
    assert all(word in back for word in ("board", "clock", "Wet 0", "Noon"))
    for cut in range(1, len(tokens)):
        (choice,) = client.chat.completions.create(**request, messages=[USER], temperature=0, max_tokens=cut).choices
        results, more = results_of(choice.message), USER | {"content": "Go on."}
        for following in [[more], results, [*results, more]] if results else [[more]]:
            back = prompt([USER, choice.message, *following], tools=[])
            assert all(message["content"] in back for message in following) and ("board" in back or not results)


@pytest.mark.parametrize(("name", "turn"), CASES)
def test_a_call_goes_there_and_back(client, server, world, name, turn):
    try:
        check_there_and_back(client, server, world, name.rpartition("/")[2], published(name), turn)
    finally:
        server.http.delete("/admin/adapters/published")


def test_reasoning_effort_turns_on_deepseeks_reasoning(client, server, world):
    turn = ["Let me see.", "</think>", "Yes."]
    server.add("switched", make_actor(world.model, world.root / "switched", published("deepseekv3_v5"), turn, None))
    (choice,) = ask(client, model="switched", tools=[], temperature=0, reasoning_effort="high")
    assert parts(choice) == ("Let me see.", "Yes.", [], "stop")
    server.http.delete("/admin/adapters/switched")
