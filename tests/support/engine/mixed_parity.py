"""Base rows and adapters in one batch against PEFT, on a CPU: through chunked prompts, and then the prefix cache."""

import torch

from tests.support.adapters.kinds import Kind
from tests.support.engine.top_logprobs import SCORING, error, start
from tests.support.models.tiny import oracle_logprobs

ALL_LINEAR = Kind({"target_modules": "all-linear"})
LEAST_EFFECT = 0.01  # of an adapter on the logprobs, so that one that was dropped would show


def largest_errors(model, kinds, harness=None, **settings):
    """From PEFT's logprobs, by the names of the kinds, and None for the base. Writes the adapters beside the model."""
    folders = {name: kind.write(model, model.parent / name, n) for n, (name, kind) in enumerate(kinds.items())}
    harness = (harness or start)(model, folders, **{"max_step_tokens": 32} | settings)
    kinds = {None: Kind()} | kinds
    prompts = {name: kind.prompt(model, 45 + 2 * n, n) for n, (name, kind) in enumerate(kinds.items())}

    def run(**options):
        starts = {name: kinds[name].adapter_start(ids) for name, ids in prompts.items()}
        return harness.run(harness.request(ids, n, adapter_start=starts[n], **options) for n, ids in prompts.items())

    errors, base = {}, Kind().base(model, torch.float32, "cpu")
    for name, first, again in zip(kinds, run(**SCORING), run(max_new_tokens=4, logprobs=True), strict=True):
        oracle = kinds[name].oracle(model, folders[name]) if name else base
        expected = oracle_logprobs(oracle, first.ids)
        assert again.cached_tokens or harness.engine.runner.budget.states, "The prefix cache was not used."
        if name and not kinds[name].added:
            assert (expected - oracle_logprobs(base, first.ids)).abs().max() > LEAST_EFFECT, "The adapter does nothing."
        cached = again.expected(expected if again.ids == first.ids else oracle_logprobs(oracle, again.ids))
        errors[name] = float(torch.stack([error(first, expected), (again.logprobs - cached).abs().max()]).max())
    return errors
