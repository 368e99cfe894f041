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
from loramux.app.tokenizer.group import TokenizerGroup
from loramux.app.tokenizer.model_tokenizer import Chat, ModelTokenizer
from loramux.app.tokenizer.sandbox import Sandbox
from tests.support.models.templates import NAMED, save_templates
from tests.support.models.tiny import EOS, TEMPLATE, VOCAB, make_tokenizer

HI = Chat([{"role": "user", "content": "hi"}])


@pytest.fixture(scope="module")
def sandbox():
    return Sandbox()


def rendered(tokenizer, chat=HI):
    return tokenizer.render(chat)


def test_a_long_text_is_tokenized_whole_only_if_it_fits(model_folder):
    tokenizer = ModelTokenizer(model_folder)
    assert 100 < len(tokenizer.encode("x" * 10_000_000, 100)) < 10_000
    roomy = "y" * 40_000
    tokenizer.backend.add_tokens(["y" * 100])
    assert tokenizer.encode(roomy, 401) == tokenizer.backend.encode(roomy).ids
    assert len(tokenizer.encode(roomy, 401)) == 401


def test_a_template_that_refuses_or_is_missing_gives_a_400(model_folder):
    for template, code, named in [
        ("{{ raise_exception('Roles must alternate') }}", "invalid_messages", "Roles must alternate"),
        ("{{ '\\ud800' }}", "invalid_messages", "surrogates"),
        ("{{ raise_exception('a\\ud800') }}", "invalid_messages", r"a\?"),
        ({"other": "x"}, "no_chat_template", "no default"),
        ("", "no_chat_template", "--chat-template"),
    ]:
        with pytest.raises(Problem, match=named) as caught:
            rendered(ModelTokenizer(model_folder, template))
        assert (status_of(caught.value), caught.value.code) == (400, code)


def test_a_chat_that_has_waited_too_long_is_not_rendered():
    with pytest.raises(Problem, match="--max-queue-wait") as caught:
        asyncio.run(Sandbox(max_wait=0).run(list))
    assert status_of(caught.value) == 429


def test_a_chats_options_reach_the_template(model_folder):
    extras = "{% if tools is not none %}{{ tools | tojson }}{% endif %}{{ mood }}{{ (documents or []) | length }}"
    tokenizer = ModelTokenizer(model_folder, extras + TEMPLATE)
    for options, expected in [
        ({"tools": []}, "0<s>[user]hi\n[assistant]"),
        ({"tools": [{"name": "é"}]}, '[{"name": "é"}]0<s>[user]hi\n[assistant]'),
        ({"template_kwargs": {"mood": "glad", "documents": [{}]}}, "glad1<s>[user]hi\n[assistant]"),
        ({"add_generation_prompt": False}, "0<s>[user]hi\n"),
        ({"continue_final_message": True}, "0<s>[user]hi"),
    ]:
        assert rendered(tokenizer, Chat(HI.messages, **options)) == expected


def test_template_variables_cannot_replace_the_template_or_its_input(model_folder):
    tokenizer = ModelTokenizer(model_folder)
    for name in ("chat_template", "tokenize", "messages", "tools", "return_assistant_tokens_mask", "self"):
        with pytest.raises(Problem, match=f"`{name}`") as caught:
            rendered(tokenizer, Chat(HI.messages, template_kwargs={name: "{{ 1 }}"}))
        assert status_of(caught.value) == 400


def test_an_adapters_template_comes_before_the_flags_and_the_bases(model_folder, sandbox):
    settings = json.loads((model_folder / "tokenizer_config.json").read_text())
    in_settings = {"tokenizer_config.json": json.dumps(settings | {"chat_template": "old way"}).encode("utf-8-sig")}
    for flag in (None, "the flag's"):
        tokenizers = TokenizerGroup(model_folder, flag)
        assert rendered(tokenizers.base) == (flag or "<s>[user]hi\n[assistant]")
        assert rendered(tokenizers.load({"chat_template.jinja": b"new way"}, sandbox)) == "new way"
        assert rendered(tokenizers.load(in_settings, sandbox)) == "old way"
        assert rendered(tokenizers.load({"generation_config.json": b"{}"}, sandbox)) == rendered(tokenizers.base)


