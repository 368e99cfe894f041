"""A base model on disk, and its weights as they are served."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from loramux.base_model.config import ModelConfig, ModelRejected
from loramux.base_model.loader.hf_config import read_config
from loramux.base_model.loader.tensor_files import TensorFiles
from loramux.base_model.quantization.bitsandbytes import state_name
from loramux.base_model.quantization.config import NF4_FORMS, read_quant_config
from loramux.base_model.quantization.nf4 import round_to_nf4, rounded_modules
from loramux.base_model.quantization.reader import WEIGHT_NAMES, read_module
from loramux.base_model.quantization.scaled import scales_name
from loramux.base_model.quantization.stored import RowReader, StoredModule
from loramux.base_model.quantization.weights import Dense, Weight, quantized
from loramux.base_model.specs.linear import EMBEDDING, HEAD, of_expert

CPU = torch.device("cpu")
# Weights are converted a block at a time, which bounds the memory that loading needs beyond their own.
MOST_BLOCKS, SMALLEST_BLOCK = 2048, 1 << 18
UNUSED = (
    *("rotary_emb.inv_freq", ".weight_shape"),  # derived
    *(".input_scale", ".activation_scale", ".input_zero_point", ".input_global_scale"),  # each token gets its own
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".k_zero_point", ".v_zero_point"),  # for a quantized KV cache
)


class Source(NamedTuple):
    """The stored module that holds another."""

    module: str
    start: int  # the row at which the other starts
    outputs: int
    expert: int = 0
    experts: int = 0  # if it stacks those of so many
    interleaved: bool = False  # as `LinearSpec.interleaved`
    step: int = 1  # between the other's rows

    def rows(self, first: int, end: int) -> slice:
        return slice(self.start + first * self.step, self.start + end * self.step, self.step)


class Checkpoint:
    """A model's folder. It reads each module's weight by our name, dequantized or in the form that is served."""

    held_experts: range | None = None  # of each layer, for a rank that has only some

    def __init__(
        self,
        folder: Path,
        quantize: str | None = None,
        config: ModelConfig | None = None,
        files: TensorFiles | None = None,
    ) -> None:
        """The last two are given for a model that has no native family."""
        self.folder = folder
        self.config = config or read_config(folder, "native")
        self._quant_config = read_quant_config(folder, self.config.quantization)
        if quantize and self._quant_config.method:
            raise ModelRejected(f"The model in {folder} is quantized already. Serve it without --quantize.")
        self.linear_specs = self.config.linear_specs
        self.quantize = quantize
        self._files = files or TensorFiles(folder)
        self._shapes = dict.fromkeys((EMBEDDING, HEAD), (self.config.vocab_size, self.config.hidden))
        self._fusable: dict[str, Source] = {}
        for spec in self.linear_specs:
            outputs, step = spec.outputs, len(spec.slices) if spec.interleaved else 1
            starts = range(step) if spec.interleaved else accumulate((0, *spec.widths))
            for (module, width), start in zip(spec.slices, starts, strict=False):
                for expert in range(spec.experts or 1):
                    name = of_expert(module, expert) if spec.experts else module
                    self._shapes[name] = width, spec.inputs
                    if spec.fused_module:
                        self._fusable[name] = Source(
                            spec.fused_module, start, outputs, expert, spec.experts, spec.interleaved, step
                        )
        values = sum(spec.outputs * spec.inputs * (spec.experts or 1) for spec in self.linear_specs)
        self._block_values = max(values // MOST_BLOCKS, SMALLEST_BLOCK)
        spared = (spec.slices[0].module for spec in self.linear_specs if spec.kind in ("router", "absorbed"))
        self._never_quantized = {EMBEDDING, HEAD, *spared}
        self._never_quantized |= {part.module for spec in self.linear_specs for part in spec.unquantized}
        self._in_nf4 = set(rounded_modules(self.linear_specs)) if quantize in NF4_FORMS else set()

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def our_names(self, stored: list[str]) -> list[str]:
        return self._files.our_names(stored)

    def tensor(self, name: str) -> Tensor:
        """As stored, or its share of the fused tensor that stands for it."""
        module, _, suffix = name.rpartition(".")
        if name not in self._files and module in self._fusable:
            source = self._fused(module)
            if (stored := self._stored(module, source, CPU)).has(suffix):
                whole = stored.load(suffix, (source.outputs,)) if source.experts else stored.peek(suffix)
                return whole[source.rows(0, self._shapes[module][0])]
        return self._files[name]

    def vector(self, name: str, length: int) -> Tensor:
        return self.shaped(name, length)

    def shaped(self, name: str, *shape: int) -> Tensor:
        """In float32."""
        return self.fitting(name, shape).float()

    def fitting(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """As `tensor`, unless it has another shape."""
        return self._files.fitting(name, self.tensor(name), shape)

    def weight(self, module: str) -> Tensor:
        """[outputs, inputs] float32: the values that the served model multiplies by."""
        return self.table(module, torch.float32, CPU)

    def table(self, module: str, dtype: torch.dtype, device: torch.device) -> Tensor:
        """A module's weight with no quantization left, in memory of its own."""
        table, start = torch.empty(self._shapes[module], dtype=dtype, device=device), 0
        for block in self.blocks(module, device):
            values = block.dequantized()
            table[start : (start := start + len(values))] = values
        return table

    def lookup(self, module: str, shape: tuple[int, int], dtype: torch.dtype, device: torch.device) -> Tensor:
        """As `table`, for an embedding that only some families have."""
        self._shapes[module] = shape
        self._never_quantized.add(module)
        return self.table(module, dtype, device)

    def blocks(self, module: str, device: torch.device, values: int | None = None) -> Iterator[Weight]:
        """A module's weight as it is served, in consecutive blocks of rows with about so many values."""
        return self._blocks(module, slice(0, self._shapes[module][0]), device, values)

    def middle_rows(self, module: str, values: int) -> Tensor:
        """The fewest rows of `weight` that have so many values."""
        outputs, inputs = self._shapes[module]
        count = min(-(-values // inputs), outputs)
        blocks = self._blocks(module, slice((outputs - count) // 2, (outputs + count) // 2), CPU, None)
        return torch.cat([block.dequantized() for block in blocks])

    def _blocks(self, module: str, wanted: slice, device: torch.device, values: int | None) -> Iterator[Weight]:
        source, step = self._source(module), max(1, (values or self._block_values) // self._shapes[module][1])
        rows = self._reader(module, self._stored(module, source, device))
        for first in range(wanted.start, wanted.stop, step):
            block = rows(source.rows(first, min(first + step, wanted.stop)))
            if self.quantize in ("fp8", "int8") and isinstance(block, Dense) and module not in self._never_quantized:
                block = quantized(block, self.quantize)
            yield block

    def _reader(self, module: str, stored: StoredModule) -> RowReader:
        if self.quantize and module in self._in_nf4:
            return round_to_nf4(stored, self.quantize)
        return read_module(stored, self._quant_config)

    def _stored(self, module: str, source: Source, device: torch.device) -> StoredModule:
        stacked = source.expert, source.experts, source.interleaved
        stored = StoredModule(self._files, source.module, source.outputs, self._shapes[module][1], device, *stacked)
        if source.experts and self.config.family.transposed_stacks and stored.has("weight"):  # told by its shape
            return replace(stored, transposed=stored.peek("weight").shape != (stored.outputs, stored.inputs))
        return stored

    def _fused(self, module: str) -> Source:
        """Unsloth's gpt-oss has a fused module for each expert, in place of their stack."""
        fused = self._fusable[module]
        apart = f"{fused.module}s.{fused.expert}"
        if fused.experts and f"{apart}.weight" in self._files:
            return fused._replace(module=apart, expert=0, experts=0, interleaved=False)
        return fused

    def _source(self, module: str) -> Source:
        fused = self._fused(module) if module in self._fusable else None
        if fused and any(f"{fused[0]}.{name}" in self._files for name in WEIGHT_NAMES):
            return fused
        return Source(EMBEDDING if module == HEAD and self.config.tied else module, 0, self._shapes[module][0])

    def is_quantized(self, module: str) -> bool:
        """As stored."""
        if self._quant_config.method is None:
            return False
        stored = self._stored(module, self._source(module), CPU)
        return not stored.has("weight") or stored.peek("weight").itemsize < 2 or state_name(stored) is not None

    def scales_cross_rows(self, module: str, run: int) -> bool:
        """Whether runs of so many values, counted from a row's start, may each have several scales."""
        return bool(self._shapes[module][1] % run and state_name(self._stored(module, self._source(module), CPU)))

    def rounds_in_blocks(self, module: str, size: int) -> bool:
        """Whether an 8-bit weight is stored in whole square blocks of that size, and was made to take 8-bit inputs."""
        stored = self._stored(module, self._source(module), CPU)
        whole = stored.peek(scales_name(stored)).shape == (stored.outputs / size, stored.inputs / size)
        return whole and self._quant_config.rounds_inputs(stored.stored_module)

    def unread(self) -> list[str]:
        """The tensors that have not been asked for, but for those that are never served."""
        drafts = tuple(f"model.layers.{self.config.layers + n}." for n in range(self.config.draft_layers))
        unused = (*drafts, *self.config.family.unused(self.config))
        return [name for name in self._files.unread() if not (name.endswith(UNUSED) or name.startswith(unused))]

    def check_all_read(self) -> None:
        unread = self.unread()
        if self._quant_config.method == "gptq":  # AutoGPTQ gives every projection a bias, of zeros where it had none
            unread = [name for name in unread if not name.endswith(".bias") or self.tensor(name).any()]
        head = f"{HEAD}.weight"
        if self.config.tied and head in unread and self.tensor(head).equal(self.tensor(f"{EMBEDDING}.weight")):
            unread.remove(head)
        if unread:
            raise ModelRejected(
                f"The checkpoint in {self.folder} holds {len(unread)} tensors that its config.json has no place for, "
                f"such as {', '.join(unread[:3])}. The two must come from the same model."
            )
