import pytest
import torch

pytest.importorskip("triton", reason="Triton has no build for this platform")

from loramux.kernels import reference, rows
from loramux.kernels.operands import Input, Norm, Placement
from loramux.kernels.rescaling import rescale
from loramux.kernels.thin_product import thin_product
from loramux.kernels.tuning import Product, product_choices
from tests.numerics import DEVICE, DTYPE, assert_near, dequantize, normal


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize("width", [48, 576])
def test_add_norm_and_activate(width, fp8):
    torch.manual_seed(width)
    y, hidden, norm = normal(5, width), normal(5, width), Norm(normal(width), 1e-5)
    expected_hidden = hidden.clone()
    assert_near(rows.add_norm(y, hidden, norm, fp8), reference.add_norm(y, expected_hidden, norm, fp8))
    assert_near(hidden, expected_hidden)
    y = normal(5, 2 * width)
    assert_near(rows.activate(y, fp8), reference.activate(y, fp8))


def test_quantize_keeps_a_row_of_zeros():
    x = normal(3, 80)
    x[1] = 0
    found = rows.quantize(x)
    assert_near(found, reference.quantize(x))
    assert not dequantize(found)[1].any()


@pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), [(9, 3, 64), (4, 4, 16)])
def test_rotate(heads, kv_heads, head_dim):
    torch.manual_seed(0)
    y, angles = normal(6, (heads + 2 * kv_heads) * head_dim), normal(40, head_dim).float()
    positions, slots = (torch.randperm(40, device=DEVICE)[:6].int() for _ in range(2))
    found, expected = (
        Placement(angles, positions, slots, y.new_zeros(6, heads, head_dim), y.new_zeros(2, 3, 16, kv_heads, head_dim))
        for _ in range(2)
    )
    rows.rotate(y, found)
    reference.rotate(y, expected)
    assert_near(found.queries, expected.queries)
    assert_near(found.cache, expected.cache)


def check_product(tokens, outputs, inputs, multiply):
    torch.manual_seed(tokens)
    x, (weight, scales) = reference.quantize(normal(tokens, inputs)), reference.quantize(normal(outputs, inputs))
    for bias in (None, normal(outputs) * inputs**0.5):
        found = multiply(x, weight, scales, bias, DTYPE)
        assert_near(Input(found), Input(reference.fp8_product(x, weight, scales, bias, DTYPE)))


@pytest.mark.parametrize(("tokens", "splits"), [(1, 4), (19, 1), (33, 2)])
def test_thin_product(tokens, splits):
    arrivals = torch.zeros(2, dtype=torch.int32, device=DEVICE)
    launch = Product(block_outputs=64, block_inputs=64, splits=splits, ahead=64, warps=4, stages=3)
    check_product(tokens, 128, 512, lambda *operands: thin_product(*operands, arrivals, launch))
    assert not arrivals.any()


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
def test_every_tuned_product():
    from loramux.kernels.products import Fp8Products

    products = Fp8Products(DEVICE)
    for choice in product_choices():
        check_product(max(choice.tokens - 3, 1), choice.outputs, choice.inputs, products)


@pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("library", ["torch", "unscaled", "sgl-kernel"])
def test_every_library_that_a_table_may_name(library):
    from loramux.kernels.products import Fp8Products

    check_product(573, 4096, 14336, lambda *operands: Fp8Products(DEVICE).run(library, *operands))


@pytest.mark.parametrize("biased", [False, True])
def test_rescale(biased):
    y, bias = normal(3, 2100), normal(2100) if biased else None
    token_scales, output_scales = normal(3).float(), normal(2100).float()
    expected = y * token_scales[:, None] * output_scales + (bias if biased else 0)
    rescale(y, token_scales, output_scales, bias)
    assert_near(y, expected.to(DTYPE))
