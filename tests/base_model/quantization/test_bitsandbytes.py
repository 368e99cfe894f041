"""bitsandbytes checkpoints and `--quantize nf4`, against bitsandbytes itself with transformers and PEFT."""

import json
import random
import shutil
from functools import partial

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, quantize_4bit
from bitsandbytes.nn import Linear4bit
from peft import PeftModel
from safetensors.torch import load_file
from transformers import AutoModelForImageTextToText

from loramux.app.registry.packer.base_sampler import sample_base
from loramux.app.registry.store.base_samples import first_difference
from loramux.base_model.config import ModelRejected
from loramux.base_model.decoder import Decoder
from loramux.base_model.loader.checkpoint import CPU, Checkpoint
from loramux.base_model.quantization.weights import Dense
from loramux.base_model.specs.linear import of_expert
from loramux.base_model.vision.weights import TowerWeights
from loramux.lora.adapter import AdapterRejected
from loramux.lora.mix import mix_adapters
from loramux.lora.peft.saved import open_adapter
from tests.support.adapters.kinds import Kind, edit_tensors
from tests.support.engine.top_logprobs import SCORING, error, start
from tests.support.models import experts, families, gemma, hybrids, images, latent, listed_families
from tests.support.models.checkpoints import FORMATS, FOUR_BITS, bitsandbytes, write_quantized
from tests.support.models.experts import edit_weights
from tests.support.models.gpt_oss import make_gpt_oss
from tests.support.models.model_files import edit_config
from tests.support.models.qlora import InFourBits, load_in_4_bits, save_in_4_bits, scales_as_on_a_gpu
from tests.support.models.tiny import load_oracle, make_model, oracle_logprobs

SOAK = pytest.mark.soak
Q, DOWN = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.down_proj"
STATE = f"{Q}.weight.quant_state.bitsandbytes__nf4"
TOLERANCE = 1e-4


@pytest.fixture(scope="module")
def saved(model_folder, tmp_path_factory):
    """Its down projections have 176 inputs, so their blocks run across rows."""
    return save_in_4_bits(model_folder, tmp_path_factory.mktemp("nf4") / "model")


def modules_of(checkpoint):
    for spec in checkpoint.linear_specs:
        for module, _ in spec.slices:
            yield from [of_expert(module, n) for n in range(spec.experts)] or [module]


def assert_same_weights(one, other):
    for module in modules_of(one):
        assert one.weight(module).equal(other.weight(module)), module


def assert_served_as(oracle, folder, adapter=None, **settings):
    harness = start(folder, {"a": adapter} if adapter else {}, **settings)
    [result] = harness.run([harness.request(range(5, 25), adapter and "a", **SCORING)])
    assert error(result, oracle_logprobs(oracle, result.ids)) < TOLERANCE


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        (torch.float32, {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False}),  # transformers' defaults
        (torch.bfloat16, {"bnb_4bit_quant_storage": torch.bfloat16}),  # for FSDP
        (torch.float16, {"llm_int8_skip_modules": ["model.layers.1.mlp", "layers.0.self_attn.k_proj"]}),  # and the head
    ],
)
def test_what_transformers_saves_has_its_weights_bit_for_bit(model_folder, tmp_path, dtype, options):
    folder = save_in_4_bits(model_folder, tmp_path / "model", dtype, **options)
    checkpoint, model = Checkpoint(folder), load_in_4_bits(folder, dtype)
    for name in [*modules_of(checkpoint), "lm_head"]:
        packed = isinstance(module := model.get_submodule(name), Linear4bit)
        assert checkpoint.is_quantized(name) == packed
        expected = dequantize_4bit(module.weight.data, module.weight.quant_state) if packed else module.weight
        assert checkpoint.weight(name).to(dtype).equal(expected), name
    Decoder(Checkpoint(folder), torch.float32, CPU)  # which leaves no tensor unread


