"""The `Decoder` whose forward pass is transformers' own."""

import random
from dataclasses import replace

import structlog
import torch
from torch import Tensor

from loramux.base_model.decoder import Decoder
from loramux.base_model.layers.base import Attend, ForwardBatch, Step
from loramux.base_model.layers.kv_cache import cache_view
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.ops import LayerOps
from loramux.base_model.specs.linear import EMBEDDING, HEAD
from loramux.base_model.transformers_backend import probes
from loramux.base_model.transformers_backend.attention import PagedAttention
from loramux.base_model.transformers_backend.forward_pass import ATTENTION, ForwardPass
from loramux.base_model.transformers_backend.loading import load_model
from loramux.base_model.transformers_backend.reference import AttentionCall, ReferencePass
from loramux.base_model.transformers_backend.refusals import NO_INTERFACE, Unreproducible, refusing
from loramux.base_model.transformers_backend.rotation import file_with_rope
from loramux.base_model.transformers_backend.skeleton import parts
from loramux.base_model.transformers_backend.spec import TransformersSpec
from loramux.kernels.attention.metadata import CacheView
from loramux.kernels.ops import select_kernels

FIRST_TOKENS, LAST_TOKENS = 40, 24  # of the reference sequences at the context's start and at its end

log = structlog.get_logger()


class TransformersDecoder(Decoder):
    """Its `layers` are only the calls of attention. `batch.hidden` gets the head's input, after any final norm."""

    @torch.no_grad()
    def __init__(
        self, checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, fp8_cache: bool, context: int
    ) -> None:
        config, self.linear_specs, self.context = checkpoint.config, checkpoint.linear_specs, context
        self.config, self.batch_invariant, self.norm = config, False, None
        self.ops, self.layers = LayerOps(select_kernels(device)), []
        with refusing(config.model_type, "loading it"):
            self.model, self.linears = load_model(checkpoint, dtype, device)
        self.embedding = checkpoint.table(EMBEDDING, dtype, device)
        self.head = self.embedding if config.tied else checkpoint.table(HEAD, dtype, device)
        if config.head_bias:
            self.head_bias = checkpoint.vector(f"{HEAD}.bias", config.vocab_size).to(device, dtype, copy=True)
        checkpoint.check_all_read()
        with refusing(config.model_type, "its own forward pass"):
            self.references = self._run_references(checkpoint, fp8_cache)  # until the check at the start takes them
            self.attentions = self._paged(self.references[0].attentions)
        self.layers += self.attentions
        self.model.config._attn_implementation = ATTENTION
        with refusing(config.model_type, "running it with our attention"):
            self._probe()

    def _run_references(self, checkpoint: Checkpoint, fp8_cache: bool) -> list[ReferencePass]:
        [spec] = self.config.layer_specs_of(TransformersSpec)
        cache_dtype = torch.float8_e4m3fn if fp8_cache else self.embedding.dtype

        def view(path: str) -> CacheView:
            return cache_view(checkpoint, spec.names.of(path), fp8_cache)

        references = []
        for start, length in ((0, FIRST_TOKENS), (max(self.context - LAST_TOKENS, 0), LAST_TOKENS)):
            references.append(ReferencePass(self._random_step(min(length, self.context)), start, cache_dtype, view))
            references[-1].run(self.model)
            if not references[-1].attentions:
                raise Unreproducible(NO_INTERFACE)
        called = {call.path for call in references[0].calls}
        for path, _, part in parts(self.model):
            if part in ("router", "experts") and path not in called:
                raise Unreproducible(f"it uses the weights of {path} in a way that adapters cannot follow")
        return references

    def _paged(self, calls: list[AttentionCall]) -> list[PagedAttention]:
        distinct = {id(call.rule): call for call in reversed(calls)}
        windows = {key: call.rule.window(call.path, self.context) for key, call in distinct.items()}
        shapes = (call.shape._replace(window=windows[id(call.rule)]) for call in calls)
        copies = len({call.path for call in calls}) < len(calls)
        return [PagedAttention(n, shape, calls[n].view, copies) for n, shape in enumerate(shapes)]

    def _probe(self) -> None:
        model, step = self.model, self._random_step(2)
        self.head_input_scale = probes.head_input_scale(model, step)
        scale, cap = probes.logit_scale_and_cap(model, step, self.config.vocab_size)
        self.config = replace(self.config, logit_scale=scale, logit_cap=cap)
        file = file_with_rope(self.references[0].attentions[0].module)
        self.rope_file = file if file and probes.rope_can_wait(model, step, file) else None
        operation = probes.host_operation(model, step)
        self.capturable = operation is None
        if operation and self.embedding.is_cuda:
            log.warning("No CUDA graphs, as transformers' model waits for the host", operation=operation)

    def _random_step(self, tokens: int) -> Step:
        """For passes that use no paged attention."""
        ids = random.Random(tokens).choices(range(self.config.vocab_size), k=tokens)
        positions = torch.arange(tokens, dtype=torch.int32, device=self.embedding.device)
        batch = self.batch_of(torch.tensor(ids, device=positions.device), positions, positions, {})
        return Step(batch, self.ops, attend=lambda *_: None)

    def batch_of(self, ids: Tensor, positions: Tensor, slots: Tensor, states: dict[int, Tensor]) -> ForwardBatch:
        """One that holds these tokens, embedded with no adapter."""
        batch = self.new_batch(positions, slots, states, self.context)
        return batch._replace(ids=ids, embedded=self.embedding[ids])

    def forward(self, batch: ForwardBatch, ops: LayerOps, attend: Attend) -> None:
        ForwardPass(Step(batch, ops, attend), self.attentions, self.rope_file).run(self.model)
