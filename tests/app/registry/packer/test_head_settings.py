"""What registering and `loramux check` make of a folder with a head, and which such folders they refuse."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoTokenizer
from typer.testing import CliRunner

from loramux.app.cli.main import app
from loramux.app.common.heads import Head
from loramux.app.registry.packer.inspector import Inspector
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.lora.adapter import AdapterRejected
from tests.support.adapters.heads import make_classifier, make_value_model
from tests.support.adapters.kinds import edit_config, edit_tensors
from tests.support.adapters.trained_heads import PAIR_TEMPLATE, cross_encoder
from tests.support.models.tiny import BOS, EOS

SCORE = "base_model.model.score.weight"
NAMES = {"0": "billing", "1": "délai", "2": "<b>other</b>"}


@pytest.fixture(scope="module")
def inspect(model_folder):
    return Inspector(Checkpoint(model_folder), str(model_folder), torch.bfloat16, 1024).inspect


@pytest.fixture(scope="module")
def saved(model_folder, tmp_path_factory):
    root = tmp_path_factory.mktemp("saved")
    make_classifier(model_folder, root / "classifier")
    make_value_model(model_folder, root / "value")
    return root


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved / "classifier", tmp_path / "adapter")


def refusal(inspect, folder):
    with pytest.raises(AdapterRejected) as raised:
        inspect(folder)
    return str(raised.value)


def write_config(folder, **fields):
    (folder / "config.json").write_text(json.dumps(fields))


def test_peft_alone_saves_no_names_and_no_pad_token(inspect, folder):
    summary = inspect(folder)
    assert summary.head == Head(kind="sequence", labels=("LABEL_0", "LABEL_1", "LABEL_2"), activation="softmax")
    assert ("score" in summary.modules, summary.head_files) == (True, ())
    assert ["pad token" in warning for warning in summary.warnings] == [True]


@pytest.mark.parametrize(
    ("problem", "activation"),
    [("regression", "none"), ("multi_label_classification", "sigmoid"), ("single_label_classification", "softmax")],
)
def test_a_config_names_the_labels_and_the_activation(inspect, folder, problem, activation):
    fields = {"id2label": dict(reversed(NAMES.items())), "problem_type": problem, "text_config": {"pad_token_id": 5}}
    (folder / "config.json").write_text(json.dumps(fields, indent=2, ensure_ascii=False), "utf-8-sig", newline="\r\n")
    summary = inspect(folder)
    assert summary.head == Head(kind="sequence", labels=(*NAMES.values(),), activation=activation, pad_token_id=5)
    assert (summary.head_files, summary.text_files, summary.warnings) == (("config.json",), [], [])


def test_the_pad_token_is_the_configs_or_the_tokenizers_or_the_bases(inspect, model_folder, folder, tmp_path):
    base = shutil.copytree(model_folder, tmp_path / "base")
    AutoConfig.from_pretrained(base, pad_token_id=9).save_pretrained(base)
    assert Inspector(Checkpoint(base), "base", torch.float32, 8).inspect(folder).head.pad_token_id == 9
    AutoTokenizer.from_pretrained(model_folder, pad_token="</s>").save_pretrained(folder)
    shutil.copy(model_folder / "config.json", folder)  # as some trainers do
    summary = inspect(folder)
    assert (summary.head.pad_token_id, len(summary.head.labels), summary.text_files) == (EOS, 3, [])
    assert "tokenizer_config.json" in summary.head_files
    write_config(folder, pad_token_id=BOS)
    assert inspect(folder).head.pad_token_id == BOS


@pytest.mark.parametrize(("task", "kind"), [("SEQ_CLS", "sequence"), ("TOKEN_CLS", "token")])
def test_without_a_task_type_the_models_class_tells(inspect, model_folder, tmp_path, task, kind):
    make_classifier(model_folder, tmp_path / "kept", task, task_type=None, modules_to_save=["score"])
    assert inspect(tmp_path / "kept").head.kind == kind
    make_classifier(model_folder, tmp_path / "lost", task, task_type=None)
    assert "never saved" in refusal(inspect, tmp_path / "lost")
    make_classifier(model_folder, tmp_path / "adapted", task, task_type=None, target_modules=["q_proj", "score"])
    assert "low-rank update" in refusal(inspect, tmp_path / "adapted")


@pytest.mark.parametrize(
    ("load", "task"),
    [
        (AutoModelForCausalLM, None),
        (AutoModelForCausalLM, "CAUSAL_LM"),
        (AutoModel, None),
        (AutoModel, "FEATURE_EXTRACTION"),
    ],
)
def test_an_adapter_that_writes_or_embeds_is_never_taken_for_a_classifier(inspect, model_folder, tmp_path, load, task):
    """Not even with the modules to save and the config.json of a recipe for classifiers."""
    config = LoraConfig(task_type=task, target_modules=["q_proj"], modules_to_save=["classifier", "score"])
    get_peft_model(load.from_pretrained(model_folder), config).save_pretrained(tmp_path)
    write_config(tmp_path, architectures=["LlamaForSequenceClassification"], id2label=NAMES)
    summary = inspect(tmp_path)
    assert (summary.head, summary.head_files) == (None, ())


@pytest.mark.parametrize(
    ("change", "cause", "cure"),
    [
        (lambda f: edit_tensors(f, lambda t: {k: t[k] for k in t if k != SCORE}), "never saved", "modules_to_save"),
        (lambda f: edit_tensors(f, lambda t: t | {SCORE: t[SCORE] * torch.inf}), "infinite", "earlier checkpoint"),
        (lambda f: edit_tensors(f, lambda t: t | {SCORE: torch.ones(3, 32)}), "[labels, 64]", "another base"),
        (lambda f: edit_tensors(f, lambda t: t | {SCORE: torch.ones(0, 64)}), "ZeRO-3", "Gather"),
        (lambda f: edit_tensors(f, lambda t: t | {SCORE: torch.ones(4097, 64)}), "4,096", "embeddings"),
        (lambda f: edit_tensors(f, lambda t: t | {"score.bias": torch.ones(2)}), "disagree on its labels", "again"),
        (lambda f: edit_config(f, task_type="CAUSAL_LM"), "nothing says", "SEQ_CLS or TOKEN_CLS"),
        (lambda f: edit_config(f, alora_invocation_tokens=[5]), "aLoRA", "Train it as LoRA"),
        (lambda f: write_config(f, id2label={"0": "no", "1": "yes"}), "3 labels", "save_pretrained"),
        (lambda f: write_config(f, id2label=NAMES | {"0": "x" * 201}), "id2label", "Correct it"),
        (lambda f: write_config(f, problem_type="ranking"), "ranking", "Correct it"),
        (lambda f: write_config(f, pad_token_id=2**70), "pad_token_id", "Correct it"),
        (lambda f: (f / "config.json").write_text("{"), "config.json", "Correct it"),
    ],
)
def test_refusals(inspect, folder, change, cause, cure):
    change(folder)
    message = refusal(inspect, folder)
    assert cause in message and cure in message


def test_a_value_head_in_each_file_and_other_files_of_that_name(inspect, saved, tmp_path):
    folder = shutil.copytree(saved / "value", tmp_path / "value")
    trls, value = folder / "pytorch_model.bin", Head(kind="value", labels=("value",), activation="none")
    assert (inspect(folder).head, inspect(folder).head_files) == (value, (trls.name,))
    tensors = torch.load(trls)
    for content in b"version https://git-lfs", trls.read_bytes() + bytes(1 << 20):
        trls.write_bytes(content)
        assert inspect(folder).head is None
    save_file(tensors, folder / "value_head.safetensors")
    assert (inspect(folder).head, inspect(folder).head_files) == (value, ("value_head.safetensors",))
    save_file({"v_head.weight": torch.ones(1, 64)}, folder / "value_head.safetensors")
    assert "v_head.summary.weight" in refusal(inspect, folder)


def test_cross_encoders_that_cannot_be_served(inspect, model_folder, tmp_path):
    def save(name, *token_ids, **options):
        model = cross_encoder(model_folder, token_ids, template=PAIR_TEMPLATE, **options)
        model.add_adapter(LoraConfig(task_type="CAUSAL_LM" if token_ids else "SEQ_CLS"))
        model.save_pretrained(str(tmp_path / name), create_model_card=False)
        return tmp_path / name

    assert "never saved" in refusal(inspect, save("lost"))  # the library's own load draws a new head
    assert "token 9999" in refusal(inspect, save("beyond", 9999))
    folder = save("odd", 5, 6, activation_fn=torch.nn.Mish())
    assert "Mish" in refusal(inspect, folder)
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*modules, {"path": "2_Own", "type": "custom.Own"}]))
    assert "custom.Own" in refusal(inspect, folder)


def test_check_shows_the_head(model_folder, folder):
    write_config(folder, id2label=NAMES, pad_token_id=EOS)
    shown = CliRunner().invoke(app, ["check", str(model_folder), str(folder)]).stdout
    assert "sequence: billing, délai, <b>other</b>; activation softmax; pad token 1" in shown
    listed = json.loads(CliRunner().invoke(app, ["check", str(model_folder), str(folder), "--json"]).stdout)
    assert listed["head"]["labels"] == [*NAMES.values()]
