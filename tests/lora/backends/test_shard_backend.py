"""The Triton backend against the torch one, through a layer of one rank's shard. It is alone in its sums."""

import pytest
from torch import distributed

from loramux.app.doctor.checks.numerics import DEVICE, DTYPE, assert_near
from loramux.app.doctor.checks.random_adapters import place, segments_of
from loramux.app.engine.distributed.tensor_parallel import LOOPBACK
from loramux.base_model.distributed.checkpoint import ShardedCheckpoint
from loramux.base_model.distributed.decoder import AllRows, TensorParallelDecoder
from loramux.base_model.distributed.parallel_config import ParallelConfig
from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.lora.backends.backend import Capacity
from loramux.lora.backends.select import select_backend
from loramux.lora.memory.shards import cut_adapter, shard_specs
from tests.support.adapters.reading import read_adapter
from tests.support.kernels.lora_layers import TOKENS, few_thread_blocks, forward  # noqa: F401
from tests.support.models.experts import EVERYTHING, make_moe
from tests.support.models.families import KINDS, make_family

pytestmark = [pytest.mark.usefixtures("few_thread_blocks"), *[pytest.mark.ranks] * (DEVICE.type == "cpu")]
MIX = [(2, "a"), (1, None), (2, "b")]
GLM = {"moe_intermediate_size": 32, "n_routed_experts": 4, "n_group": 2, "num_experts_per_tok": 2}


@pytest.fixture(scope="module", autouse=True)
def alone():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
        distributed.init_process_group("gloo", store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def load(folder, family, split):
    """Rank 1's decoder, and its parts of two adapters."""
    if family == "glm4_moe":
        if DEVICE.type == "cuda":
            pytest.skip("in bfloat16, the torch backend rounds the router's logits")
        model = make_moe(folder / "model", family, num_hidden_layers=1, first_k_dense_replace=0, **GLM)
        kinds = {"a": EVERYTHING, "b": KINDS["norms"]}
    else:
        model = make_family(folder / "model", family, head_dim=16, intermediate_size=96, num_hidden_layers=1)
        kinds = {"a": KINDS["dora"], "b": KINDS["norms"]}
    whole, own = Checkpoint(model), ShardedCheckpoint(model, None, split, 1)
    adapters = {name: read_adapter(kind.write(model, folder / name), whole) for name, kind in kinds.items()}
    arena, wholes = place(adapters, whole.linear_specs, DTYPE, DEVICE)
    parts = {name: cut_adapter(arena.cpu()[each.offset :], own.shard, DTYPE) for name, each in wholes.items()}
    return TensorParallelDecoder(own, DTYPE, DEVICE, False), *place(parts, shard_specs(own.shard), DTYPE, DEVICE)


@pytest.mark.parametrize(
    ("family", "split"),
    [
        ("llama", ParallelConfig(2)),
        ("glm4", ParallelConfig(2)),
        ("glm4_moe", ParallelConfig(2)),
        ("glm4_moe", ParallelConfig(2, whole_experts=True)),
    ],
)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's, about rows that nothing writes
def test_a_layer(tmp_path, family, split):
    decoder, arena, residents = load(tmp_path, family, split)

    def hidden(name):
        backend = select_backend(name, decoder, arena, Capacity(16, 8, 16))
        return forward(decoder, backend.prepare(segments_of(MIX, residents), TOKENS))[0]

    assert_near(hidden("triton"), hidden("torch"), roundings=4)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_attention_on_own_rows_and_experts_on_everyones(tmp_path):
    decoder, arena, residents = load(tmp_path, "glm4_moe", ParallelConfig(2, whole_experts=True, whole_attention=True))

    def hidden(name):
        own, everyones = (select_backend(name, decoder, arena, Capacity(16, 8, 16)) for _ in range(2))
        everyone = AllRows(everyones.prepare(segments_of([(1, "b"), (2, None), *MIX], residents), 8), 8, slice(3, 8))
        return forward(decoder, own.prepare(segments_of(MIX, residents), TOKENS), everyone)[0]

    assert_near(hidden("triton"), hidden("torch"), roundings=4)
