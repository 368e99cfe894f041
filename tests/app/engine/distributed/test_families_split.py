"""Gloo ranks against one, for the families that have layers of their own. `pytest -m ranks` runs them all."""

from functools import cache, partial

import pytest
from msgspec.structs import replace

from loramux.app.common.messages import EngineSettings
from loramux.base_model.loader.checkpoint import Checkpoint
from tests.support.adapters.kinds import KINDS, Kind
from tests.support.adapters.reading import read_adapter
from tests.support.engine.harness import Harness
from tests.support.engine.ranks import SCORED, SPLITS, assert_same, group_of, prompt, scored, spread
from tests.support.engine.resident_norms import assert_finished_alike
from tests.support.models import experts, gemma, gpt_oss, hybrids, images, latent, listed_families, towers
from tests.support.models.checkpoints import FORMATS, write_quantized
from tests.support.models.families import make_family

ON_REQUEST = pytest.mark.ranks
OSS_KINDS = {
    "everything": experts.EVERYTHING,
    "biases": Kind({"target_modules": ["v_proj"], "bias": "all"}),
    "dora": Kind({"target_modules": experts.ATTENTION, "use_dora": True, "modules_to_save": ["norm"]}),
}
EIGHT_EXPERTS = hybrids.EXPERTS | {"num_experts": 8}


def make_gemma(folder, layout, **overrides):
    return gemma.write_gemma(folder, gemma.text_config(layout, **overrides))


DENSE = {
    "qwen3.5": (hybrids.make_hybrid, hybrids.KINDS),
    **{f"gemma {layout}": (partial(make_gemma, layout=layout), gemma.KINDS) for layout in ("E2B", "12B")},
}
SPARSE = {
    "gpt-oss": (partial(gpt_oss.make_gpt_oss, num_local_experts=4), OSS_KINDS),
    "qwen3.5 sparse": (partial(hybrids.make_hybrid, sparse=True, **EIGHT_EXPERTS), hybrids.SPARSE_KINDS),
    "gemma 26B": (partial(make_gemma, layout="26B-A4B", num_experts=8), gemma.KINDS | {"experts": gemma.ON_EXPERTS}),
    **{f"deepseek {name}": (partial(latent.make_mla, name=name), latent.KINDS) for name in latent.MODELS},
}
for name in listed_families.MODELS:
    kinds = listed_families.kinds_of(name)
    sparse = kinds["plain"].config["target_parameters"]
    (SPARSE if sparse else DENSE)[name] = partial(listed_families.make_listed, name=name), kinds


@pytest.fixture(scope="module")
def group(request, tmp_path_factory):
    """Workers give transformers torch only if their first model needs that, as one with its towers does."""
    with group_of(request.param, towers.make_tower_model(tmp_path_factory.mktemp("first"), "gemma3")) as started:
        yield started


def on_ranks(size):
    return pytest.mark.parametrize("group", [size], indirect=True)


def settings_of(model, **changes):
    sizes = {"adapter_memory": 8 << 20, "kv_memory": 8 << 20, "max_running": 16, "max_step_tokens": 64}
    return EngineSettings(model_folder=str(model), **sizes | changes)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """base(name, form) gives settings for one rank, adapters that have been read, and one rank's results."""

    @cache
    def base(name, form=None):
        root, (make, kinds) = tmp_path_factory.mktemp("family"), (DENSE | SPARSE)[name]
        model = plain = make(root / "model")
        if form == "mxfp4":
            model = gpt_oss.to_mxfp4(plain, root / "mxfp4")
        elif form:
            model, _ = write_quantized(plain, root, FORMATS[form])
        checkpoint = Checkpoint(model)
        adapters = {key: read_adapter(kind.write(plain, root / key), checkpoint) for key, kind in kinds.items()}
        return settings_of(model), adapters, scored(Harness(settings_of(model), adapters))

    return base


