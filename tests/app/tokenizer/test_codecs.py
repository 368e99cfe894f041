import asyncio
import gc
import json
import logging
import random
import shutil
import tempfile
from pathlib import Path

import pytest
from tokenizers import AddedToken, Tokenizer
from transformers import AutoTokenizer

from loramux.app.api.http.errors import status_of
from loramux.app.common.errors import Problem
from loramux.app.tokenizer.codec import Chat, Codec
from loramux.app.tokenizer.codecs import Codecs
from loramux.app.tokenizer.sandbox import Sandbox
from tests.support.models.templates import NAMED, save_templates
from tests.support.models.tiny import EOS, TEMPLATE, VOCAB, make_tokenizer

HI = Chat([{"role": "user", "content": "hi"}])


@pytest.fixture(scope="module")
def sandbox():
    return Sandbox()


def rendered(codec, chat=HI):
    return codec.render(chat)


def test_a_long_text_is_tokenized_whole_only_if_it_fits(model_folder):
    codec = Codec(model_folder)
    assert 100 < len(codec.encode("x" * 10_000_000, 100)) < 10_000
    roomy = "y" * 40_000
    codec.tokenizer.add_tokens(["y" * 100])
    assert codec.encode(roomy, 401) == codec.tokenizer.encode(roomy).ids
    assert len(codec.encode(roomy, 401)) == 401


def test_a_template_that_refuses_or_is_missing_gives_a_400(model_folder):
    for template, code, named in [
        ("{{ raise_exception('Roles must alternate') }}", "invalid_messages", "Roles must alternate"),
        ("{{ '\\ud800' }}", "invalid_messages", "surrogates"),
        ("{{ raise_exception('a\\ud800') }}", "invalid_messages", r"a\?"),
        ({"other": "x"}, "no_chat_template", "no default"),
        ("", "no_chat_template", "--chat-template"),
    ]:
        with pytest.raises(Problem, match=named) as caught:
            rendered(Codec(model_folder, template))
        assert (status_of(caught.value), caught.value.code) == (400, code)


def test_a_chat_that_has_waited_too_long_is_not_rendered():
    with pytest.raises(Problem, match="--max-queue-wait") as caught:
        asyncio.run(Sandbox(max_wait=0).run(list))
    assert status_of(caught.value) == 429


def test_a_chats_options_reach_the_template(model_folder):
    extras = "{% if tools is not none %}{{ tools | tojson }}{% endif %}{{ mood }}{{ (documents or []) | length }}"
    codec = Codec(model_folder, extras + TEMPLATE)
    for options, expected in [
        ({"tools": []}, "0<s>[user]hi\n[assistant]"),
        ({"tools": [{"name": "é"}]}, '[{"name": "é"}]0<s>[user]hi\n[assistant]'),
        ({"template_kwargs": {"mood": "glad", "documents": [{}]}}, "glad1<s>[user]hi\n[assistant]"),
        ({"add_generation_prompt": False}, "0<s>[user]hi\n"),
        ({"continue_final_message": True}, "0<s>[user]hi"),
    ]:
        assert rendered(codec, Chat(HI.messages, **options)) == expected


def test_template_variables_cannot_replace_the_template_or_its_input(model_folder):
    codec = Codec(model_folder)
    for name in ("chat_template", "tokenize", "messages", "tools", "return_assistant_tokens_mask", "self"):
        with pytest.raises(Problem, match=f"`{name}`") as caught:
            rendered(codec, Chat(HI.messages, template_kwargs={name: "{{ 1 }}"}))
        assert status_of(caught.value) == 400


def test_an_adapters_template_comes_before_the_flags_and_the_bases(model_folder, sandbox):
    settings = json.loads((model_folder / "tokenizer_config.json").read_text())
    in_settings = {"tokenizer_config.json": json.dumps(settings | {"chat_template": "old way"}).encode("utf-8-sig")}
    for flag in (None, "the flag's"):
        codecs = Codecs(model_folder, flag)
        assert rendered(codecs.base) == (flag or "<s>[user]hi\n[assistant]")
        assert rendered(codecs.load({"chat_template.jinja": b"new way"}, sandbox)) == "new way"
        assert rendered(codecs.load(in_settings, sandbox)) == "old way"
        assert rendered(codecs.load({"generation_config.json": b"{}"}, sandbox)) == rendered(codecs.base)


