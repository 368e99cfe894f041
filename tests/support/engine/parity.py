"""The bound for a GPU: our error against float32 PEFT is at most twice that of PEFT in bfloat16."""

import torch
from transformers import DynamicCache

from loramux.app.common.messages import EngineSettings
from tests.support.adapters.kinds import Kind, misscaled
from tests.support.engine.harness import Harness
from tests.support.models.tiny import oracle_logprobs

SIZES = {"adapter_memory": 128 << 20, "kv_memory": 64 << 20, "max_running": 4, "max_step_tokens": 256}


class RoundedCache(DynamicCache):
    def update(self, keys, values, *args, **kwargs):
        return super().update(*(x.to(torch.float8_e4m3fn).to(x.dtype) for x in (keys, values)), *args, **kwargs)


def distance(oracle, results, fp8_cache, others=None):
    """The RMS difference of the oracle's logprobs from ours or from `others`, and those logprobs."""
    if fp8_cache:
        oracle.register_forward_pre_hook(
            lambda _, args, kwargs: (args, kwargs | {"past_key_values": RoundedCache()}), with_kwargs=True
        )
    expected = torch.cat([result.expected(oracle_logprobs(oracle, result.ids)) for result in results])
    found = torch.cat([result.logprobs for result in results]) if others is None else others
    return (found - expected).square().mean().sqrt().item(), expected


def preempt_youngest(scheduler):
    """Inside the next `schedule`, which then admits none: where steps overlap, its last token is still on the way."""

    def schedule_decodes(*arguments):
        del scheduler._schedule_decodes
        scheduler.batch.preempt([*scheduler.batch.running.values()][-1])
        return scheduler._schedule_decodes(*arguments)

    scheduler._schedule_decodes = schedule_decodes


def run_waves(harness, model, names, length):
    """Each name's results: through cut prompts and graphs, and then from a cached prefix with a preemption."""
    scored = {"max_new_tokens": 40, "logprobs": True, "temperature": 1.0}
    prompts = {name: Kind().prompt(model, length, n) for n, name in enumerate(names)}
    first = harness.run([harness.request(ids, name, prompt_logprobs=True, **scored) for name, ids in prompts.items()])
    again = [harness.submit(harness.request(ids, name, **scored)) for name, ids in prompts.items()]
    for _ in range(20):
        harness.step()
    preempt_youngest(harness.engine.scheduler)
    harness.run()
    assert all(result.cached_tokens and result.finish == "length" for result in again)
    results = {name: list(own) for name, *own in zip(names, first, again, strict=True)}
    alone = harness.request(Kind().prompt(model, 50), prompt_logprobs=True, **scored)
    results[None] += harness.run([alone])  # on the graphs that have no adapters
    return results


def check_parity(case, model, strong, others, device, loader=Kind, length=180, start=Harness, **settings):
    """Base rows and each adapter keep the bound, in one batch. `others` maps up to two names to Kinds.

    The Kind `strong` is also the control: against an oracle whose scale is 10% off, it must miss the bound.
    """
    adapters = dict(strong=strong, **others)
    root, fp8 = model.parent, settings.get("kv_dtype") == "fp8"
    folders = {name: kind.write(model, root / name, n) for n, (name, kind) in enumerate(adapters.items())}
    settings = {"model_folder": str(model), "device": device, "dtype": "bfloat16"} | SIZES | settings
    results = run_waves(start(EngineSettings(**settings), folders), model, [None, *folders], length)

    def oracle(folder, dtype):
        return loader().oracle(model, folder, dtype, device) if folder else loader().base(model, dtype, device)

    errors, bounds = {}, {}
    for name, own in results.items():
        errors[name], exact = distance(oracle(folders.get(name), torch.float32), own, fp8)
        theirs, _ = distance(oracle(folders.get(name), torch.bfloat16), own, fp8, exact)
        bounds[name] = 2 * theirs
        print(f"{case}, {name}: {errors[name]:.4f} against {theirs:.4f}")
    missed, _ = distance(oracle(misscaled(folders["strong"], root / "off"), torch.float32), results["strong"], fp8)
    print(f"{case}, scale off by 10%: {missed:.4f} against a bound of {bounds['strong']:.4f}")
    assert all(errors[name] <= bounds[name] for name in results), f"Errors of {errors} against bounds of {bounds}"
    assert missed > bounds["strong"], "A wrong scale passes."
