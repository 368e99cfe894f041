"""The settings of generation_config.json, and stop strings, against transformers' `generate` on every route."""

import itertools
import json
import math
import shutil

import pytest
import torch
from transformers import GenerationConfig

from loramux.app.tokenizer.generation_config import CONSTRAINTS, UNSUPPORTED, SamplingDefaults, read_generation_config
from loramux.app.tokenizer.group import TokenizerGroup
from tests.support.models.tiny import EOS, make_tokenizer
from tests.support.server.routes import PROMPT, on_every_route
from tests.support.server.serving import serve

pytestmark = pytest.mark.soak

TOKENS = 14
TOKENIZER = make_tokenizer()
IDS = TOKENIZER.encode(PROMPT)
WITHOUT_EFFECT = {
    *("early_stopping", "length_penalty", "num_beam_groups", "diversity_penalty", "low_memory"),  # without beams
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),  # on the tokens
    *("compile_config", "disable_compile", "continuous_batching_config", "renormalize_logits"),
    *("use_mtp", "num_assistant_tokens", "num_assistant_tokens_schedule", "assistant_confidence_threshold"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size", "assistant_early_exit", "assistant_lookbehind"),
    *("target_lookbehind", "speculation_type"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits", "return_dict_in_generate"),
    *("pad_token_id", "bos_token_id", "decoder_start_token_id", "transformers_version", "_from_model_config"),
    "remove_invalid_values",  # unless the logits are not numbers, which is an error here
}


def spelt(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


def script(text):
    """Settings that make any model write this after PROMPT."""
    ids = IDS[-1:] + spelt(text)
    return {"sequence_bias": [[ids[:end], 50.0] for end in range(2, len(ids) + 1)]}


@pytest.fixture
def with_settings(server, world):
    """Registers the adapter `a` as `saved`, with a generation_config.json of its own."""

    def register(settings):
        folder = shutil.copytree(world.root / "a", world.root / "saved", dirs_exist_ok=True)
        (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": EOS} | settings))
        return server.http.put("/admin/adapters/saved", json={"source": str(folder)})

    yield register
    server.http.delete("/admin/adapters/saved")


def generated(world, settings, **more):
    config = GenerationConfig.from_dict({"eos_token_id": EOS} | settings | more)
    output = world.oracle("a").generate(input_ids=torch.tensor([IDS]), generation_config=config, tokenizer=TOKENIZER)
    return output[0, len(IDS) :].tolist()


def check_routes(seen, ids, text, stop_text=""):
    assert seen == {name: (text + stop_text * name.startswith("tgi"), ids) for name in seen}


def test_every_setting_of_transformers_has_a_ruling():
    ruled = {*SamplingDefaults.__struct_fields__, *CONSTRAINTS, *UNSUPPORTED, *WITHOUT_EFFECT}
    assert GenerationConfig().to_dict().keys() - ruled == set()


def test_defaults_that_are_written_out_mean_nothing():
    written = GenerationConfig._get_default_generation_params() | {"chat_format": "chatml"}
    for name in SamplingDefaults.__struct_fields__:
        written.pop(name, None)
    assert read_generation_config(json.dumps(written).encode("utf-8-sig")) == read_generation_config(b"{}")


ENDS_AT_ONCE = {"sequence_bias": [[[EOS], 50.0]]}
CASES = {  # each takes what the adapter would write, and gives other settings and then the one under test
    "suppress_tokens": lambda free: ({}, [free[0], free[3]]),
    "begin_suppress_tokens": lambda free: ({}, free[:1]),
    "bad_words_ids": lambda free: ({}, [[EOS], free[2:5], [free[-1]]]),
    "sequence_bias": lambda free: ({}, [[[IDS[-1], free[0]], -math.inf], [[70], 2.0], [[70, 71], 9.0]]),
    "no_repeat_ngram_size": lambda free: ({"sequence_bias": [[[70], 50.0], [[71], 30.0]]}, 3),
    "min_new_tokens": lambda free: (ENDS_AT_ONCE, 5),
    "min_length": lambda free: (ENDS_AT_ONCE, len(IDS) + 3),
}


@pytest.mark.parametrize("name", CASES)
def test_a_setting_is_obeyed(server, world, with_settings, name):
    others, value = CASES[name](generated(world, {}, max_new_tokens=TOKENS))
    ids = generated(world, others | {name: value}, max_new_tokens=TOKENS)
    assert ids != generated(world, others, max_new_tokens=TOKENS)
    assert with_settings(others | {name: value}).is_success
    check_routes(on_every_route(server, "saved", TOKENS), ids, TOKENIZER.decode(ids, skip_special_tokens=True))


def test_a_request_cannot_draw_a_suppressed_token_and_others_can(server, with_settings):
    with_settings({"suppress_tokens": [38]})
    asked = {"prompt": PROMPT, "logit_bias": {38: 100}, "temperature": 1.0, "n": 4, "max_new_tokens": 8}
    assert not any(38 in each["output_ids"] for each in server.generate(adapter_id="saved", **asked))
    assert all(each["output_ids"] == [38] * 8 for each in server.generate(adapter_id="a", **asked))


def test_the_models_lengths_give_way_to_the_requests(server, world, with_settings):
    def count(**asked):
        return len(server.generate(prompt=PROMPT, adapter_id="saved", **asked)["output_ids"])

    settings = {"max_length": len(IDS) + 3, "suppress_tokens": [EOS]}
    with_settings(settings)
    assert (count(), count(max_new_tokens=6)) == (len(generated(world, settings)), 6)
    with_settings(ENDS_AT_ONCE | {"min_new_tokens": 300})
    assert (count(), count(max_new_tokens=2), count(min_new_tokens=0)) == (300, 2, 1)


@pytest.mark.parametrize("own", [False, True], ids=["the request's", "the model's"])
@pytest.mark.parametrize(
    ("stop", "text", "stop_text"),
    [("<s>", "yes", ""), ("s<s>a", "ye", "sa"), ("sa", "yesand on", ""), ("d o", "yesan", "d o")],
)
def test_stops_match_before_special_tokens_are_dropped(server, world, with_settings, own, stop, text, stop_text):
    settings = script("yes<s>and on</s>")
    ids = generated(world, settings, stop_strings=[stop], max_new_tokens=TOKENS)
    with_settings(settings | {"stop_strings": [stop]} if own else settings)
    check_routes(on_every_route(server, "saved", TOKENS, None if own else [stop]), ids, text, stop_text)


def test_the_models_stop_strings_cut_no_grammar_and_no_benchmark_short(server, with_settings):
    with_settings(script("yes no") | {"stop_strings": " "})
    for asked, text in ({}, "yes"), ({"regex": "yes no"}, "yes no"), ({"ignore_eos": True}, "yes no"):
        assert server.generate(prompt=PROMPT, adapter_id="saved", max_new_tokens=6, **asked)["text"] == text


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 4, "typical_p": 0.9, "forced_eos_token_id": 1, "max_time": 3},
        {"suppress_tokens": "38", "sequence_bias": {"(5,)": 1.0}, "stop_strings": [""], "no_repeat_ngram_size": 1},
        {"bad_words_ids": [list(pair) for pair in itertools.product(range(100), repeat=2)]},
    ],
    ids=["unsupported", "malformed", "too many"],
)
def test_other_settings_are_refused_by_name(with_settings, settings):
    reply = with_settings(settings)
    assert (reply.status_code, reply.json()["code"]) == (422, "adapter_refused")
    assert [name for name in settings if name not in reply.text] == []


