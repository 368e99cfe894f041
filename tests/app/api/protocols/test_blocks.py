"""The blocks of a turn, from tokens that arrive in any way. No server is needed."""

import json
import random
from itertools import pairwise
from types import SimpleNamespace

from loramux.app.api.protocols.anthropic.body import MessagesBody
from loramux.app.api.protocols.anthropic.writer import PING_TOKENS, MessagesWriter
from loramux.app.api.protocols.bridge.blocks import BlockReader
from loramux.app.api.tool_parsers import formats
from loramux.app.api.tool_parsers.calls import Calls
from loramux.app.api.tool_parsers.turn import Turn
from tests.support.server.parsing import TOOLS, parse_with

TURN = Turn(Calls(TOOLS, required=False, parallel=True), formats.THINKING[0], formats.QWEN)
CALL = '<tool_call>{"name": "f", "arguments": {"s": 1}}</tool_call>'


def new_choice():
    prompt = SimpleNamespace(turn=TURN, versions=[], input_ids=[1])
    return SimpleNamespace(prompt=prompt, ids=[], pieces=[], finish=None, matched=None, cached_tokens=0)


def read(pieces, reads_now=lambda: False):
    choice = new_choice()
    reader = BlockReader(choice, keeps_reasoning=True)
    for piece in pieces:
        if reads_now():
            reader.read()
        choice.ids.append(0)
        choice.pieces.append(piece)
    choice.finish = "length"
    reader.read()
    return [(block.kind, block.text, block.positions) for block in reader.blocks], reader.reasoning_tokens


def test_text_after_a_call_is_a_block_of_its_own_and_held_tokens_go_with_their_text():
    blocks, reasoning_tokens = read(["<think>", "Hm", "</think>", "\n", "", "é", " ", "<", "3", CALL, "So"])
    assert reasoning_tokens == 2
    assert blocks == [
        ("reasoning", "Hm", []),
        ("text", "é <3", [4, 5, 6, 7, 8]),
        ("call", '{"s": 1}', []),
        ("text", "So", [10]),
    ]


def test_blocks_add_up_to_chats_turn_whenever_they_are_read():
    rng = random.Random(0)
    for _ in range(300):
        scraps = rng.choices([CALL, CALL[:-16], "<tool_call>", "</think>", "Hm", " ", "\n", "<", "}"], k=6)
        text = rng.choice(["", "<think>"]) + "".join(scraps)
        cuts = [0, *sorted(rng.choices(range(len(text)), k=12)), len(text)]
        pieces = [text[start:end] for start, end in pairwise(cuts)]
        blocks, _ = found = read(pieces)
        assert found == read(pieces, lambda: rng.random() < 0.5)
        reasoning, content, calls = (
            [text for each, text, _ in blocks if each == kind] for kind in ("reasoning", "text", "call")
        )
        expected = parse_with(TURN.parser(True), [text])
        assert ("".join(reasoning), "".join(content), calls) == (*expected[:2], [each for _, each in expected[2]]), text


def test_a_stream_of_messages_pings_while_it_has_nothing_to_show():
    choice = new_choice()
    writer = MessagesWriter(SimpleNamespace(id="1", choices=[choice]), MessagesBody(messages=[], max_tokens=99), "base")
    events = []
    for piece in ["<think>", *["hidden "] * 2 * PING_TOKENS]:
        choice.ids.append(0)
        choice.pieces.append(piece)
        events += [json.loads(event.partition(b"data: ")[2])["type"] for event in writer.events(choice)]
    assert events == ["message_start", "ping", "ping"]