@pytest.mark.parametrize("as_files", [True, False])
def test_a_bases_named_templates_are_read_as_transformers_reads_them(model_folder, tmp_path, as_files):
    base = shutil.copytree(model_folder, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    save_templates(base, NAMED, save_jinja_files=as_files)
    assert AutoTokenizer.from_pretrained(base).chat_template == NAMED
    for path in (*base.glob("*.json"), *base.rglob("*.jinja")):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert Codec(base).chat_template == NAMED


def test_a_bases_template_may_be_its_processors(model_folder, tmp_path):
    base = shutil.copytree(model_folder, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    (base / "chat_template.json").write_text(json.dumps({"chat_template": "the processor's"}))
    assert rendered(Codec(base)) == "the processor's"


def test_a_multimodal_model_ends_at_its_text_models_eos(tmp_path):
    make_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": {"eos_token_id": 7}}))
    assert Codec(tmp_path).eos_ids == {EOS, 7}


def test_the_bases_older_files_do_not_override_an_adapters_eos(model_folder, tmp_path, sandbox):
    base = shutil.copytree(model_folder, tmp_path / "base")
    (base / "special_tokens_map.json").write_text(json.dumps({"eos_token": "</s>"}))
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.save_pretrained(tmp_path / "own")
    codecs = Codecs(base, None)
    own = codecs.load({path.name: path.read_bytes() for path in (tmp_path / "own").iterdir()}, sandbox)
    assert (codecs.base.eos_ids, own.eos_ids) == ({EOS}, {EOS, VOCAB})


def test_an_own_tokenizer_in_a_sandbox_encodes_and_decodes_as_transformers(model_folder, tmp_path, sandbox):
    tokenizer, words = make_tokenizer(), ["purr", " ", "é", "<tool>", "<|end|>", "</s>", "😀", "\n", "pur", "r"]
    tokenizer.add_tokens(["purr", AddedToken("<tool>", lstrip=True)])
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.save_pretrained(tmp_path)
    codec = Codecs(model_folder, None).load({path.name: path.read_bytes() for path in tmp_path.iterdir()}, sandbox)
    assert codec.has_own_tokenizer
    chance = random.Random(0)
    for _ in range(200):
        text, special = "".join(chance.choices(words, k=chance.randrange(12))), chance.random() < 0.5
        expected = tokenizer(text, add_special_tokens=special, return_offsets_mapping=True)
        tokens = codec.tokenize(text, special, details=True)
        assert (tokens.ids, tokens.offsets) == (expected["input_ids"], expected["offset_mapping"])
        ids = [*tokens.ids, *chance.choices(range(len(tokenizer)), k=4)]
        assert codec.tokenizer.decode(ids, special) == tokenizer.decode(ids, skip_special_tokens=special)


def test_a_failure_of_the_servers_disk_is_a_503_and_is_not_kept(model_folder, tmp_path, monkeypatch, sandbox):
    codecs, files = Codecs(model_folder, None), {"tokenizer_config.json": b'{"chat_template": "own"}'}
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))

    async def use():
        for attempt in (codecs.of_adapter("key", files, True, sandbox), codecs.base.tokenizer_file()):
            with pytest.raises(Problem, match="TMPDIR") as caught:
                await attempt
            assert status_of(caught.value) == 503
        (tmp_path / "missing").mkdir()
        return await codecs.of_adapter("key", files, True, sandbox)

    assert rendered(asyncio.run(use())) == "own"


def test_equal_tokenizers_share_a_file_that_lasts_as_long_as_they_do(model_folder):
    codecs = [Codec(model_folder), Codec(model_folder, "another template")]
    codecs[0].tokenizer.add_tokens(["purr"])
    codecs[1].tokenizer.add_tokens(["purr"])
    Path(asyncio.run(codecs[0].tokenizer_file())).unlink()  # as a cleaner of old files would
    [path] = {asyncio.run(codec.tokenizer_file()) for codec in codecs}
    assert Tokenizer.from_file(path).token_to_id("purr") == VOCAB
    codecs.clear()
    gc.collect()
    assert not Path(path).exists()


@pytest.mark.parametrize("fix", [None, True])
def test_mistrals_regex_is_as_the_files_say_with_no_warning(model_folder, tmp_path, caplog, monkeypatch, fix):
    def edit(name, change):
        (folder / name).write_text(json.dumps(change(json.loads((folder / name).read_text()))))

    folder, large = shutil.copytree(model_folder, tmp_path / "base"), {f"w{n}": VOCAB + n for n in range(100_000)}
    edit("tokenizer.json", lambda all: all | {"model": all["model"] | {"vocab": all["model"]["vocab"] | large}})
    edit("config.json", lambda config: config | {"transformers_version": None, "model_type": "mistral"})
    edit("tokenizer_config.json", lambda config: config | ({"fix_mistral_regex": fix} if fix else {}))
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    ours = Codec(folder).tokenizer.pre_tokenizer.pre_tokenize_str("McDonald 123")
    assert not caplog.text
    assert ours == AutoTokenizer.from_pretrained(folder).backend_tokenizer.pre_tokenizer.pre_tokenize_str(
        "McDonald 123"
    )
    assert (len(ours) > 2, "fix_mistral_regex" in caplog.text) == (bool(fix), not fix)
