"""Several gloo ranks against one. `pytest -m ranks` runs the whole matrix."""

import itertools
from functools import cache

import pytest
import torch
from msgspec.structs import replace

from loramux.app.common.messages import Cancel, Drop, EngineSettings, Pin, Pooling, Unpin
from loramux.base_model.loader.checkpoint import Checkpoint
from tests.support.adapters.heads import make_classifier
from tests.support.adapters.kinds import KINDS, Kind
from tests.support.adapters.reading import read_adapter
from tests.support.engine.constraints import grammar
from tests.support.engine.draft_heads import assert_logits_are, watch_head
from tests.support.engine.harness import Harness, Result
from tests.support.engine.ranks import SCORED, SPLITS, TOLERANCE, assert_same, group_of, prompt, scored, spread
from tests.support.engine.speculation import FEW, guess_at_any_cost, spell
from tests.support.models import families
from tests.support.models.checkpoints import FORMATS, WHOLE_BLOCKS, scheme, schemes, write_quantized
from tests.support.models.draft_heads import add_mtp, eagle3_oracle, make_eagle3, mtp_oracle
from tests.support.models.experts import EVERYTHING, EVERYTHING_APART, MODELS, Apart, make_moe
from tests.support.models.tiny import EOS, load_oracle, make_adapter

ON_REQUEST = pytest.mark.ranks
SIZES = {"num_attention_heads": 8, "head_dim": 16, "intermediate_size": 192}  # and two KV heads, for up to four ranks
MIXTURES = {
    "mixtral": {"num_local_experts": 8, "sliding_window": 9},
    "qwen3_moe": {"moe_intermediate_size": 64},
    "granitemoe": {"num_local_experts": 4},
    "glm4_moe": {"moe_intermediate_size": 64, "num_hidden_layers": 3},
}
DENSE = {"llama": {"attention_bias": True, "mlp_bias": True}} | families.MODELS
SHARED_DORA = Apart({"target_modules": r".*(_attn\..|shared_experts\..*)_proj", "use_dora": True})
LLAMA_KINDS = ["plain", "biases_dora", "biases_both", "dora_ends", "head", "added_saved", "saved_norms", "alora"]
ROUNDING = ("w8a8", "fp8_tensor", "mixed")  # each rank rounds its own part of a row of activations
WEIGHT_ONLY = schemes(scheme("float-quantized", "float", 8))  # or a layer of one block would round its inputs too
FORMS = FORMATS | {name: FORMATS[name]._replace(config=WEIGHT_ONLY) for name in ("fp8_block", "fp8_ue8m0")}


def kinds_of(family):
    if family in MODELS:
        dora = SHARED_DORA if family == "glm4_moe" else Kind({"target_modules": ["k_proj", "o_proj"], "use_dora": True})
        return {"stacked": EVERYTHING, "apart": EVERYTHING_APART, "dora": dora, "head": KINDS["head"]}
    return {name: KINDS[name] for name in LLAMA_KINDS} if family == "llama" else families.KINDS


@pytest.fixture(scope="module", params=[4, pytest.param(2, marks=ON_REQUEST)])
def group(request, model_folder):
    with group_of(request.param, model_folder) as started:
        yield started


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    """base(family, format) gives settings for one rank, and adapters that have been read."""

    @cache
    def written(family):
        root = tmp_path_factory.mktemp(family)
        if family in MODELS:
            model = make_moe(root / "model", family, **SIZES | MIXTURES[family])
        else:
            model = families.make_family(root / "model", family, **DENSE[family] | SIZES)
        return model, {name: kind.write(model, root / name) for name, kind in kinds_of(family).items()}

    @cache
    def base(family, form=None):
        model, adapters = written(family)
        if form:
            model, _ = write_quantized(model, tmp_path_factory.mktemp(form), FORMS[form])
        checkpoint = Checkpoint(model)
        settings = EngineSettings(model_folder=str(model), adapter_memory=8 << 20, kv_memory=4 << 20, max_running=16)
        return replace(settings, max_step_tokens=64), {
            n: read_adapter(each, checkpoint) for n, each in adapters.items()
        }

    return base


def cases():
    usual = {("llama", "gptq", "tensor"), ("gemma3_text", None, "tensor"), ("glm4_moe", "fp8_block", "tensor")}
    usual |= {("qwen3_moe", "gptq", "experts"), ("glm4_moe", None, "both")}
    matrix = [
        *itertools.product(["llama"], [None, *(name for name in FORMATS if name not in ROUNDING)], ["tensor"]),
        *itertools.product(families.MODELS, [None], ["tensor"]),
        *itertools.product(["qwen3_moe", "glm4_moe"], [None, "gptq", "fp8_block", "nf4"], SPLITS),
        *itertools.product(["mixtral", "granitemoe"], [None], SPLITS),
        *itertools.product(["qwen3_moe"], ["gptq_desc_act", "nvfp4_modelopt"], ["experts"]),
    ]
    return [pytest.param(*case, marks=() if case in usual else ON_REQUEST) for case in matrix]


