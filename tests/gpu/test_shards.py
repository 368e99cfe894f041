"""Two ranks on one GPU, against PEFT: the GPU's kernels on each family's shards, with gloo in NCCL's place."""

import os
from functools import partial

import pytest
import torch

from loramux.app.common.child_process import python_module
from loramux.app.engine.distributed import workers
from tests.support.adapters.kinds import Kind
from tests.support.engine.harness import Harness
from tests.support.engine.one_gpu import share_one_gpu
from tests.support.engine.parity import check_parity
from tests.support.engine.ranks import SPLITS, group_of
from tests.support.models import gemma, gpu_shapes, hybrids, latent
from tests.support.models.experts import ATTENTION, PROJECTIONS, ROUTERS, STACKS, Apart, Eager, stacked
from tests.support.models.gpt_oss import make_gpt_oss, to_mxfp4
from tests.support.models.listed_families import NEMOTRON_STACKS, kinds_of, make_listed
from tests.support.paths import ROOT

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"


@pytest.fixture(scope="module")
def check(model_folder):
    """As `check_parity`, on two ranks."""
    with pytest.MonkeyPatch.context() as patch:
        share_one_gpu(patch)
        patch.setattr(workers, "COMMAND", python_module("tests.support.engine.one_gpu"))
        patch.setattr(workers, "_own_gpu_first", lambda *_: {})
        patch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
        with group_of(2, model_folder, device=DEVICE, host_bytes=256 << 20) as group:
            yield partial(check_parity, device=DEVICE, start=partial(Harness, ranks=group), tensor_parallel=2)


@pytest.mark.parametrize("split", ["tensor", "both"])
def test_qwen3_5(check, tmp_path, split):
    with torch.device(DEVICE):
        model = hybrids.make_hybrid(tmp_path / "model", True, torch.bfloat16, **gpu_shapes.HYBRID_SPARSE)
    strong = Kind(gpu_shapes.STRONG_HYBRID | {"target_modules": hybrids.SHARED, "target_parameters": STACKS})
    others = {name: hybrids.SPARSE_KINDS[name] for name in ("dora", "norms")}
    check(f"Qwen3.5, {split}", model, strong, others, loader=Eager, length=400, kv_memory=256 << 20, **SPLITS[split])


def test_gpt_oss(check, tmp_path):
    """A rank has 720 of an expert's width, as one of four has of the real one, which ends inside a group of MXFP4."""
    with torch.device(DEVICE):
        plain = make_gpt_oss(
            tmp_path / "plain", torch.bfloat16, **gpu_shapes.GPT_OSS_SHAPE | {"intermediate_size": 1440}
        )
    served = to_mxfp4(plain, tmp_path / "mxfp4", DEVICE)
    strong = Eager(stacked(*STACKS, *ROUTERS, target_modules=ATTENTION, **gpu_shapes.STRONG_MOE))
    check("gpt-oss", plain, strong, {}, loader=Eager, length=300, model_folder=str(served))


def test_deepseek(check, tmp_path):
    heads = {"num_attention_heads": 16, "num_key_value_heads": 16}
    with torch.device(DEVICE):
        model = latent.make_mla(tmp_path / "model", "lite", torch.bfloat16, **gpu_shapes.LATENT_SHAPE | heads)
    strong = Apart({"target_modules": latent.ATTENTION + PROJECTIONS} | gpu_shapes.LATENT_ALPHAS)
    others = {name: Apart(latent.KINDS[name].config) for name in ("dora", "lora_bias")}
    check("DeepSeek", model, strong, others, loader=Apart, length=300, max_step_tokens=320)


def test_gemma4(check, tmp_path):
    config = gemma.text_config("26B-A4B", **gpu_shapes.GEMMA4_HEADS | gpu_shapes.GEMMA4_SHAPES["26B-A4B"])
    with torch.device(DEVICE):
        model = gemma.write_gemma(tmp_path / "model", config, torch.bfloat16)
    strong = Kind(gpu_shapes.STRONG_GEMMA4 | {"target_parameters": STACKS})
    check("Gemma 4", model, strong, {name: gemma.KINDS[name] for name in ("dora", "norms")}, loader=Eager, length=400)


def test_nemotron(check, tmp_path):
    with torch.device(DEVICE):
        model = make_listed(tmp_path / "model", "nemotron", torch.bfloat16, **gpu_shapes.NEMOTRON_NANO)
    others = kinds_of("nemotron")
    strong = Kind(others.pop("plain").config | gpu_shapes.STRONG_LISTED | {"target_parameters": NEMOTRON_STACKS})
    check("Nemotron", model, strong, others, loader=Eager, length=300, kv_memory=256 << 20)
