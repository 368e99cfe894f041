"""A base model on disk, and its weights as they are served."""

from pathlib import Path

import torch
from torch import Tensor

from loramux.base_model.config import ModelRejected, read_config
from loramux.base_model.formats import check_format, read_weight
from loramux.base_model.shards import Shards
from loramux.base_model.sites import EMBEDDING, HEAD, list_sites
from loramux.base_model.weights import Dense, Weight, to_fp8

CPU = torch.device("cpu")
UNUSED = ("rotary_emb.inv_freq", ".k_scale", ".v_scale", ".kv_scale")  # derived, or for a quantized KV cache


class Checkpoint:
    def __init__(self, folder: Path, quantize: str | None = None) -> None:
        self.folder = folder
        self.config = read_config(folder)
        check_format(self.config.quantization)
        if quantize and self.config.quantization:
            raise ModelRejected(f"The model in {folder} is quantized already. Serve it without --quantize.")
        self.sites = list_sites(self.config)
        self._quantize = quantize
        self._shards = Shards(folder)
        self._shapes = {part.module: (part.width, site.inputs) for site in self.sites for part in site.slices}
        self._shapes |= dict.fromkeys((EMBEDDING, HEAD), (self.config.vocab_size, self.config.hidden))

    def tensor(self, name: str) -> Tensor:
        return self._shards[name]

    def weight(self, module: str) -> Tensor:
        """[outputs, inputs] float32: the values that the served model multiplies by."""
        return self.load(module, CPU).dequantized()

    def load(self, module: str, device: torch.device) -> Weight:
        weight = read_weight(self._shards, EMBEDDING if module == HEAD and self.config.tied else module, device)
        if weight.values.shape != self._shapes[module]:
            raise ModelRejected(
                f"{module}.weight in {self.folder} is {list(weight.values.shape)}, but config.json makes it "
                f"{list(self._shapes[module])}. The two must come from the same model."
            )
        if self._quantize and isinstance(weight, Dense) and module not in (EMBEDDING, HEAD):
            return to_fp8(weight)
        return weight

    def check_all_read(self) -> None:
        unread = [name for name in self._shards.unread() if not name.endswith(UNUSED)]
        head = f"{HEAD}.weight"
        if self.config.tied and head in unread and self.tensor(head).equal(self.tensor(f"{EMBEDDING}.weight")):
            unread.remove(head)
        if unread:
            raise ModelRejected(
                f"The checkpoint in {self.folder} holds {len(unread)} tensors that its config.json has no place for, "
                f"such as {', '.join(unread[:3])}. The two must come from the same model."
            )
