"""The Triton backend against the torch one, through a layer of one rank's shard. It is alone in its sums."""

from itertools import accumulate
from types import SimpleNamespace

import pytest
from torch import distributed

from loramux.app.engine.ranks.runner import LOOPBACK
from loramux.base_model.checkpoint import Checkpoint
from loramux.base_model.ranks.checkpoint import RankCheckpoint
from loramux.base_model.ranks.decoder import RankDecoder, SummingJoints
from loramux.base_model.ranks.gathering import GatheringJoints
from loramux.base_model.ranks.split import Split
from loramux.lora.backends.backend import Capacity, Rows
from loramux.lora.backends.select import select_backend
from loramux.lora.shards import cut_adapter, shard_sites
from tests.adapters import read_adapter
from tests.experts import EVERYTHING, make_mixture
from tests.families import KINDS, make_family
from tests.kernels.test_expert_kernels import few_thread_blocks  # noqa: F401
from tests.lora.test_variant_backend import forward, place
from tests.numerics import DEVICE, DTYPE, assert_near

pytestmark = [pytest.mark.ranks] if DEVICE.type == "cpu" else []
GLM = {"moe_intermediate_size": 32, "n_routed_experts": 4, "n_group": 2, "num_experts_per_tok": 2}


@pytest.fixture(scope="module", autouse=True)
def alone():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def runs_of(mix, residents):
    ends = accumulate(rows for _, rows in mix)
    return [Rows(end - rows, end, residents.get(name)) for (name, rows), end in zip(mix, ends, strict=True)]


def load(folder, family, split):
    """Rank 1's decoder, and its parts of two adapters."""
    if family == "glm4_moe":
        if DEVICE.type == "cuda":
            pytest.skip("in bfloat16, the torch backend rounds the router's logits")
        model = make_mixture(folder / "model", family, num_hidden_layers=1, first_k_dense_replace=0, **GLM)
        kinds = {"a": EVERYTHING, "b": KINDS["norms"]}
    else:
        model = make_family(folder / "model", family, head_dim=16, intermediate_size=96, num_hidden_layers=1)
        kinds = {"a": KINDS["dora"], "b": KINDS["norms"]}
    whole, own = Checkpoint(model), RankCheckpoint(model, None, split, 1)
    arena, wholes = place({n: read_adapter(k.write(model, folder / n), whole) for n, k in kinds.items()}, whole.sites)
    parts = {name: cut_adapter(arena.cpu()[each.offset :], own.shard, DTYPE) for name, each in wholes.items()}
    return RankDecoder(own, DTYPE, DEVICE, False), *place(parts, shard_sites(own.shard))


@pytest.mark.parametrize(
    ("family", "split"),
    [("llama", Split(2)), ("glm4", Split(2)), ("glm4_moe", Split(2)), ("glm4_moe", Split(2, whole_experts=True))],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about rows that nothing writes
def test_a_layer(tmp_path, family, split):
    decoder, arena, residents = load(tmp_path, family, split)

    def hidden(name):
        backend = select_backend(name, decoder, arena, Capacity(16, 8, 16))
        summing = SimpleNamespace(prepare=lambda *step: SummingJoints(decoder, backend.prepare(*step)))
        return forward(decoder, summing, runs_of([("a", 2), (None, 1), ("b", 2)], residents))[0]

    assert_near(hidden("triton"), hidden("torch"), roundings=4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_attention_on_own_rows_and_experts_on_everyones(tmp_path):
    decoder, arena, residents = load(tmp_path, "glm4_moe", Split(2, whole_experts=True, whole_attention=True))
    mix = [("a", 2), (None, 1), ("b", 2)]

    def hidden(name):
        own, everyones = (select_backend(name, decoder, arena, Capacity(16, 8, 16)) for _ in range(2))
        gathered = everyones.prepare(runs_of([("b", 1), (None, 2), *mix], residents), 8, False)

        def prepare(*step):
            return GatheringJoints(decoder, own.prepare(*step), gathered, slice(3, 8), 8)

        return forward(decoder, SimpleNamespace(prepare=prepare), runs_of(mix, residents))[0]

    assert_near(hidden("triton"), hidden("torch"), roundings=4)