@pytest.mark.parametrize("as_files", [True, False])
def test_a_bases_named_templates_are_read_as_transformers_reads_them(model_folder, tmp_path, as_files):
    base = shutil.copytree(model_folder, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    save_templates(base, NAMED, save_jinja_files=as_files)
    assert AutoTokenizer.from_pretrained(base).chat_template == NAMED
    for path in (*base.glob("*.json"), *base.rglob("*.jinja")):
        path.write_text(path.read_text(), "utf-8-sig", newline="\r\n")
    assert ModelTokenizer(base).chat_template == NAMED


def test_a_bases_template_may_be_its_processors(model_folder, tmp_path):
    base = shutil.copytree(model_folder, tmp_path / "base", ignore=shutil.ignore_patterns("*.jinja"))
    (base / "chat_template.json").write_text(json.dumps({"chat_template": "the processor's"}))
    assert rendered(ModelTokenizer(base)) == "the processor's"


def test_a_multimodal_model_ends_at_its_text_models_eos(tmp_path):
    make_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_5", "text_config": {"eos_token_id": 7}}))
    assert ModelTokenizer(tmp_path).eos_ids == {EOS, 7}


def test_a_text_model_whose_config_has_no_field_for_the_end(tmp_path):
    make_tokenizer().save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_vl"}))
    assert ModelTokenizer(tmp_path).model_eos is None


def test_the_bases_older_files_do_not_override_an_adapters_eos(model_folder, tmp_path, sandbox):
    base = shutil.copytree(model_folder, tmp_path / "base")
    (base / "special_tokens_map.json").write_text(json.dumps({"eos_token": "</s>"}))
    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.save_pretrained(tmp_path / "own")
    tokenizers = TokenizerGroup(base, None)
    own = tokenizers.load({path.name: path.read_bytes() for path in (tmp_path / "own").iterdir()}, sandbox)
    assert (tokenizers.base.eos_ids, own.eos_ids) == ({EOS}, {EOS, VOCAB})


def test_an_own_tokenizer_in_a_sandbox_encodes_and_decodes_as_transformers(model_folder, tmp_path, sandbox):
    tokenizer, words = make_tokenizer(), ["purr", " ", "é", "<tool>", "<|end|>", "</s>", "😀", "\n", "pur", "r"]
    tokenizer.add_tokens(["purr", AddedToken("<tool>", lstrip=True)])
    tokenizer.add_special_tokens({"eos_token": "<|end|>"})
    tokenizer.save_pretrained(tmp_path)
    own = TokenizerGroup(model_folder, None).load(
        {path.name: path.read_bytes() for path in tmp_path.iterdir()}, sandbox
    )
    assert own.has_own_tokenizer
    chance = random.Random(0)
    for _ in range(200):
        text, special = "".join(chance.choices(words, k=chance.randrange(12))), chance.random() < 0.5
        expected = tokenizer(text, add_special_tokens=special, return_offsets_mapping=True)
        tokens = own.tokenize(text, special, details=True)
        assert (tokens.ids, tokens.offsets) == (expected["input_ids"], expected["offset_mapping"])
        ids = [*tokens.ids, *chance.choices(range(len(tokenizer)), k=4)]
        assert own.backend.decode(ids, special) == tokenizer.decode(ids, skip_special_tokens=special)


def test_stored_files_with_a_setting_that_is_not_obeyed_are_refused_by_name(model_folder, sandbox):
    files = {"generation_config.json": b'{"temperature": 0.5, "num_beams": 4}'}
    with pytest.raises(Problem, match=r"cannot be obeyed.*num_beams") as caught:
        asyncio.run(TokenizerGroup(model_folder, None).of_adapter("key", files, False, sandbox))
    assert (status_of(caught.value), caught.value.code) == (422, "adapter_refused")


def test_a_failure_of_the_servers_disk_is_a_503_and_is_not_kept(model_folder, tmp_path, monkeypatch, sandbox):
    tokenizers, files = TokenizerGroup(model_folder, None), {"tokenizer_config.json": b'{"chat_template": "own"}'}
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))

    async def use():
        for attempt in (tokenizers.of_adapter("key", files, True, sandbox), tokenizers.base.tokenizer_file()):
            with pytest.raises(Problem, match="TMPDIR") as caught:
                await attempt
            assert status_of(caught.value) == 503
        (tmp_path / "missing").mkdir()
        return await tokenizers.of_adapter("key", files, True, sandbox)

    assert rendered(asyncio.run(use())) == "own"


def test_equal_tokenizers_share_a_file_that_lasts_as_long_as_they_do(model_folder):
    tokenizers = [ModelTokenizer(model_folder), ModelTokenizer(model_folder, "another template")]
    tokenizers[0].backend.add_tokens(["purr"])
    tokenizers[1].backend.add_tokens(["purr"])
    Path(asyncio.run(tokenizers[0].tokenizer_file())).unlink()  # as a cleaner of old files would
    [path] = {asyncio.run(tokenizer.tokenizer_file()) for tokenizer in tokenizers}
    assert Tokenizer.from_file(path).token_to_id("purr") == VOCAB
    tokenizers.clear()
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
    caplog.set_level(logging.WARNING, "transformers")
    ours = ModelTokenizer(folder).backend.pre_tokenizer.pre_tokenize_str("McDonald 123")
    assert not caplog.text
    assert ours == AutoTokenizer.from_pretrained(folder).backend_tokenizer.pre_tokenizer.pre_tokenize_str(
        "McDonald 123"
    )
    assert (len(ours) > 2, "fix_mistral_regex" in caplog.text) == (bool(fix), not fix)
