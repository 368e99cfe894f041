"""The model runner: the embedding, the decoder, and then the head as a stage of its own."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, cast

import structlog
import torch
from torch import Tensor

from loramux.app.common.messages import EngineSettings, ForgetPixels, HostAdapter, Pixels, Sleep, Wake
from loramux.app.engine.kv_cache.budget import Budget
from loramux.app.engine.runner.cuda_graphs import BatchShape, CudaGraphs
from loramux.app.engine.runner.device_memory import DeviceMemory, MemoryUnavailable
from loramux.app.engine.runner.embedding_and_head import EmbeddingAndHead
from loramux.app.engine.runner.gpu_plan import GpuPlan
from loramux.app.engine.runner.head_chain import HeadChain
from loramux.app.engine.runner.head_runner import HeadRunner, load_draft_head
from loramux.app.engine.runner.inputs import InputBuffers, InputLayout
from loramux.app.engine.runner.kv_copier import HostPages, KVCopier
from loramux.app.engine.runner.kv_memory import KVMemory
from loramux.app.engine.runner.memory import CpuPlan, MemoryPlan
from loramux.app.engine.runner.multimodal import load_multimodal_runner
from loramux.app.engine.runner.router_recorder import RouterRecorder
from loramux.app.engine.runner.row_norms import RowNorms
from loramux.app.engine.runner.segments import HiddenStates, active_adapter, wanted_segments
from loramux.app.engine.scheduler.encoder_cache import ImageKey, ImageWork
from loramux.app.engine.span import PAGE_SIZE, Span, decodes, dummy_span, split_drafts
from loramux.app.engine.support import check_support
from loramux.base_model.decoder import Decoder, WantedRows
from loramux.base_model.implementations import load_transformers_decoder, open_checkpoint
from loramux.base_model.layers.attention_backend import AttentionBackends, AttentionResources
from loramux.base_model.layers.base import Attend, Step
from loramux.base_model.layers.prebuilding import start_builds
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.ops import LayerOps
from loramux.kernels.gemm.dense import head_gemm
from loramux.lora import embedding_head
from loramux.lora.backends.backend import Capacity
from loramux.lora.backends.select import select_backend
from loramux.lora.memory.pool import AdapterPool

if TYPE_CHECKING:
    from loramux.app.engine.runner.gpu_memory import GpuMemory

log = structlog.get_logger()
Forward = Callable[[Attend], None]  # runs the decoder on the step that is staged


class ModelRunner:
    """Owns the weights, the KV cache's tensors, the adapter pool, the input buffers and the CUDA graphs.

    It runs no step before `settle`.
    """

    budget: Budget
    _rank = 0

    def __init__(self, settings: EngineSettings, host: Tensor) -> None:
        started = time.perf_counter()
        checkpoint = self._open(settings)
        self.config = config = checkpoint.config
        check_support(settings, config)
        self.device = torch.device("cuda", 0) if settings.device == "cuda" else torch.device("cpu")
        self.dtype: torch.dtype = getattr(torch, settings.dtype)
        self._batch_invariant = settings.deterministic and settings.device == "cuda"  # a CPU has its own runner
        host_kv = (settings.host_kv_memory or 0) // settings.tensor_parallel
        self._host_pages = HostPages(host_kv, self.device) if host_kv else None
        fp8_cache, context = settings.kv_dtype == "fp8", settings.max_context or config.max_positions
        self.memory = memory = _open_memory(settings)
        if self.device.type == "cuda" and config.impl == "native" and not self._batch_invariant:
            start_builds(checkpoint, self.dtype, self.device, fp8_cache)
        logit_dtype = torch.float32 if settings.float32_head else self.dtype
        with memory.kept():
            if config.impl == "native":
                self.decoder = self._load(checkpoint, fp8_cache)
                if settings.speculate:
                    self.decoder.allow_drafts(settings.speculate)
            else:
                self.decoder = load_transformers_decoder(
                    checkpoint, self.dtype, self.device, fp8_cache, context, PAGE_SIZE
                )
            self.multimodal = load_multimodal_runner(settings, config, self.dtype, self.device)
            head = head_gemm(self.decoder.head, logit_dtype, self._batch_invariant)
            self._draft_head = load_draft_head(settings, self.decoder, head) if settings.draft else None
        memory.trim()
        log.info("weights loaded", seconds=round(time.perf_counter() - started, 1))

        started = time.perf_counter()
        self._plan = self._plan_memory(settings)
        self.settings, self.max_context = self._plan.settings, self._plan.most.max_context
        self.max_vocab_size = config.vocab_size + embedding_head.SPARE_COLUMNS
        self.kv = KVMemory(self.decoder.states, self._plan.most, memory, self._rank)
        self.pool = self._pool(host, checkpoint)
        with memory.kept():
            self._embedding_and_head = EmbeddingAndHead(self.decoder, head, self.pool.arena, logit_dtype)
            self._make_buffers(self.settings, self._plan.most)
            self.copier = self._copier() if host_kv else None
        self._graphs: CudaGraphs | None = None
        if self.device.type == "cuda":
            self._staged = torch.cuda.Event()
            largest = self.settings.max_decoding, self.settings.max_step_tokens
            new_graphs = partial(CudaGraphs, *largest, memory, self._plan.few_graphs)
            self._graphs = new_graphs()
            self._capture(self._graphs)
            if self.head:
                self.head.capture(new_graphs, partial(self._dummy_run, captured=True))
            log.info("kernels and graphs built", seconds=round(time.perf_counter() - started, 1))

    def settle(self, warm: Callable[[], None] | None = None) -> None:
        """Run the largest steps, and then `warm`. Adapters and the KV cache get the memory that those leave."""
        started = time.perf_counter()
        self.memory.trim()
        largest = self._uncaptured(self._graphs) if self._graphs else []
        self._compile(largest, captured=False)
        for shape in largest:
            self._dummy_run(shape, captured=False)(self._attention)
        if self.head and self._graphs:  # no graph holds its pass over prompts, however short they are
            self._dummy_run(BatchShape(self.settings.max_step_tokens, False, False), captured=False)
            self.head.forward(self.settings.max_step_tokens, self._attention)
        if warm:
            warm()
        self.budget = budget = self._plan.budget()
        self.max_context = budget.max_context
        self.kv.commit(budget)
        if self.copier and self._host_pages:
            self.budget = budget = self._plan.with_host_tier(budget, self._host_pages.size)
            self.copier.divide(self._host_pages.locked(), budget)
        log.info(
            "memory divided",
            seconds=round(time.perf_counter() - started, 1),
            kv_tokens=budget.pages * PAGE_SIZE,
            window_tokens=budget.window_pages * PAGE_SIZE,
            recurrent_states=budget.states,
            host_kv_tokens=budget.host_pages * PAGE_SIZE,
            adapter_bytes=budget.adapter_bytes,
            shared=bool(budget.block_pages),
            max_context=budget.max_context,
            max_running=self.settings.max_running,
            max_step_tokens=self.settings.max_step_tokens,
        )

    def move_memory(self, command: Sleep | Wake) -> None:
        """Release or restore all of its parts, or raise MemoryUnavailable and leave them as they were."""
        memory, parts = self.memory, command.parts
        if isinstance(command, Sleep):
            self._on_all_ranks(partial(memory.save, parts))
            return self._on_all_ranks(partial(memory.release, parts))
        try:
            self._on_all_ranks(partial(memory.restore, parts))
        except MemoryUnavailable:
            self._on_all_ranks(partial(memory.release, parts))
            raise

    def _open(self, settings: EngineSettings) -> Checkpoint:
        """This and the next four differ for a rank of several."""
        return open_checkpoint(Path(settings.model_folder), settings.quantize, settings.model_impl)

    def _load(self, checkpoint: Checkpoint, fp8_cache: bool) -> Decoder:
        return Decoder(checkpoint, self.dtype, self.device, fp8_cache, self._batch_invariant)

    def _pool(self, host: Tensor, checkpoint: Checkpoint) -> AdapterPool:
        return AdapterPool(self.kv.arena, host, checkpoint.linear_specs, self.dtype)

    def _copier(self) -> KVCopier:
        return KVCopier(self.kv, self.device, dp_rank=0)

    def _least(self, numbers: Sequence[int]) -> list[int]:
        """The smallest of each, over all ranks."""
        return list(numbers)

    def _on_all_ranks(self, action: Callable[[], None]) -> None:
        """Returns once all have done it, and raises MemoryUnavailable on all if it does on one."""
        action()

    def _most_mlp_rows(self, settings: EngineSettings) -> int:
        return settings.max_step_tokens

    def _plan_memory(self, settings: EngineSettings) -> MemoryPlan:
        self._least([0])  # then all ranks have loaded their weights, and NCCL has taken its buffers
        if settings.device != "cuda":
            return CpuPlan(settings, self.decoder, self._least)
        for_images = self.multimodal.working_memory if self.multimodal else 0
        return GpuPlan(settings, self.decoder, self._least, cast("GpuMemory", self.memory), for_images)

    def _make_buffers(self, settings: EngineSettings, most: Budget) -> None:
        tokens, max_running, recording = (
            settings.max_step_tokens,
            settings.max_running,
            settings.enable_return_routed_experts,
        )
        self.recorder = RouterRecorder(self.decoder, self._most_mlp_rows(settings)) if recording else None
        self._buffers = buffers = InputBuffers(
            tokens, max_running, most, self.kv, self.device, self.config.short_context, settings.speculate
        )
        self.carried, self.last_tokens = buffers.carried, buffers.last_tokens
        positions = most.max_context + (tokens if self.multimodal else 0)  # with spare rows for images
        batch = self.decoder.new_batch(buffers.positions[:tokens], buffers.slots[:tokens], self.kv.paged, positions)
        self._batch = batch._replace(window_slots=buffers.window_slots[:tokens], recurrent=self.kv.recurrent)
        segments = 2 * max_running  # a span has rows before its adapter starts, and after
        capacity = Capacity(tokens, segments, settings.max_rank)
        self.backend = select_backend(settings.lora_backend, self.decoder, self.pool.arena, capacity)
        self._few_rows = max_running if self.decoder.last_mixer is not None and not recording else None
        few = capacity._replace(tokens=max_running)  # the wanted rows of a step, where the others stop early
        self._wanted_backend = select_backend(settings.lora_backend, self.decoder, self.pool.arena, few)
        backend_specs = ((each, layer.window) for layer in self.decoder.all_layers for each in layer.backend_specs)
        resources = AttentionResources(buffers.pages, PAGE_SIZE, tokens, max_running, self._batch_invariant)
        self._attention = AttentionBackends(backend_specs, resources, buffers.window_pages)
        self.verifies = self._attention.verify  # or else each draft token reads its sequence's KV again
        assert self.verifies or not (settings.speculate and self.kv.recurrent), "a state takes its drafts in one run"
        self.rewinds = self.verifies and not recording  # so it takes spans that have slack
        self.head: HeadRunner | None = None
        if self._draft_head:
            step = Step(self._batch, self.decoder.ops, self._attention)
            chain = HeadChain(self._draft_head, step, resources, self.kv, settings.max_decoding, most.max_context)
            self.head = HeadRunner(self._draft_head, step, chain)

    def _kinds_of_steps(self) -> list[bool]:
        """Whether they have adapters, of those that graphs can hold."""
        return [True] if self._batch_invariant else [False, True] if self.backend.capturable else [False]

    def _capture(self, graphs: CudaGraphs) -> None:
        shapes = self._captured(graphs)
        with self.memory.kept():
            self._compile(shapes, captured=True)
        for shape in shapes:
            graphs.capture(shape, partial(self._dummy_run, shape, captured=True), self._attention)

    def _compile(self, shapes: list[BatchShape], captured: bool) -> None:
        """Compile those steps' kernels side by side, but for a model of transformers, which may read their results.

        Settings seldom change between two powers of two. One that does is compiled at its first launch.
        """
        if shapes and self.config.impl == "native":
            from loramux.kernels.compiling.triton_variants import rehearsal  # needs the `cuda` extra

            largest = {(shape.adapted, shape.full, (shape.rows - 1).bit_length()): shape for shape in sorted(shapes)}
            with rehearsal():
                for shape in sorted(largest.values(), reverse=True):
                    self._dummy_run(shape, captured)(self._attention)

    def _captured(self, graphs: CudaGraphs) -> list[BatchShape]:
        kinds = self._kinds_of_steps() if self.decoder.capturable else []
        return [shape for adapted in kinds for shape in graphs.shapes(adapted)]

    def _uncaptured(self, graphs: CudaGraphs) -> list[BatchShape]:
        """The largest steps that run without a graph."""
        tokens = self.settings.max_step_tokens
        if self.backend.capturable and graphs.fit(tokens, False, True):
            return []
        return [BatchShape(tokens, False, adapted) for adapted in reversed(self._kinds_of_steps())]

    def _dummy_run(self, shape: BatchShape, captured: bool) -> Forward:
        """Stage a step of that shape that touches only page 0, and return its forward pass."""
        longest = 1 if shape.full else self.max_context
        lengths = [min(longest, shape.rows - start) for start in range(0, shape.rows, longest)]
        return self._stage([dummy_span(length, wanted=1) for length in lengths], shape, captured)[1]

    def _stage(self, spans: list[Span], shape: BatchShape, captured: bool) -> tuple[InputLayout, Forward]:
        layout, ops = self._upload(spans, shape)
        batch = self._batch.first(shape.rows)
        if captured or self._few_rows is None or len(layout.wanted) > min(self._few_rows, shape.rows // 2):
            return layout, partial(self.decoder.forward, batch, ops)
        return layout, partial(self.decoder.forward_wanted, batch, ops, self._wanted_rows(layout))

    def _wanted_rows(self, layout: InputLayout) -> WantedRows:
        segments, ops = wanted_segments(layout.spans, self.pool), self.decoder.ops
        if any(self._batch_invariant or each.resident for each in segments):
            ops = self._wanted_backend.prepare(segments, len(layout.wanted))
            if self._graphs:
                self._staged.record()
        return WantedRows(layout.wanted, ops)

    def _upload(self, spans: list[Span], shape: BatchShape) -> tuple[InputLayout, LayerOps]:
        """Put all that the step needs to know on the device."""
        if self._graphs:
            self._staged.synchronize()  # host-device sync, with the last step's copies out of the pinned buffers
        layout = self._buffers.fill(spans, shape.rows, shape.full, self.pool)
        self._attention.plan(layout.sequences, layout.in_window, fixed=shape.full)
        ops = self.backend.prepare(layout.segments, shape.rows) if shape.adapted else self.decoder.ops
        if self._graphs:
            self._staged.record()
        return layout, ops

    def row_norms(self, host: Tensor) -> RowNorms:
        return RowNorms(self.decoder, host, self.decoder.linear_specs)

    def handle_pixels(self, command: Pixels | ForgetPixels) -> None:
        assert self.multimodal
        self.multimodal.handle(command)

    def encode(self, work: ImageWork) -> ImageKey | None:
        """As `MultimodalRunner.encode`."""
        return self.multimodal.encode(work, self.pool) if self.multimodal else None

    def own_part(self, adapter: HostAdapter) -> HostAdapter:
        """With the size that it has in this runner's pool."""
        return adapter

    def run(self, spans: list[Span]) -> Tensor:
        """The hidden states that the spans want, in their order, before the final norm. Does not wait for them."""
        spans = spans if self.verifies else split_drafts(spans)
        tokens = sum(span.length for span in spans)
        adapted = self._batch_invariant or any(map(active_adapter, spans))  # a base row then keeps its kernels
        decoding = tokens == len(spans) or all(map(decodes, spans))
        captured = self._graphs.fit(tokens, decoding, adapted) if self._graphs else None
        shape = captured or BatchShape(tokens, False, adapted)
        layout, forward = self._stage(spans, shape, captured is not None)
        hidden = self._forward(layout, forward, shape.rows, captured)
        if self.recorder:
            self.recorder.record(spans)
        if self.head:
            self.head.expect(layout, shape)
        return hidden

    def _forward(self, layout: InputLayout, forward: Forward, rows: int, captured: BatchShape | None) -> Tensor:
        """Run the step that is staged, and return the hidden states that it wants."""
        batch = self._batch.first(rows)
        ids = self._buffers.known.index_select(0, self._buffers.sources[:rows])
        self._embedding_and_head.embed(ids, layout.segments, batch)
        if self.multimodal:
            self.multimodal.merge(zip(layout.ends, layout.spans, strict=True), batch, self.pool)
        if self._graphs and captured:
            self._graphs.replay(captured, self._attention)
        else:
            forward(self._attention)
        return batch.hidden.index_select(0, layout.wanted)

    def normed(self, hidden: HiddenStates) -> Tensor:
        return self._embedding_and_head.normed(hidden)

    def logits(self, hidden: HiddenStates) -> Tensor:
        return self._embedding_and_head.logits(hidden)


def _open_memory(settings: EngineSettings) -> DeviceMemory:
    if settings.device != "cuda":
        return DeviceMemory()
    from loramux.app.engine.runner.gpu_memory import GpuMemory  # it needs the `cuda` extra

    return GpuMemory(settings)
