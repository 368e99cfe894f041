"""A GPU's memory plan: steps of a size that suits the card, and for the pool all that they are measured to leave."""

from typing import TYPE_CHECKING

import structlog
from msgspec.structs import replace

from loramux.app.common.messages import EngineSettings
from loramux.app.engine.kv_cache.budget import Budget
from loramux.app.engine.runner.device_memory import GRANULE, MIB
from loramux.app.engine.runner.kv_memory import pooled_states
from loramux.app.engine.runner.memory import ADAPTER_SHARE, Least, MemoryPlan
from loramux.base_model.config import ModelRejected
from loramux.base_model.decoder import Decoder
from loramux.kernels.lora.table import MAX_SLICES

if TYPE_CHECKING:  # it needs the `cuda` extra
    from loramux.app.engine.runner.gpu_memory import GpuMemory

log = structlog.get_logger()
STEPS_SHARE = 0.14  # the most that steps of the default sizes are to take, of what the weights leave
FEWEST = {"max_step_tokens": 512, "max_running": 32}  # that the defaults are lowered to
FIXED = 1024 * MIB  # about what graphs and workspaces take with steps of any size
GRAPHS_A_LAYER = 16 * MIB  # about what CUDA itself takes for the graphs of all sizes, or half that for a few
SAMPLING_BYTES = 32  # for each logit, with the sampler's state
HEADROOM = 1.5  # over the measured peak, for the gaps between tensors and for steps that are laid out otherwise
LEAST_WORKING = 320 * MIB  # DoRA's norms and moves in the pool need it, between steps
MARGIN, MARGIN_SHARE = 256 * MIB, 0.005  # stays free, for other streams' tensors and kernels that load later
WIDE_RANK, WIDE_SHARE = 256, 0.45  # an adapter of that rank gets room if it takes at most so much of the pool


class GpuPlan(MemoryPlan):
    """An estimate chooses the steps' sizes, and a measurement the pool's."""

    def __init__(
        self, settings: EngineSettings, decoder: Decoder, least: Least, memory: "GpuMemory", for_images: int
    ) -> None:
        [self._room] = least([memory.available()])
        self._memory, self._for_images = memory, for_images
        super().__init__(scale_steps(settings, bytes_a_row(settings, decoder), self._room - for_images), decoder, least)
        self.most = self._divide(*self._split(self._room))
        self.few_graphs = self._room * STEPS_SHARE < FIXED

    def budget(self) -> Budget:
        memory, most = self._memory, self.most
        peak = memory.peak()
        memory.trim()
        memory.outside_torch += len(self._decoder.layers) * GRAPHS_A_LAYER // (1 + self.few_graphs)
        memory.hold(working := max(int(peak * HEADROOM), LEAST_WORKING) + self._for_images)
        margin = MARGIN + int(self._room * MARGIN_SHARE)
        [free] = self._least([min(memory.available() + memory.committed - margin - self._rounding(), self._room)])
        log.info("working memory measured", after_weights=self._room, peak=peak, working=working, left=free)
        return self._divide(*self._split(free), most.block_pages).within(most)

    def _split(self, free: int) -> tuple[int, int]:
        """The bytes of the adapters, and of the KV cache."""
        settings = self.settings
        for_context = self._costs.least(settings.max_context) if settings.max_context else 0
        wide = _wide_adapter_bytes(self._decoder)
        wanted = max(free * ADAPTER_SHARE, wide if wide <= free * WIDE_SHARE else 0)
        share = int(min(wanted, free - (settings.kv_memory or for_context))) // MIB * MIB
        adapters = settings.adapter_memory or share
        kv = settings.kv_memory or min(free - adapters, self._useful)
        if min(adapters, kv) <= 0 or adapters + kv > free:
            raise ModelRejected(
                f"The weights and steps leave {max(free, 0) // MIB} MiB of the GPU for adapters and the KV cache, too "
                "little. Lower --adapter-memory, --kv-memory, --max-context or --max-step-tokens, or use --quantize."
            )
        return adapters, kv

    def _rounding(self) -> int:
        """A layer that is not in a shared pool has two tensors, whose ends are rounded to granules."""
        states = self._decoder.states
        return 3 * GRANULE * (len(states) - (len(pooled_states(states, self.most)) if self.most.block_pages else 0))


def _wide_adapter_bytes(decoder: Decoder) -> float:
    """With pairs on every linear layer, and a tenth more for the pool's rounding to blocks."""
    specs = decoder.linear_specs
    values = sum((len(spec.slices) * spec.inputs + spec.outputs) * (spec.experts or 1) for spec in specs)
    return 1.1 * WIDE_RANK * values * decoder.embedding.element_size()


def bytes_a_row(settings: EngineSettings, decoder: Decoder) -> dict[str, int]:
    """Upper estimates, for a step's token and for a running sequence. Graphs and larger steps each count."""
    config = decoder.config
    widest = max(2 * config.intermediate, *(spec.outputs for spec in decoder.linear_specs))
    activations = 2 * (4 * widest + 24 * config.hidden)
    if experts := config.experts:  # each visit's two products with their deltas, and each token's logits and places
        activations += 2 * (experts.top * (12 * experts.width + 6 * config.hidden) + 16 * experts.number)
        activations += 16 * experts.shared_width
    shrunk = 8 * MAX_SLICES * settings.max_rank
    return {"max_step_tokens": activations + shrunk, "max_running": SAMPLING_BYTES * config.vocab_size}


def scale_steps(settings: EngineSettings, costs: dict[str, int], room: int) -> EngineSettings:
    """Halve the dearer of the sizes that no flag gave, until both fit their share of what the weights leave."""
    allowed = min(room * STEPS_SHARE, room - FIXED - (settings.kv_memory or 0) - (settings.adapter_memory or 0))
    while sum((taken := {name: getattr(settings, name) * cost for name, cost in costs.items()}).values()) > allowed:
        if not (names := [name for name in settings.scalable if getattr(settings, name) >= 2 * FEWEST[name]]):
            break
        dearer = max(names, key=taken.__getitem__)
        settings = replace(settings, **{dearer: getattr(settings, dearer) // 2})
    return settings
