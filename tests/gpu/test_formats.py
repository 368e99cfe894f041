"""On a GPU, each quantized format's error against float32 PEFT is at most twice that of PEFT in bfloat16."""

import gc
import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from loramux.app.common.messages import EngineSettings
from loramux.base_model.decoder import Decoder
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.loader.names import INDEX
from tests.support.adapters.kinds import KINDS, Kind, misscaled
from tests.support.engine.harness import Harness
from tests.support.engine.wide_llama import RANKS, SCORED, rms
from tests.support.models.checkpoints import FORMATS, WHOLE_BLOCKS, scheme, schemes, write_quantized
from tests.support.models.quantized import round_activations
from tests.support.models.tiny import make_model, oracle_logprobs

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
# Narrower than a real model, so that a case takes seconds. The kernels' own tests have real widths.
SHAPE = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 2}
ADAPTERS = {"lora": RANKS["rank 16"], "dora": KINDS["dora"]}
# The other formats become the same forms in memory.
CASES = ["gptq", "gptq_desc_act", "gptq_v2_8_bits", "awq", "w8a8", "nvfp4_modelopt", "nf4", "mixed"]
FORMS = {name: FORMATS[name] for name in CASES} | {"fp8_block": WHOLE_BLOCKS}
FORMS["fp8 weight-only"] = FORMATS["fp8_block"]._replace(config=schemes(scheme("float-quantized", "float", 8)))


def write_model(folder, **shape):
    with torch.device(DEVICE):
        return make_model(folder, dtype=torch.bfloat16, attention_bias=True, **SHAPE | shape)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("source"))


@pytest.mark.parametrize(("name", "impl"), [*((name, "native") for name in FORMS), ("fp8_tensor", "transformers")])
def test_lora_dora_and_base_rows_in_one_batch(source, tmp_path, name, impl):
    form = (FORMATS | FORMS)[name]
    folder, plain = write_quantized(source, tmp_path, form, device=DEVICE)
    folders = {each: kind.write(plain, tmp_path / each) for each, kind in ADAPTERS.items()}
    sizes = {"adapter_memory": 64 << 20, "kv_memory": 16 << 20, "max_running": 4, "max_step_tokens": 384}
    settings = EngineSettings(model_folder=str(folder), model_impl=impl, device=DEVICE, dtype="bfloat16", **sizes)
    harness = Harness(settings, folders)
    names = [None, *folders]

    def wave(length, new):
        prompts = [Kind().prompt(plain, length, length + n) for n in range(len(names))]
        options = SCORED | {"prompt_logprobs": True, "max_new_tokens": new}
        return harness.run([harness.request(ids, each, **options) for each, ids in zip(names, prompts, strict=True)])

    def expected(adapter, dtype, results):
        oracle = Kind().oracle(plain, adapter, dtype, DEVICE) if adapter else Kind().base(plain, dtype, DEVICE)
        round_activations(oracle, form.rounding)
        return [result.expected(oracle_logprobs(oracle, result.ids)) for result in results]

    runs = {}
    for each, *results in zip(names, wave(120, 1), wave(40, 100), strict=True):
        found, exact = [result.logprobs for result in results], expected(folders.get(each), torch.float32, results)
        ours, theirs = rms(found, exact), rms(expected(folders.get(each), torch.bfloat16, results), exact)
        print(f"{name} {each}: {ours:.4f} against {theirs:.4f}")
        assert ours <= 2 * theirs, each
        runs[each] = found, results, 2 * theirs
    found, results, bound = runs["lora"]
    assert rms(found, expected(misscaled(folders["lora"], tmp_path / "off"), torch.float32, results)) > bound


def test_rounding_to_nf4_is_that_of_bitsandbytes_on_this_card(source):
    rounded, stored = Checkpoint(source, "nf4"), load_file(source / "model.safetensors", DEVICE)
    for module in [part.module for spec in rounded.linear_specs for part in spec.slices]:
        _, expected = FORMATS["nf4"].packer(module, stored[f"{module}.weight"].float())
        found = rounded.table(module, torch.float32, torch.device(DEVICE))
        assert (found != expected).float().mean() < 1e-3, module  # its reciprocal is approximate, which may tip a tie


def repeat_layer(folder, layers):
    tensors = load_file(folder / "model.safetensors")
    index = dict.fromkeys(tensors, "model.safetensors")
    for n in range(1, layers):
        layer = {key.replace(".0.", f".{n}."): tensor for key, tensor in tensors.items() if ".0." in key}
        save_file(layer, folder / f"{n}.safetensors")
        index |= dict.fromkeys(layer, f"{n}.safetensors")
    (folder / INDEX).write_text(json.dumps({"weight_map": index}))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))


def test_loading_needs_little_more_than_the_weights(tmp_path):
    source = write_model(tmp_path / "source", hidden_size=2048, intermediate_size=4096, num_hidden_layers=1)
    packed = [write_quantized(source, tmp_path / name, FORMS[name], device=DEVICE)[0] for name in ("gptq", "fp8_block")]
    for folder in (source, *packed):
        repeat_layer(folder, 32)
    ratios = []
    for checkpoint in (*map(Checkpoint, packed), *(Checkpoint(source, form) for form in ("fp8", "nf4", None))):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        decoder = Decoder(checkpoint, torch.bfloat16, torch.device(DEVICE, 0))
        ratios.append((torch.cuda.max_memory_allocated() - before) / (torch.cuda.memory_allocated() - before))
        del decoder
    shutil.rmtree(tmp_path)
    print("peak over final:", ratios)
    assert max(ratios) <= 1.15
