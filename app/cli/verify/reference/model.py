"""The reference's logprobs and scores for the sequences that the server has run."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from peft import load_peft_weights
from peft.tuners.lora import LoraLayer
from peft.tuners.lora.variants import calculate_alora_offsets
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from loramux.app.cli.verify.reference.casting import Caster, Fp8Cache
from loramux.app.cli.verify.reference.files import EvaluatedFiles
from loramux.app.cli.verify.reference.loading import add_adapter, load_base
from loramux.app.cli.verify.trials import EXACT, WINDOW, Arithmetic, Trial


class ReferenceModel:
    """The user's base in transformers, with or without the adapter."""

    def __init__(self, files: EvaluatedFiles, with_adapter: bool, device: str) -> None:
        saved = load_peft_weights(str(files.adapter), device="cpu") if with_adapter else {}
        self._base = load_base(files, saved)
        self._caster = Caster(self._base, files.quantize, device)
        self._model = (add_adapter(self._base, files, saved) if with_adapter else self._base).eval()
        if with_adapter and files.head:
            self._base.config.get_text_config().pad_token_id = self._base.config.pad_token_id = files.pad
        self._head, self._device = with_adapter and files.head, device
        self._is_alora = with_adapter and bool(files.peft_config.alora_invocation_tokens)

    def values(self, trials: list[Trial], arithmetic: Arithmetic = EXACT, scale: float = 1.0) -> list[list[float]]:
        """What stands for each trial's `values`, with the adapter's update multiplied by `scale`."""
        with self._caster.computing(self._model, arithmetic), self._scaled(scale):
            if self._head:
                return [self._scores(trial, arithmetic) for trial in trials]
            return [each for batch in batches(trials) for each in self._logprobs(batch, arithmetic)]

    def _logprobs(self, batch: list[Trial], arithmetic: Arithmetic) -> Iterator[list[float]]:
        rows = [torch.tensor(trial.prompt + trial.reply, device=self._device) for trial in batch]
        ids = pad_sequence(rows, batch_first=True)  # padding on the right needs no mask
        kept = min(ids.shape[1], WINDOW + 1)
        logits = self._forward(ids, batch, arithmetic, logits_to_keep=kept)
        for trial, row, own in zip(batch, rows, logits, strict=True):
            count, end = len(trial.values), len(row) - 1 - (ids.shape[1] - kept)
            logprobs = own[end - count : end].float().log_softmax(-1)
            yield logprobs.gather(1, row[len(row) - count :, None]).flatten().tolist()

    def _scores(self, trial: Trial, arithmetic: Arithmetic) -> list[float]:
        """The model is causal, so a prefix's scores are those that its head gives to the prefix's last token."""
        by_token: list[Tensor] = []
        with self._base.score.register_forward_hook(lambda _, __, scores: by_token.append(scores[0])):
            whole = self._forward(torch.tensor([trial.prompt], device=self._device), [trial], arithmetic)
        of_prefixes = by_token[0][[end - 1 for end in trial.ends]]
        return torch.cat([of_prefixes.flatten(), whole.flatten()]).tolist()

    def _forward(self, ids: Tensor, batch: list[Trial], arithmetic: Arithmetic, **options: Any) -> Tensor:
        if arithmetic.fp8_cache:
            options["cache"] = Fp8Cache(config=self._base.config)
        if self._is_alora:  # as in `generate`, only the prompt invokes it
            options["alora_offsets"] = [self._alora_offset(trial, ids.shape[1]) for trial in batch]
        logits: Tensor = self._model(input_ids=ids, use_cache=arithmetic.fp8_cache, **options).logits
        return logits

    def _alora_offset(self, trial: Trial, width: int) -> int | None:
        """PEFT counts it from the row's end."""
        model = self._model
        (offset,) = calculate_alora_offsets(model.peft_config, model.active_adapter, torch.tensor([trial.prompt]))
        return offset and offset + width - len(trial.prompt)

    @contextmanager
    def _scaled(self, scale: float) -> Iterator[None]:
        layers = {layer: layer.scaling for layer in self._model.modules() if isinstance(layer, LoraLayer)}
        for layer, scaling in layers.items():
            layer.scaling = {name: value * scale for name, value in scaling.items()}
        yield
        for layer, scaling in layers.items():
            layer.scaling = scaling


def batches(trials: list[Trial]) -> Iterator[list[Trial]]:
    """Runs of at most WINDOW tokens with their padding, as each run casts all the weights. A longer one is alone."""
    batch: list[Trial] = []
    width = 0
    for trial in trials:
        length = len(trial.prompt) + len(trial.reply)
        if batch and max(width, length) * (len(batch) + 1) > WINDOW:
            yield batch
            batch, width = [], 0
        batch.append(trial)
        width = max(width, length)
    yield batch