def test_the_bases_settings_hold_for_its_adapters_and_for_guesses(world, tmp_path):
    settings = {"suppress_tokens": [70], "sequence_bias": [[[70], 60.0], [[71], 50.0], [[72], 30.0]]}
    settings |= {"bad_words_ids": [[71] * 4], "eos_token_id": EOS}
    model = shutil.copytree(world.model, tmp_path / "model")
    (model / "generation_config.json").write_text(json.dumps(settings))
    ids = generated(world, settings, max_new_tokens=40)
    adapter = shutil.copytree(world.root / "a", tmp_path / "a")
    with serve(model, "--speculate", 6, "--adapter", f"a={adapter}") as server:
        check_routes(on_every_route(server, "a", 40), ids, TOKENIZER.decode(ids))
        reply = server.generate(prompt=PROMPT, max_new_tokens=40)
    assert reply["output_ids"] == ids == [71, 71, 71, 72] * 10
    assert reply["usage"]["accepted_tokens"]


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_a_base_with_a_setting_that_is_not_obeyed_is_refused(world, tmp_path, file):
    model = shutil.copytree(world.model, tmp_path / "model")
    (model / "generation_config.json").unlink()
    (model / file).write_text(json.dumps(json.loads((model / "config.json").read_text()) | {"num_beams": 4}))
    with pytest.raises(ValueError, match=r"cannot be obeyed.*num_beams"):
        TokenizerGroup(model, None)


def test_a_stored_file_still_opens_with_what_can_be_obeyed():
    defaults = read_generation_config(b'{"temperature": 0.5, "num_beams": 4, "suppress_tokens": "x", "min_length": 3}')
    assert (defaults.temperature, defaults.min_length, defaults.rules, len(defaults.unsupported)) == (0.5, 3, b"", 2)