def cases():
    matrix = [(name, None, "tensor") for name in DENSE] + [(name, None, split) for name in SPARSE for split in SPLITS]
    matrix += [("gpt-oss", "mxfp4", split) for split in ("tensor", "both")]  # a rank's inputs begin inside a group
    matrix += [("qwen3.5", "nf4", "tensor"), ("deepseek v3", "nf4", "tensor")]
    usual = "qwen3.5 sparse", None, "tensor"
    return [pytest.param(*case, marks=pytest.mark.soak if case == usual else ON_REQUEST) for case in matrix]


@on_ranks(2)
@pytest.mark.parametrize(("name", "form", "split"), cases())
def test_logprobs_are_one_ranks(group, base, name, form, split):
    settings, adapters, expected = base(name, form)
    assert_same(scored(spread(group, settings, adapters, split)), expected)


@ON_REQUEST
@on_ranks(2)
@pytest.mark.parametrize("split", ["tensor", "both"])
def test_recurrent_states_resume_from_the_prefix_cache(group, base, split):
    def twice(harness):
        options = {"logprobs": True, "max_new_tokens": 3}
        return [harness.run(harness.request(prompt(n, 150), "plain", **options) for n in range(2)) for _ in range(2)][1]

    settings, adapters, _ = base("qwen3.5 sparse")
    found = twice(spread(group, settings, adapters, split))
    assert any(result.cached_tokens for result in found)
    assert_same(found, twice(Harness(settings, adapters)))


@ON_REQUEST
@on_ranks(2)
@pytest.mark.parametrize(
    ("name", "split"),
    [*((name, "tensor") for name in ("qwen3.5", *towers.MODELS)), ("qwen3.5", "both"), ("qwen3_vl_moe", "both")],
)
def test_images(group, tmp_path, name, split):
    if name == "qwen3.5":
        model, harness_of = images.make_seeing(tmp_path / "model", sparse=True), images.SeeingHarness
        kinds = {each: images.KINDS[each] for each in ("dora", "whole")}
    else:
        model, harness_of = towers.make_tower_model(tmp_path / "model", name), towers.TowerHarness
        kinds = {"plain": towers.tower_kinds(name)["plain"]}
    folders = {each: kind.write(model, tmp_path / each) for each, kind in kinds.items()}

    def run(settings, ranks=None):
        harness, names = harness_of(settings, folders, True, ranks), enumerate([None, *folders])
        return harness.run([harness.request(prompt(n, 20), each, max_new_tokens=3, **SCORED) for n, each in names])

    settings = settings_of(model, max_step_tokens=150)
    assert_same(run(replace(settings, tensor_parallel=2, **SPLITS[split]), group), run(settings))


@ON_REQUEST
@on_ranks(2)
@pytest.mark.parametrize("name", ["llama", "gptq_desc_act", "qwen3.5", "deepseek v3"])
def test_doras_norms_add_up_over_the_ranks(group, tmp_path, name):
    if name in DENSE | SPARSE:
        make, kinds = (DENSE | SPARSE)[name]
        folder = kinds["dora"].write(model := make(tmp_path / "model"), tmp_path / "dora")
    else:
        sizes = {"num_key_value_heads": 1, "intermediate_size": 192, "attention_bias": True, "mlp_bias": True}
        folder = KINDS["biases_dora"].write(model := make_family(tmp_path / "model", "llama", **sizes), tmp_path / "a")
        model = write_quantized(model, tmp_path, FORMATS[name])[0] if name in FORMATS else model
    assert_finished_alike(settings_of(model, dtype="bfloat16", tensor_parallel=2), folder, group)


@ON_REQUEST
@on_ranks(4)
@pytest.mark.parametrize(
    ("name", "form"), [("qwen3.5", None), ("gemma 26B", None), ("nemotron", None), ("granite dense", None)]
)
def test_more_ranks_than_key_heads_or_groups(group, base, name, form):
    settings, adapters, expected = base(name, form)
    assert_same(scored(spread(group, settings, adapters)), expected)
