"""A GPU's memory plan, on a card that is only numbers."""

import random
from types import SimpleNamespace

import pytest
import torch

from loramux.app.common.messages import EngineSettings
from loramux.app.engine.runner.device_memory import GRANULE, MIB, granules
from loramux.app.engine.runner.gpu_plan import MARGIN, GpuPlan
from loramux.app.engine.span import PAGE_SIZE
from loramux.base_model.config import ModelRejected
from loramux.base_model.layers.kv_cache import PagedState
from loramux.base_model.specs.layers import AttentionSpec, MlpSpec, RopeSpec

GIB = 1 << 30
FULL = PagedState(2, (8, 128), torch.bfloat16, None)
ATTENTION = AttentionSpec("", 4096, "norm", 32, 8, 128, RopeSpec(128, {}), 1.0)
SPECS = [*ATTENTION.linear_specs(), *MlpSpec("", 4096, 14336, norm="norm").linear_specs()] * 32
DEFAULT_SIZES = ("max_running", "max_step_tokens")


class Card:
    committed = outside_torch = 0

    def __init__(self, free):
        self.free = free

    def available(self):
        return self.free

    def peak(self):
        return 400 * MIB

    def trim(self):
        self.free -= GIB  # the graphs'

    def hold(self, size):
        self.free -= size


def plan(room, states=(FULL,) * 32, scalable=DEFAULT_SIZES, **settings):
    """For Llama-3.1-8B's shape, whose weights have left so much."""
    config = SimpleNamespace(hidden=4096, intermediate=14336, vocab_size=128256, max_positions=1 << 17, experts=None)
    decoder = SimpleNamespace(config=config, linear_specs=SPECS, states=dict(enumerate(states)))
    decoder.layers, decoder.embedding = states * 2, torch.empty(0, dtype=torch.bfloat16)
    return GpuPlan(EngineSettings(model_folder="", scalable=scalable, **settings), decoder, list, Card(room), 0)


def sizes(plan):
    return plan.settings.max_step_tokens, plan.settings.max_running


def test_only_a_small_card_lowers_the_sizes_and_only_those_that_no_flag_gave():
    assert sizes(plan(36 * GIB)) == (8192, 256) and not plan(8 * GIB).few_graphs
    assert sizes(plan(6 * GIB)) == (1024, 64) and plan(6 * GIB).few_graphs
    assert sizes(plan(GIB)) == (512, 32)
    assert sizes(plan(6 * GIB, scalable=("max_running",))) == (8192, 32)
    assert sizes(plan(24 * GIB, kv_memory=21 * GIB, adapter_memory=GIB // 2)) == (2048, 128)


@pytest.mark.parametrize("seed", range(30))
def test_the_pool_takes_what_was_measured_to_be_left_within_the_addresses_that_graphs_have(seed):
    rng = random.Random(seed)
    window = rng.choice([None, 1024])
    flags = rng.choice([{}, {"kv_memory": GIB}, {"adapter_memory": GIB}, {"max_context": 16000}])
    own = plan(rng.randrange(5 * GIB, 80 * GIB), [FULL, FULL._replace(window=window)] * 16, **flags)
    budget, card = own.budget(), own._memory
    taken = budget.pages * own._costs.page + budget.window_pages * own._costs.window_page
    taken += 0 if budget.block_pages else budget.adapter_bytes
    assert all(final <= most for final, most in zip(budget, own.most, strict=True))
    assert taken <= card.free - MARGIN and budget.max_context < budget.pages * PAGE_SIZE
    assert bool(budget.block_pages) == flags.keys().isdisjoint({"kv_memory", "adapter_memory"})
    assert "kv_memory" in flags or taken > card.free - 4 * MARGIN


def test_a_context_that_is_asked_for_takes_the_adapters_share_until_none_is_left():
    assert plan(6 * GIB).budget().max_context < 30000 == plan(6 * GIB, max_context=30000).budget().max_context
    with pytest.raises(ModelRejected, match="--max-context"):
        plan(6 * GIB, max_context=40000).budget()


def test_a_small_pool_has_room_for_an_adapter_of_rank_256_unless_that_would_take_about_half_of_it():
    for room in range(5200 * MIB, 8000 * MIB, 100 * MIB):
        assert plan(room).budget().adapter_capacity > 1281 * MIB
    tiny = plan(4 * GIB).budget()
    assert tiny.max_context > 2 / 3 * tiny.pages * PAGE_SIZE


def test_pages_so_small_that_their_slots_would_pass_int32_share_no_pool():
    narrow = [PagedState(2, (1, 64), torch.float8_e4m3fn, None)] * 64
    assert plan(100 * GIB, narrow).most.block_pages and not plan(170 * GIB, narrow).most.block_pages


@pytest.mark.parametrize("seed", range(20))
def test_granules_cover_the_ranges_once_and_no_more(seed):
    ends = sorted(random.Random(seed).choices(range(0, 10 * GRANULE, GRANULE // 2), k=8))
    ranges = [range(*ends[at : at + 2]) for at in range(0, 8, 2)]
    wanted = sorted({byte - byte % GRANULE for each in ranges for byte in each[:: GRANULE // 2]})
    assert [start for run in granules(ranges) for start in run[::GRANULE]] == wanted
    assert all(run.stop % GRANULE == 0 for run in granules(ranges))