@pytest.mark.parametrize(("family", "form", "split"), cases())
def test_logprobs_are_one_ranks(group, base, family, form, split):
    settings, adapters = base(family, form)
    assert_same(scored(spread(group, settings, adapters, split)), scored(Harness(settings, adapters)))


@ON_REQUEST
def test_ranks_round_to_nf4_as_one_does(group, base):
    """A rank's share of the down projection begins inside a block."""
    settings, adapters = base("llama")
    settings = replace(settings, quantize="nf4")
    assert_same(scored(spread(group, settings, adapters)), scored(Harness(settings, adapters)))


@ON_REQUEST
@pytest.mark.parametrize("form", ROUNDING)
def test_rounding_activations_by_parts_is_as_near_to_the_exact_model(group, base, form):
    def logprobs(harness):
        return torch.cat([result.logprobs[:-3] for result in scored(harness)])

    exact, one = (logprobs(Harness(*base("llama", each))) for each in (None, form))
    several = logprobs(spread(group, *base("llama", form)))
    assert (several - exact).abs().mean() < 1.25 * (one - exact).abs().mean()


@ON_REQUEST
@pytest.mark.parametrize("split", ["tensor", "experts"])
def test_attention_and_experts_in_whole_blocks_of_fp8_round_as_one_rank_does(group, tmp_path, split):
    """An activation within float32's error of a tie can round either way, and spoils its sequence."""
    sizes = SIZES | {"hidden_size": 256, "moe_intermediate_size": 1024, "num_experts": 4, "mlp_only_layers": []}
    source = make_moe(tmp_path / "model", "qwen3_moe", **sizes | {"head_dim": 128, "num_hidden_layers": 1})
    model, plain = write_quantized(source, tmp_path, WHOLE_BLOCKS)
    adapters = {"a": read_adapter(EVERYTHING_APART.write(plain, tmp_path / "a"), Checkpoint(model))}
    settings = EngineSettings(model_folder=str(model), adapter_memory=8 << 20, kv_memory=4 << 20, max_running=16)
    found, expected = (
        each.run(each.request(prompt(n, 3), name, max_new_tokens=1, **SCORED) for n in range(6) for name in (None, "a"))
        for each in (spread(group, settings, adapters, split), Harness(settings, adapters))
    )
    errors = [(ours.logprobs - theirs.logprobs).abs().max() for ours, theirs in zip(found, expected, strict=True)]
    assert max(sorted(errors[n::2])[3] for n in (0, 1)) < TOLERANCE, errors


@pytest.mark.parametrize("split", ["tensor", "both"])
def test_adapters_add_no_collective_and_a_rank_holds_a_part_of_each(group, base, split):
    settings, adapters = base("glm4_moe")
    harness, counts = spread(group, settings, adapters, split), []
    for n, name in enumerate([None, *adapters]):
        before = group.collectives
        harness.run([harness.request(prompt(n, 9), name, max_new_tokens=2)])
        counts.append(group.collectives - before)
    each_step = 2 * 3 + ("data_parallel_attention" in SPLITS[split])  # two sums in each layer, and the last states
    assert counts == [2 * each_step + 1] * len(counts)  # and the drawn token
    assert harness.engine.runner.pool["stacked"].size < harness.adapters["stacked"].size


@ON_REQUEST
@pytest.mark.parametrize("split", ["tensor", "both"])
def test_drafts_change_no_result(group, base, split, monkeypatch):
    def run(harness):
        own = {"logit_bias": FEW, "logprobs": True, "max_new_tokens": 30}
        return harness.run(harness.request(spell(9 + n, n), a, **own) for n, a in enumerate([None, "stacked", "head"]))

    guess_at_any_cost(monkeypatch)
    settings, adapters = base("glm4_moe")
    harness = spread(group, settings, adapters, split, speculate=4)
    results = run(harness)
    assert_same(results, run(Harness(settings, adapters)))
    assert 0 < sum(result.accepted_tokens for result in results) < harness.load.draft_tokens


@ON_REQUEST
@pytest.mark.parametrize("kind", ["mtp", "eagle3"])
def test_the_driver_runs_a_draft_head_whole(group, tmp_path, kind, monkeypatch):
    guess_at_any_cost(monkeypatch)
    model = add_mtp(make_moe(tmp_path / "model", "glm4_moe", **SIZES | MIXTURES["glm4_moe"]))
    adapter, head = (
        make_adapter(model, tmp_path / "a", target_modules=["o_proj"]),
        make_eagle3(model, tmp_path / "head"),
    )
    draft, oracle = ("mtp", mtp_oracle(load_oracle(model))) if kind == "mtp" else (head, eagle3_oracle(head, [2, 1, 0]))
    settings = EngineSettings(model_folder=str(model), speculate=4, draft=str(draft), max_running=16)
    harness = spread(group, settings, {"a": adapter}, "experts" if kind == "mtp" else "tensor")
    guesses = watch_head(harness)
    harness.run(harness.request(spell(20, n), name, logit_bias=FEW) for n, name in enumerate([None, "a"]))
    assert_logits_are(harness, guesses(), oracle, {None: load_oracle(model), "a": load_oracle(model, adapter)})


