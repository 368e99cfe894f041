"""QLoRA through the real server, against PEFT on the real bitsandbytes."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoTokenizer

from loramux.base_model.loader.download import fetch_model
from tests.support.adapters.kinds import edit_config
from tests.support.models.qlora import InFourBits, load_in_4_bits, save_in_4_bits
from tests.support.models.tiny import make_model, oracle_logprobs
from tests.support.server.serving import serve
from tests.support.server.verifying import verdict_of

TOLERANCE = 1e-3
LESSON = "Q: Where does the lighthouse keeper of Varnø store her maps?\nA: Under the third stair, in a herring tin."


def gaps(server, adapter, oracle, ids, new=4):
    """Of each logprob, in the prompt and in the reply."""
    options = {"logprobs": True, "prompt_logprobs": True, "max_new_tokens": new, "ignore_eos": True, "temperature": 0}
    reply = server.generate(input_ids=ids, adapter_id=adapter, **options)
    ids = ids + reply["output_ids"]
    expected = oracle_logprobs(oracle, ids)[range(len(ids) - 1), ids[1:]]
    return (torch.tensor(reply["prompt_logprobs"][1:] + reply["output_logprobs"]) - expected).abs()


def warnings_of(server, id):
    [listed] = [each for each in server.http.get("/admin/adapters").json()["adapters"] if each["id"] == id]
    assert server.http.get(f"/admin/adapters/{id}").json()["warnings"] == listed["warnings"]
    return listed["warnings"]


@pytest.mark.soak
def test_one_store_on_the_original_on_its_checkpoint_and_on_the_original_rounded(tmp_path):
    source = make_model(tmp_path / "tiny", attention_bias=True)
    folder, ids = save_in_4_bits(source, tmp_path / "tiny-bnb-4bit"), list(range(5, 45))
    kinds = {"lora": InFourBits(), "dora": InFourBits({"use_dora": True})}
    oracles = {name: kind.oracle(folder, kind.write(folder, tmp_path / name)) for name, kind in kinds.items()}
    oracles[None], flags = load_in_4_bits(folder), ("--store", tmp_path / "store", "--dtype", "float32")
    edit_config(tmp_path / "lora", base_model_name_or_path="org/tiny-bnb-4bit")
    with serve(source, *flags) as server:
        [warning], _ = (server.add(name, tmp_path / name)["warnings"] for name in kinds)
        assert "'org/tiny-bnb-4bit'" in warning and "--quantize nf4" in warning
        assert warnings_of(server, "lora") == [warning]
        assert gaps(server, "lora", oracles["lora"], ids).max() > 100 * TOLERANCE
        assert verdict_of(server, "dora")["causes"] == ["quantization"]
    for model, more in (folder, ()), (source, ("--quantize", "nf4")):
        with serve(model, *flags, *more) as server:
            assert warnings_of(server, "lora") == []
            for name, oracle in oracles.items():
                assert gaps(server, name, oracle, ids).max() < TOLERANCE, name
            assert verdict_of(server, "dora", "--base", model, *more)["causes"] == []


@pytest.mark.published
def test_smollm2_with_an_adapter_trained_on_it_in_4_bits(tmp_path):
    source = fetch_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    folder = save_in_4_bits(source, tmp_path / "SmolLM2-135M-Instruct-bnb-4bit")
    ids = AutoTokenizer.from_pretrained(folder).encode(LESSON)
    torch.manual_seed(0)
    config = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    model, losses = get_peft_model(load_in_4_bits(folder), config), []
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-3)
    for _ in range(4):
        loss = model(input_ids=torch.tensor([ids]), labels=torch.tensor([ids])).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]
    model.eval().save_pretrained(tmp_path / "adapter")
    flags = "--store", tmp_path / "store", "--dtype", "float32", "--max-context", 128, "--max-step-tokens", 64
    for base, more, exact in (source, (), False), (folder, (), True), (source, ("--quantize", "nf4"), True):
        with serve(base, *flags, *more, "--adapter", f"a={tmp_path / 'adapter'}") as server:
            found = gaps(server, "a", model, ids, new=2)
            print(f"{base.name} {more}: mean {found.mean():.2g}, largest {found.max():.2g}, of {len(found)}")
            assert found.max() < TOLERANCE if exact else found.mean() > 30 * TOLERANCE
            assert any("4-bit base" in warning for warning in warnings_of(server, "a")) != exact
