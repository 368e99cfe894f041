"""On a GPU, the vision towers with no decoder, so that no kernel is compiled."""

import pytest
import torch

from loramux.base_model.loader.hf_config import read_config
from loramux.base_model.specs.vision import CHANNELS
from loramux.base_model.vision.interface import Image
from loramux.base_model.vision.loading import load_tower
from tests.support.models.gpu_shapes import TOWER_SHAPES
from tests.support.models.towers import MODELS, make_tower_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
DEVICE = "cuda"
LARGE = {"qwen2_5_vl": (64, 64), "qwen3_vl": (64, 64), "gemma4 31B": (28, 40), "ministral": (55, 55)}  # in tokens


def encoder(model, dtype, device):
    """The tower, and a function that encodes pixels, whole or in pieces of so many operations."""
    tower, _ = load_tower(model, read_config(model), None, dtype, torch.device(device))
    vision = tower.vision

    @torch.inference_mode()
    def encode(pixels, flops=None):
        image, tokens = Image(pixels.to(device, tower.pixel_dtype), {}), pixels[..., 0].numel() // vision.side**2
        out = torch.empty(tokens, 1 + len(vision.deepstack), vision.outputs, dtype=dtype, device=device)
        if flops:
            list(tower.encode_in_pieces(image, out, flops))
        else:
            tower.encode([image], out)
        return out

    return tower, encode


def noise(rows, columns, tower):
    side = tower.vision.side
    return torch.rand(rows * side, columns * side, CHANNELS, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("name", MODELS)
def test_whole_and_in_pieces_as_in_float32_on_a_cpu(tmp_path, name):
    model = make_tower_model(tmp_path, name, torch.bfloat16)
    (tower, exact), (_, encode) = encoder(model, torch.float32, "cpu"), encoder(model, torch.bfloat16, DEVICE)
    expected = exact(pixels := noise(6, 6, tower))
    for found in encode(pixels), encode(pixels, 1e6):
        assert (found.cpu() - expected).norm() < 0.03 * expected.norm()


@pytest.mark.parametrize("name", LARGE)
def test_a_large_image_keeps_within_the_memory_that_is_set_aside(tmp_path, name):
    vision = TOWER_SHAPES[name] | ({"position_embedding_size": 128} if name.startswith("gemma4") else {})
    with torch.device(DEVICE):
        model = make_tower_model(tmp_path, name, torch.bfloat16, vision)
    tower, encode = encoder(model, torch.bfloat16, DEVICE)
    encode(noise(2, 2, tower), 2e13)  # cuBLAS takes its workspace
    torch.cuda.reset_peak_memory_stats()
    before, out = torch.cuda.memory_allocated(), encode(noise(*LARGE[name], tower), 2e13)
    peak, set_aside = torch.cuda.max_memory_allocated() - before, tower.working_memory(len(out), len(out), 0, 0)
    print(f"{name}: {peak >> 20} MiB of {set_aside >> 20}")
    assert out.isfinite().all() and peak <= set_aside
