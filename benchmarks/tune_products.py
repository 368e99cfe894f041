"""For each projection and number of tokens, the fastest FP8 product. Other shapes in the table are kept."""

from itertools import product

import torch
from msgspec.structs import astuple, replace
from triton.runtime.errors import OutOfResources

from loramux.kernels import rows
from loramux.kernels.operands import Input
from loramux.kernels.products import Fp8Products
from loramux.kernels.tuning import Product, ProductChoice, product_choices

DEVICE = torch.device("cuda", 0)
THIN = [16, 32, 64, 128]
TOKENS = [*THIN, 256, 384, 512, 640, 768, 1024, 2048, 4096, 8192]
COLD_BYTES = 400 << 20


def projections(shape):
    q, kv = shape.heads * shape.head_dim, shape.kv_heads * shape.head_dim
    return [
        (q + 2 * kv, shape.hidden),
        (shape.hidden, q),
        (2 * shape.intermediate, shape.hidden),
        (shape.hidden, shape.intermediate),
    ]


def candidates(shape):
    found = []
    for (outputs, inputs), tokens, tall, deep, splits in product(
        projections(shape), THIN, (64, 128), (128, 256), (1, 2, 4, 8)
    ):
        if outputs % tall == 0 and inputs % (deep * splits) == 0 and 90 <= outputs // tall * splits <= 450:
            depths = {min(memory // ((tall + tokens) * deep), 10) for memory in (54 << 10, 108 << 10, 200 << 10)}
            found += [
                (outputs, inputs, tokens, Product(tall, deep, splits, 0, tall // 16, n)) for n in depths if n >= 3
            ]
    return found


def weight(outputs, inputs):
    return torch.randn(outputs, inputs, device=DEVICE, dtype=torch.bfloat16).to(torch.float8_e4m3fn)


def compile_all(shape, share):
    products, fitting = Fp8Products(DEVICE), []
    for outputs, inputs, tokens, launch in share:
        scales = torch.ones(outputs, device=DEVICE)
        try:
            products.run(
                launch, Input(weight(tokens, inputs), scales), weight(outputs, inputs), scales, None, torch.bfloat16
            )
        except OutOfResources:
            continue
        fitting.append((outputs, inputs, tokens, launch))
    return fitting


def tune(shape, fitting, timer):
    entries = [c for c in product_choices() if (c.outputs, c.inputs) not in projections(shape)]
    for outputs, inputs in dict.fromkeys(projections(shape)):
        weights = [weight(outputs, inputs) for _ in range(min(max(COLD_BYTES // (outputs * inputs), 4), 32))]
        for tokens in TOKENS:
            ours = [launch for *key, launch in fitting if key == [outputs, inputs, tokens]]
            best = _fastest(weights, tokens, ours, timer)
            if entries and entries[-1] == ProductChoice(outputs, inputs, entries[-1].tokens, best) and not ours:
                entries.pop()
            entries.append(ProductChoice(outputs, inputs, tokens, best))
    return entries


def _fastest(weights, tokens, ours, timer):
    """Each product is timed with the quantizer before it, as one may start while that still runs."""
    products, (outputs, inputs) = Fp8Products(DEVICE), weights[0].shape
    x, scales = torch.randn(tokens, inputs, device=DEVICE, dtype=torch.bfloat16), torch.rand(outputs, device=DEVICE)

    def time(how):
        return timer.microseconds(
            lambda n: products.run(how, rows.quantize(x), weights[n], scales, None, x.dtype), len(weights)
        )

    times = {how: time(how) for how in ["sgl-kernel", "torch", *ours]}
    for launch, ahead in product(sorted(ours, key=times.get)[:4], (256, 512, 1024, 2048)):
        times[replace(launch, ahead=ahead)] = time(replace(launch, ahead=ahead))
    ranked = sorted(times, key=times.get)
    shown = dict.fromkeys([*ranked[:3], *sorted(ours, key=times.get)[:1], "sgl-kernel", "torch"])
    print(
        outputs, inputs, tokens, *(f"{how if isinstance(how, str) else astuple(how)}={times[how]:.1f}" for how in shown)
    )
    return ranked[0]
