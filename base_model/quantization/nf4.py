"""`--quantize nf4`: rounds a weight as bitsandbytes does when transformers loads a model in 4 bits."""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor
from torch.nn import functional

from loramux.base_model.quantization.bitsandbytes import looked_up, scales_of_groups
from loramux.base_model.quantization.reader import FLOATS
from loramux.base_model.quantization.stored import RowReader, StoredModule
from loramux.base_model.quantization.weights import Weight
from loramux.base_model.specs.linear import LinearSpec
from loramux.kernels.gemm.packing import table_of

BLOCK, NESTED_BLOCK = 64, 256
SCAN_VALUES = 1 << 20  # read at a time while the scales are found
LEAST_ABSMAX = 1e-38  # so that a block of zeros has a reciprocal


def rounded_modules(specs: Iterable[LinearSpec]) -> Iterator[str]:
    """Those that are an `nn.Linear` in transformers. Experts are bare parameters there, as are routers but Gemma's."""
    for spec in specs:
        if not spec.experts:
            yield from (module for module, _ in spec.slices if spec.kind != "router" or module.endswith(".proj"))


def round_to_nf4(stored: StoredModule, form: str) -> RowReader:
    """Double quantization depends on all of a module's scales, so it is read twice. Its codes follow the exact ones."""
    values, table = stored.by_rows("weight", (stored.outputs, stored.inputs), *FLOATS), table_of("nf4", stored.device)
    step = BLOCK * max(1, SCAN_VALUES // (BLOCK * stored.inputs))  # so many rows are whole blocks
    exact = torch.cat([_absmax(values(slice(n, n + step)), BLOCK) for n in range(0, stored.outputs, step)])
    absmax = exact if form == "nf4-single" else _double_quantized(exact)

    def convert(rows: slice) -> Weight:
        own, first = values(rows), rows.start * stored.inputs
        peaks, scales = (scales_of_groups(each, BLOCK, first, len(own), stored.inputs) for each in (exact, absmax))
        codes = _nearest(own.float().view(*peaks.shape, -1), peaks[:, :, None], table)
        return looked_up("nf4", codes.flatten(1).byte(), scales)

    return convert


def _absmax(values: Tensor, block: int) -> Tensor:
    flat = values.flatten()
    return functional.pad(flat, (0, -len(flat) % block)).view(-1, block).abs().amax(1).float()


def _nearest(values: Tensor, absmax: Tensor, table: Tensor) -> Tensor:
    """A value's place in the sorted table. A division would round some values differently than the reciprocal does."""
    scaled = values * absmax.clamp(min=LEAST_ABSMAX).reciprocal()
    return torch.bucketize(scaled, (table[:-1] + table[1:]) / 2, out_int32=True)


def _double_quantized(absmax: Tensor) -> Tensor:
    """The scales after their distances from their mean have been rounded to 8 bits."""
    offset, table = absmax.mean(), _dynamic_table().to(absmax.device)
    outer = _absmax(absmax - offset, NESTED_BLOCK).repeat_interleave(NESTED_BLOCK)[: len(absmax)]
    return table[_nearest(absmax - offset, outer, table)] * outer + offset


def _dynamic_table() -> Tensor:
    """bitsandbytes' 8-bit type: 0, 1, and of either sign the middles of 2^n equal parts of a decade, for n up to 6."""
    edges = [torch.linspace(0.1, 1, 2**n + 1, dtype=torch.float32, device="cpu") for n in range(7)]
    positive = torch.cat([10 ** (n - 6) * ((own[:-1] + own[1:]) / 2) for n, own in enumerate(edges)])
    return torch.cat([-positive.flip(0), positive.new_zeros(1), positive, positive.new_ones(1)])