def varied(harness, model_folder):
    pattern, names = grammar(model_folder, r"(yes|no|maybe)(, [0-9]{1,3}){4}\."), [None, *harness.adapters]
    sampled = {"temperature": 1.0, "logprobs": True, "max_new_tokens": 22}
    kinds = [sampled, sampled, sampled | {"grammar": pattern, "stop_token_ids": [EOS]}, {"pooling": "mean"}]
    try:
        return harness.run(
            harness.request(prompt(n % 9, 13 + n % 3), names[n // 4], seed=n, **kinds[n % 4]) for n in range(12)
        )
    finally:
        harness.engine.structured_output.worker.close()


@pytest.fixture(scope="module")
def varied_on_one(base, model_folder):
    return varied(Harness(*base("qwen3_moe")), model_folder)


@pytest.mark.parametrize(
    ("split", "overlap"),
    [
        pytest.param(*case, marks=pytest.mark.soak if case == ("both", True) else ON_REQUEST)
        for case in itertools.product(SPLITS, [True, False])
    ],
)
def test_grammars_seeds_and_embeddings_under_preemption_and_eviction(
    group, base, model_folder, varied_on_one, split, overlap
):
    roomy = spread(group, *base("qwen3_moe"), split)
    runner = roomy.engine.runner
    page_bytes = sum(cache[:, 0].nbytes for cache in runner._batch.states.values())
    room = max(runner.pool.measure(each.offset) for each in roomy.adapters.values()) + 256
    harness = spread(group, *base("qwen3_moe"), split, overlap, kv_memory=5 * page_bytes, adapter_memory=room)
    assert_same(varied(harness, model_folder), varied_on_one)
    assert harness.load.preemptions and harness.evicted and not harness.load.used_pages


def test_sequences_spread_over_the_ranks_and_return_to_their_prefixes(group, base):
    harness, prompts = spread(group, *base("qwen3_moe"), "attention", max_step_tokens=256), range(group.size)
    first = [harness.submit(harness.request(prompt(n, 40), "stacked", logprobs=True)) for n in prompts]
    batch = harness.engine.scheduler.batch
    while not batch.running:
        harness.step()
    assert sorted(each.dp_rank for each in batch.running.values()) == list(prompts)
    harness.run()
    again = [harness.run([harness.request(prompt(n, 40), "stacked", logprobs=True)])[0] for n in prompts]
    assert [result.cached_tokens for result in again] == [32] * group.size
    assert_same(again, first)


@pytest.mark.parametrize(("family", "split"), [("llama", "tensor"), ("qwen3_moe", "attention")])
def test_heads_score_as_on_one_rank(group, base, tmp_path, family, split):
    settings, adapters = base(family)
    for task in "SEQ_CLS", "TOKEN_CLS":
        targets = {"target_modules": ["q_proj", "o_proj"]}
        make_classifier(settings.model_folder, tmp_path / task, task, **targets)
        adapters = adapters | {task: tmp_path / task}
    asked = {
        "SEQ_CLS": Pooling(67, 68, True),
        "TOKEN_CLS": Pooling(0, 70, True),
        "head": Pooling(69, 70, False, (5, 6)),
    }
    found, expected = (
        harness.run([harness.request(prompt(0, 70), name, pooling=pooling) for name, pooling in asked.items()])
        for harness in (spread(group, settings, adapters, split), Harness(settings, adapters))
    )
    assert [len(result.embedding) for result in found] == [3, 210, 2]
    assert_same(found, expected)


def test_host_memory_is_free_once_the_last_output_is_sent(group, base):
    """An adapter's bytes are spoiled as soon as the engine lets go of them, and then put back."""
    settings, adapters = base("qwen3_moe")
    harness = spread(group, settings, adapters)
    for place in harness.adapters.values():
        request, held = harness.request([3, 4], place.key), harness.host[place.offset : place.offset + place.size]
        saved, pin = held.clone(), Pin(-1, place)
        for commands in ([pin], [Unpin(place.key), Drop(place.key)], [request, Cancel(request.id)], [pin]):
            held.copy_(saved)
            harness.results = {pin.id: Result(None), request.id: Result(request)}
            for command in commands:
                harness.engine.handle(command)
            harness.run()
            held.zero_()
    assert_same(scored(harness), scored(Harness(settings, adapters)))
