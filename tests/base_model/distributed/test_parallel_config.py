"""Which numbers of ranks divide a model, and that cutting a weight changes none of its values."""

import random
from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig

from loramux.app.common.messages import EngineSettings
from loramux.app.engine.distributed.orders import split_of
from loramux.app.engine.support.gpu import check_shapes
from loramux.base_model.config import ModelRejected, MoEConfig
from loramux.base_model.distributed.checkpoint import ShardedCheckpoint
from loramux.base_model.distributed.columns import take_columns
from loramux.base_model.distributed.decoder import TensorParallelDecoder
from loramux.base_model.distributed.parallel_config import ParallelConfig
from loramux.base_model.loader.checkpoint import CPU, Checkpoint
from loramux.base_model.loader.hf_config import read_config
from loramux.base_model.loader.linear import load_weights
from loramux.base_model.quantization.weights import BlockFp8, WeightOnly
from loramux.kernels.gemm.packing import pack, pack_fp4, pack_mxfp4, packed_gemm
from tests.support.models.checkpoints import FORMATS, WHOLE_BLOCKS, write_quantized
from tests.support.models.experts import edit_weights, make_moe
from tests.support.models.hybrids import make_hybrid
from tests.support.models.model_files import edit_config

MIXTURE = {"heads": 8, "experts": MoEConfig(6, 2, 20, (0, 1))}


@pytest.mark.parametrize(
    ("split", "changes", "message"),
    [
        (ParallelConfig(3), {}, r"--tensor-parallel 3 does not divide this model's 4 attention heads.*: 1, 2, 4\.$"),
        (ParallelConfig(4), {"heads": 12, "kv_heads": 3, "intermediate": 96}, r"3 KV heads.*: 1, 3, 6, 12\.$"),
        (ParallelConfig(4), {"intermediate": 170}, r"MLP width of 170\..*: 1, 2\.$"),
        (ParallelConfig(2, unit=16), {}, r"MLP width of 176 into multiples of 16.*: 1\.$"),
        (ParallelConfig(8), MIXTURE, r"experts' width of 20.*: 1, 2, 4\.$"),
        (ParallelConfig(4, whole_experts=True), MIXTURE, r"6 experts.*: 1, 2\.$"),
        (ParallelConfig(4, whole_experts=True, whole_attention=True), MIXTURE, r"6 experts.*: 1, 2, 3, 6\.$"),
        (ParallelConfig(2, whole_attention=True), {}, "--data-parallel-attention .* dense"),
        (ParallelConfig(1, whole_experts=True), MIXTURE, "--expert-parallel .* Set --tensor-parallel"),
        (ParallelConfig(2, whole_experts=True), {}, "--expert-parallel .* dense"),
    ],
)
def test_a_size_that_does_not_divide_names_those_that_do(model_folder, split, changes, message):
    with pytest.raises(ModelRejected, match=message):
        split.check(replace(read_config(model_folder), **changes))


@pytest.mark.parametrize("model_type", ["gpt_oss", "deepseek_v3", "qwen3_5_moe_text", "qwen3_next"])
def test_the_large_models_divide_among_gpus(tmp_path, model_type):
    """transformers' defaults are the sizes of a published model, such as gpt-oss-120b and DeepSeek V3."""
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    whole = read_config(tmp_path)

    def weights(specs):
        return sum(spec.inputs * spec.outputs * (spec.experts or 1) for spec in specs)

    for ranks in 2, 4, 8:
        settings = EngineSettings(model_folder="", device="cuda", tensor_parallel=ranks, expert_parallel=ranks == 8)
        shard = split_of(settings).shard(whole, ranks - 1)
        check_shapes(settings, shard.config)
        assert weights(shard.linear_specs) < 1.1 * weights(whole.linear_specs) / ranks


@pytest.mark.parametrize(("key_width", "whole_blocks"), [(128, True), (64, False)])
def test_each_section_of_a_module_keeps_its_own_blocks_scales(tmp_path, key_width, whole_blocks):
    """With keys of 64, a rank's queries and keys fill one block together, but come from two."""
    sizes = {"hidden_size": 256, "linear_key_head_dim": key_width, "linear_value_head_dim": 64}
    model, module = make_hybrid(tmp_path, **sizes), "model.layers.0.linear_attn.in_proj_qkv"

    def quantize(tensors):
        packed, _ = WHOLE_BLOCKS.packer(module, tensors.pop(f"{module}.weight"))
        return tensors | {f"{module}.{suffix}": tensor for suffix, tensor in packed.items()}

    edit_config(edit_weights(model, quantize), quantization_config=WHOLE_BLOCKS.config)
    sections = Checkpoint(model).weight(module).split([2 * key_width, 2 * key_width, 256])
    parts = load_weights(ShardedCheckpoint(model, None, ParallelConfig(2), 1), module, torch.float32, CPU)
    assert isinstance(parts[0], BlockFp8) == whole_blocks
    assert torch.cat([part.dequantized() for part in parts]).equal(torch.cat([each.chunk(2)[1] for each in sections]))


def test_reordered_experts_are_only_held_whole(tmp_path):
    model = make_moe(tmp_path / "model", "qwen3_moe", moe_intermediate_size=64, num_experts=4)
    folder, _ = write_quantized(model, tmp_path, FORMATS["gptq_desc_act"])

    def load(split):
        return TensorParallelDecoder(
            ShardedCheckpoint(folder, None, split, 1), torch.float32, torch.device("cpu"), False
        )

    assert load(ParallelConfig(2, whole_experts=True)).layers[1].moe.experts.weights.experts == 2
    with pytest.raises(ModelRejected, match=r"desc_act.*--expert-parallel"):
        load(ParallelConfig(2))


@pytest.mark.parametrize("code", ["int4", "int8", "fp8", "fp4", "mxfp4", "nf4", "bnb_fp4"])
def test_the_parts_of_a_packed_weight_hold_its_values(code):
    for seed in range(25):
        choose = random.Random(seed).choice
        torch.manual_seed(seed)
        ranks, width, group = choose([2, 3, 4]), choose([8, 24, 48, 64, 128]), choose([16, 32, 128, 512])
        inputs = ranks * width
        codes = torch.randint(16 if "4" in code else 120, (5, inputs), dtype=torch.uint8)
        if code == "fp4":
            weight = pack_fp4(codes, torch.rand(5, -(-inputs // 16)).to(torch.float8_e4m3fn), torch.tensor(0.3))
        elif code == "mxfp4":
            weight = pack_mxfp4(codes, torch.randint(120, 130, (5, -(-inputs // 32)), dtype=torch.uint8))
        else:
            scales = torch.randn(5, -(-inputs // group))
            weight = pack(code, codes, scales, group, torch.randint(16, scales.shape, dtype=torch.uint8))
            weight = replace(weight, order=choose([None, torch.randperm(inputs).int()]))
        parts = [take_columns(WeightOnly(weight), slice(n * width, (n + 1) * width)).packed for n in range(ranks)]
        values = torch.cat([packed_gemm(torch.eye(width), part, None).T for part in parts], 1)
        assert values.equal(weight.dequantized()), seed
