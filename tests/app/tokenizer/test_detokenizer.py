import math
import random
from dataclasses import replace

import pytest
from tokenizers import Tokenizer, decoders, models

from loramux.app.api.protocols.native import alternatives
from loramux.app.api.protocols.shared.tokens import token_bytes
from loramux.app.api.serving.choice import Choice, Prompt
from loramux.app.api.serving.request import GenerationRequest, Options
from loramux.app.common.messages import Grammar, Logprob, Output
from loramux.app.common.sampling_params import SamplingParams
from loramux.app.tokenizer.detokenizer import Detokenizer, StopStrings
from loramux.app.tokenizer.model_tokenizer import Chat, ModelTokenizer
from tests.support.models.tiny import make_tokenizer

TEXT = "naïve 日本語 🙂🙂 é  two  spaces\n"


def sentencepiece():
    """Llama 2's decoder: a mark for spaces, bytes for the rest, and the text's first space dropped."""
    pieces = ["<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "▁▁", "▁the", "▁a", "ing", "x"]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.add_special_tokens(["<s>", "</s>"])
    return tokenizer


def pieces_of(tokenizer, ids, prompt=()):
    detokenizer = Detokenizer(tokenizer, {0, 1}, prompt)
    return [*map(detokenizer.push, ids), detokenizer.flush()]


def test_a_character_across_tokens_comes_whole():
    tokenizer = make_tokenizer().backend_tokenizer
    pieces = pieces_of(tokenizer, tokenizer.encode(TEXT).ids)
    assert [piece for piece in pieces if piece] == list(TEXT)


@pytest.mark.parametrize("seed", range(4))
def test_any_bytes_decode_as_they_do_at_once(seed):
    rng, tokenizer = random.Random(seed), make_tokenizer().backend_tokenizer
    valid = tokenizer.encode(TEXT).ids
    high = sorted(set(tokenizer.encode("日本語🙂é").ids))
    for _ in range(100):
        ids = []
        for _ in range(6):  # 260 and up are ids that a padded embedding has and the tokenizer does not
            start, count = rng.randrange(len(valid)), rng.randrange(40)
            ids += rng.choice([valid[start:], rng.choices(range(262), k=count), rng.choices(high, k=count)])
        assert "".join(pieces_of(tokenizer, ids)) == tokenizer.decode(ids)


@pytest.mark.parametrize("seed", range(4))
def test_sentencepiece_keeps_its_spaces(seed):
    rng, tokenizer = random.Random(seed), sentencepiece()
    words = [[id] for id in (0, *range(258, 265))] + [[2 + byte for byte in char.encode()] for char in "é日🙂\n"]
    for _ in range(200):
        prompt, ids = ([id for word in rng.choices(words, k=count) for id in word] for count in (2, 8))
        prompt.insert(0, 260)
        assert "".join(pieces_of(tokenizer, ids)) == tokenizer.decode(ids)
        assert tokenizer.decode(prompt) + "".join(pieces_of(tokenizer, ids, prompt)) == tokenizer.decode(prompt + ids)


def test_an_invalid_byte_after_a_valid_one_loses_no_text():
    assert "".join(pieces_of(sentencepiece(), [2 + ord("\n"), 2 + 0xFF, 260])) == "\n\ufffd the"


@pytest.mark.parametrize("token", ["ÿ", None])
def test_a_run_of_tokens_without_text_is_not_decoded_over_and_over(token):
    tokenizer, decoded = make_tokenizer().backend_tokenizer, []

    class Counting:
        def decode(self, ids, skip):
            decoded.append(len(ids))
            return tokenizer.decode(ids, skip)

    ids = [tokenizer.token_to_id(token) if token else 300] * 2000
    assert "".join(pieces_of(Counting(), ids)) == tokenizer.decode(ids)
    assert max(decoded) < 40


@pytest.mark.parametrize("seed", range(4))
def test_stop_strings_match_a_search_of_the_whole_text(seed):
    rng = random.Random(seed)

    def word(longest):
        return "".join(rng.choices("abc", k=rng.randint(1, longest)))

    def shown(marked):
        return "".join(filter(str.islower, marked))

    for _ in range(500):
        stops, pieces = [word(5) for _ in range(3)], [word(3) for _ in range(8)]
        matcher, passed, marked = StopStrings(stops), "", ""  # hidden text is in capitals there
        for piece in pieces:
            hidden = rng.random() < 0.3
            marked += piece.upper() if hidden else piece
            passed += matcher.push(piece, hidden=hidden)
            text = marked.lower()
            if starts := [text.index(stop) for stop in stops if stop in text]:
                assert passed == shown(marked[: min(starts)])
                assert text.startswith(matcher.matched, min(starts))
                assert matcher.matched_text == shown(marked[min(starts) :][: len(matcher.matched)])
                break
            assert matcher.matched is None
            assert passed + matcher.flush() == shown(marked)
            assert not matcher.held or any(stop.startswith(matcher.held) for stop in stops)


def test_stops_see_special_tokens_among_broken_characters(model_folder):
    tokenizer, rng = ModelTokenizer(model_folder), random.Random(0)
    alphabet = [0, *tokenizer.backend.encode("aé", add_special_tokens=False).ids]
    for _ in range(500):
        ids, stop = rng.choices(alphabet, k=8), rng.choice(["<s>", "a<s>", "aa", "s>"])
        request = GenerationRequest(input=Chat([]), adapters=[], options=Options(stop=stop))
        choice = Choice(0, Prompt(request, [0], SamplingParams(max_new_tokens=8), tokenizer, 258, [], None, 0, ""))
        choice.take(Output(1, ids, "length"))
        end = next((n for n in range(9) if stop in tokenizer.backend.decode(ids[:n], False)), 8)
        assert choice.ids == ids[:end]
        assert "".join(choice.pieces) + choice.matched_text == tokenizer.backend.decode(choice.ids, True)


@pytest.mark.parametrize(("grammar", "text"), [(None, "the"), (Grammar("regex", ".{4}", "", (1,)), " the")])
def test_a_reply_keeps_its_first_space_if_a_regex_has_counted_it(model_folder, grammar, text):
    tokenizer, request = ModelTokenizer(model_folder), GenerationRequest(input=Chat([]), adapters=[], options=Options())
    tokenizer.backend = sentencepiece()
    x, the = map(tokenizer.backend.token_to_id, ["x", "▁the"])
    choice = Choice(
        0, Prompt(request, [0, x], SamplingParams(max_new_tokens=2), tokenizer, 264, [], None, 0, "", grammar)
    )
    choice.take(Output(1, [the, 1], "stop"))
    assert "".join(choice.pieces) == text


def test_a_continued_message_and_a_single_token_keep_their_space(model_folder):
    tokenizer = ModelTokenizer(model_folder)
    tokenizer.backend = sentencepiece()
    x, the, byte = map(tokenizer.backend.token_to_id, ["x", "▁the", "<0xC3>"])
    request = GenerationRequest(input=Chat([], continue_final_message=True), adapters=[], options=Options())
    choice = Choice(0, Prompt(request, [0, x], SamplingParams(max_new_tokens=2), tokenizer, 264, [], None, 0, ""))
    choice.take(Output(1, [the, 1], "stop"))
    assert "".join(choice.pieces) == " the"
    space = tokenizer.backend.token_to_id("▁")
    assert [token_bytes(tokenizer, id) for id in (the, space, x, byte, 1)] == [b" the", b" ", b"x", b"\xc3", b"</s>"]
    score, sampling = Logprob(-1, [(the, -1), (x, -math.inf)]), SamplingParams(max_new_tokens=2, top_logprobs=2)
    assert [each.text for each in alternatives(score, replace(choice.prompt, sampling=sampling))] == [" the"]