def test_any_block_size_storage_and_width_in_any_runs_of_rows(tmp_path):
    storages = [torch.uint8, torch.int8, torch.float16, torch.bfloat16, torch.float32]
    for seed, width in enumerate([256, 176, 96, 72, 40]):
        choose = random.Random(seed).choice
        source = make_model(tmp_path / f"source{seed}", intermediate_size=width, num_hidden_layers=1)

        def packer(name, weight, choose=choose):
            options = {"blocksize": choose([32, 64, 128, 1024]), "quant_type": choose(["nf4", "fp4"])}
            options |= {"quant_storage": choose(storages), "compress_statistics": choose([False, True])}
            return bitsandbytes(name, weight, **options)

        form = FORMATS["nf4"]._replace(packer=packer)
        checkpoint, plain = map(Checkpoint, write_quantized(source, tmp_path / str(seed), form, fused=seed % 2))
        for module in modules_of(checkpoint):
            blocks = list(checkpoint.blocks(module, CPU, choose(range(100, 3000))))
            assert torch.cat([block.dequantized() for block in blocks]).equal(plain.weight(module)), (seed, module)
            assert isinstance(blocks[0], Dense) == (module == DOWN and width % 16 > 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
def test_rounding_at_load_is_bitsandbytes_own(tmp_path, monkeypatch, dtype):
    """With a row of zeros, an outlier, and a module that is scanned in several pieces."""

    def spoil(tensors):
        tensors[f"{DOWN}.weight"][3], tensors[f"{DOWN}.weight"][70, 5] = 0, 9
        return tensors

    monkeypatch.setattr("loramux.base_model.quantization.nf4.SCAN_VALUES", 1 << 16)
    source = make_model(tmp_path, dtype=dtype, hidden_size=256, intermediate_size=1040, num_hidden_layers=1)
    weight = load_file(edit_weights(source, spoil) / "model.safetensors")[f"{DOWN}.weight"].float()

    def theirs(double):
        return dequantize_4bit(*quantize_4bit(weight, quant_type="nf4", compress_statistics=double))

    assert Checkpoint(source, "nf4-single").weight(DOWN).equal(theirs(False))
    ours = Checkpoint(source, "nf4").weight(DOWN)
    with scales_as_on_a_gpu():
        assert ours.equal(theirs(True))
    assert (ours != theirs(True)).float().mean() < 0.05  # the CPU's kernel takes a neighbour for a few scales
    assert (ours != theirs(False)).float().mean() > 0.5


FAMILIES = {name: partial(families.make_family, model_type=name, **own) for name, own in families.MODELS.items()}
FAMILIES |= {name: partial(experts.make_moe, family=name) for name in experts.MODELS}
FAMILIES |= {f"deepseek {name}": partial(latent.make_mla, name=name) for name in latent.MODELS}
FAMILIES |= {f"gemma {name}": partial(gemma.write_gemma, config=gemma.text_config(name)) for name in gemma.LAYOUTS}
FAMILIES |= {"qwen3_5": partial(hybrids.make_hybrid, sparse=True), "gpt_oss": make_gpt_oss}
FAMILIES |= {name: partial(listed_families.make_listed, name=name) for name in listed_families.MODELS}


@pytest.mark.parametrize("family", [pytest.param(name, marks=() if name == "phi3" else SOAK) for name in FAMILIES])
def test_every_family_is_rounded_where_transformers_rounds_it(tmp_path, family):
    source = FAMILIES[family](tmp_path / "source")
    folder = save_in_4_bits(source, tmp_path / "model")
    assert_same_weights(Checkpoint(folder), Checkpoint(source, "nf4"))
    assert first_difference(sample_base(source), sample_base(folder)) is None
    kind = InFourBits({"target_modules": ["o_proj"], "use_dora": True})
    adapter = kind.write(folder, tmp_path / "adapter")
    assert_served_as(kind.oracle(folder, adapter), folder, adapter)


@SOAK
@pytest.mark.parametrize("model_type", ["olmo2", "starcoder2", "gpt_neox"])
def test_a_model_that_transformers_runs(tmp_path, model_type):
    source = families.make_family(tmp_path / "source", model_type)
    folder = save_in_4_bits(source, tmp_path / "model")
    kind = InFourBits({"target_modules": "all-linear"})
    adapter = kind.write(folder, tmp_path / "adapter")
    assert_served_as(oracle := kind.oracle(folder, adapter), folder, adapter)
    assert_served_as(oracle, source, adapter, quantize="nf4")
    assert first_difference(sample_base(source), sample_base(folder)) is None


@SOAK
@pytest.mark.parametrize("storage", [torch.uint8, torch.float32])
def test_the_vision_tower(tmp_path, storage):
    source, loader = images.make_seeing(tmp_path / "source"), AutoModelForImageTextToText
    folder = save_in_4_bits(source, tmp_path / "model", loader=loader, bnb_4bit_quant_storage=storage)
    config, model = Checkpoint(folder).config, load_in_4_bits(folder, loader=loader)
    stored, _ = TowerWeights(folder, config).load(torch.float32, CPU)
    rounded, _ = TowerWeights(source, Checkpoint(source).config, "nf4").load(torch.float32, CPU)
    torch.testing.assert_close(rounded, stored, rtol=0, atol=0)
    packed = {name: each for name, each in model.named_modules() if isinstance(each, Linear4bit) and "visual" in name}
    assert len(packed) == 10
    for name, module in packed.items():
        [ours] = [weight for key, weight in stored.items() if name.endswith(key)]
        assert ours.equal(dequantize_4bit(module.weight.data, module.weight.quant_state)), name
    assert first_difference(sample_base(source), sample_base(folder)) is None


def test_a_mix_with_dora_is_the_same_on_a_checkpoint_and_on_its_rounded_original(model_folder, saved, tmp_path):
    folders = [InFourBits({"use_dora": dora}).write(saved, tmp_path / str(dora), dora) for dora in (False, True)]
    oracle = InFourBits().oracle(saved, folders[1])
    assert_served_as(oracle, model_folder, folders[1], quantize="nf4", deterministic=True)
    with pytest.raises(AssertionError):
        assert_served_as(oracle, model_folder, folders[1], quantize="nf4-single")
    other, checkpoint = InFourBits().write(saved, tmp_path / "other", 2), Checkpoint(saved)
    oracle = PeftModel.from_pretrained(load_in_4_bits(saved), folders[0], "a")
    oracle.load_adapter(other, "b", strict_adapter_check="ignore")
    oracle.add_weighted_adapter(["a", "b"], [0.7, -0.4], "mix", "cat")
    oracle.set_adapter("mix")
    parts = [(open_adapter(folder, checkpoint, 64), weight) for folder, weight in ((folders[0], 0.7), (other, -0.4))]
    assert_served_as(oracle.eval(), saved, mix_adapters(parts, checkpoint, 64))


def packed_as(name, weight):
    """bitsandbytes' tensors for a parameter of that name, and their value."""
    tensors, value = bitsandbytes(name, weight.contiguous())
    return {name + key.removeprefix("weight"): tensor for key, tensor in tensors.items()}, value


@pytest.mark.parametrize("skipped", [None, "experts.3.down_proj"], ids=["all", "one left in 16 bits"])
def test_a_module_for_each_expert_as_transformers_4_saved_them(tmp_path, skipped):
    source = experts.make_moe(tmp_path / "source", "qwen3_moe", moe_intermediate_size=48, num_experts=4)
    form = FORMATS["nf4"]._replace(
        packer=lambda name, w: None if skipped and skipped in name else bitsandbytes(name, w)
    )
    folder, plain = write_quantized(source, tmp_path, form)
    adapter = experts.EVERYTHING_APART.write(plain, tmp_path / "adapter")
    assert_served_as(experts.EVERYTHING_APART.oracle(plain, adapter), folder, adapter)
    weights = Decoder(Checkpoint(folder), torch.float32, CPU).layers[1].moe.experts.weights
    assert (weights.gate_up[0].code, weights.down[0].code) == ("packed nf4", "16 bits" if skipped else "packed nf4")


def test_stacks_of_experts_as_unsloth_saves_them(tmp_path):
    """There are as many experts as a table has values, and one's scales begin inside a block of the second level."""
    source = experts.make_moe(tmp_path / "source", "qwen3_moe", moe_intermediate_size=48, num_experts=16)
    oracle = load_oracle(source)

    def stack(tensors):
        tensors = {key: tensor for key, tensor in tensors.items() if ".experts." not in key}
        for name, weight in oracle.named_parameters():
            if ".experts." in name:
                packed, weight.data = packed_as(name, weight.data)
                tensors |= packed
        return tensors

    folder = edit_config(
        edit_weights(shutil.copytree(source, tmp_path / "model"), stack), quantization_config=FOUR_BITS
    )
    assert_served_as(oracle, folder)
    assert first_difference(sample_base(source), sample_base(folder)) is None


def test_gpt_oss_as_unsloth_saves_it(tmp_path):
    source = make_gpt_oss(tmp_path / "source")
    oracle = load_oracle(source)

    def apart(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            for n, part in enumerate(tensors.pop(name)):
                if name.endswith("_bias"):
                    tensors[f"{name.removesuffix('_bias')}s.{n}.bias"] = part.clone()
                else:
                    packed, value = packed_as(f"{name}s.{n}.weight", part.T)
                    tensors |= packed
                    oracle.get_parameter(name).data[n] = value.T
        return {name.replace(".router.", ".router.linear."): tensor for name, tensor in tensors.items()}

    def whole(tensors):
        return tensors | packed_as(name := "model.layers.0.mlp.experts.down_proj", tensors[name])[0]

    def write(edit):
        copy = shutil.copytree(source, tmp_path / edit.__name__)
        return edit_config(edit_weights(copy, edit), quantization_config=FOUR_BITS)

    assert_served_as(oracle, folder := write(apart))
    assert first_difference(sample_base(source), sample_base(folder)) is None
    adapter = Kind({"target_modules": ["o_proj"]}).write(source, tmp_path / "adapter")
    moved = "self_attn.o_proj", "mlp.experts.down_projs.0"
    edit_tensors(adapter, lambda tensors: {key.replace(*moved): tensor for key, tensor in tensors.items()})
    with pytest.raises(AdapterRejected, match="down_projs"):
        open_adapter(adapter, Checkpoint(folder), 64)
    with pytest.raises(ModelRejected, match=r"down_proj .* along its outputs"):
        Decoder(Checkpoint(write(whole)), torch.float32, CPU)


def test_a_scale_that_double_quantization_makes_negative_is_still_the_same_base(model_folder, tmp_path):
    def nearly_dead(tensors):
        tensors[f"{Q}.weight"][20:40] *= torch.logspace(-3, -1, 20)[:, None]
        return tensors

    def reverse(tensors):
        tensors[f"{Q}.weight.absmax"][30] *= -1
        return tensors

    source = edit_weights(shutil.copytree(model_folder, tmp_path / "source"), nearly_dead)
    folder = edit_weights(save_in_4_bits(source, tmp_path / "model", bnb_4bit_use_double_quant=False), reverse)
    assert first_difference(sample_base(source), sample_base(folder)) is None


def with_state(**changes):
    def edit(tensors):
        state = json.loads(tensors[STATE].numpy().tobytes()) | changes
        return tensors | {STATE: torch.tensor(list(json.dumps(state).encode()), dtype=torch.uint8)}

    return edit


def with_tensor(name, change):
    return lambda tensors: tensors | {name: change(tensors[name])}


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (with_state(shape=[32, 128]), r"describes a weight of \[32, 128\], but config.json makes it \[64, 64\]"),
        (with_state(blocksize=0), "has blocks of 0"),
        (with_state(blocksize=128), r"absmax .* is \[64\], but config.json makes it \[32\]"),
        (with_state(quant_type="af4"), "cannot be read.*af4"),
        (with_state(nested_blocksize=None), "absmax .* holds torch.uint8"),
        (with_tensor(STATE, lambda state: state[:-3]), "cannot be read"),
        (with_tensor(f"{Q}.weight", lambda weight: weight[1:]), "has 2047 bytes, and 4096 weights take 2048"),
        (with_tensor(f"{Q}.weight.quant_map", lambda table: table.flip(0)), "does not hold the values of nf4"),
        (
            lambda tensors: {key: each for key, each in tensors.items() if "nested_absmax" not in key},
            "lacks the tensor",
        ),
    ],
)
def test_damage_is_named(saved, tmp_path, damage, cause):
    with pytest.raises(ModelRejected, match=cause):
        Checkpoint(edit_weights(shutil.copytree(saved, tmp_path / "model"), damage)).weight(Q)


def test_a_config_that_does_not_fit_is_named(saved, tmp_path):
    folder = shutil.copytree(saved, tmp_path / "model")
    with pytest.raises(ModelRejected, match="quantized already"):
        Checkpoint(folder, "nf4")
    with pytest.raises(ModelRejected, match="'af4' is not supported"):
        Checkpoint(edit_config(folder, quantization_config=FOUR_BITS | {"bnb_4bit_quant_type": "af4"}))
    with pytest.raises(ModelRejected, match="does not name bitsandbytes"):
        Checkpoint(edit_config(folder, ["quantization_config"])).weight(Q)
