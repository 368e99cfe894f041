"""The routers' choices in transformers, and a load that reaches them by every way that the engine has."""

import itertools
import random
import re

import numpy as np
import torch

from tests.support.engine.speculation import FEW, spell


@torch.no_grad()
def oracle_experts(oracle, ids):
    """[len(ids), layers, top], with each token's experts in rising order, and zeros for a dense layer."""
    chosen, hooks = {}, []
    for name, module in oracle.named_modules():
        if found := re.search(r"layers\.(\d+)\.(\w+\.)?experts$", name):
            layer = int(found[1])
            hooks.append(module.register_forward_pre_hook(lambda _, given, at=layer: chosen.update({at: given[1]})))
    oracle(input_ids=torch.tensor([ids], device=oracle.device))
    for hook in hooks:
        hook.remove()
    dense = torch.zeros_like(next(iter(chosen.values())))
    layers = [chosen.get(layer, dense) for layer in range(oracle.config.get_text_config().num_hidden_layers)]
    return torch.stack(layers, 1).sort().values.cpu().numpy()


def returned_experts(harness, result):
    shape = harness.engine.ready().routed_shape
    return np.sort(np.frombuffer(result.routed_experts, shape.dtype).reshape(-1, shape.layers, shape.top))


def preempt_often(harness):
    """Every other sequence that needs its next page, whatever memory is left."""
    batch, turns = harness.engine.scheduler.batch, itertools.cycle([True, False])
    grow = batch.grow

    def grow_or_preempt(sequence):
        if preempted := next(turns):
            batch.preempt(sequence)
        return not preempted and grow(sequence)

    batch.grow = grow_or_preempt


def rollouts(harness, **options):
    """The results of prompts that share a prefix, which requests that ask for no experts have computed."""
    rng, names = random.Random(0), [None, *harness.adapters]
    prefix = rng.choices(range(20, 250), k=100)
    unasked = harness.run(harness.request(prefix, name, max_new_tokens=1) for name in names)
    assert not any(result.routed_experts for result in unasked)
    sampling = {"max_new_tokens": 36, "logit_bias": FEW, "temperature": 0.3} | options
    requests = [
        harness.request(
            prefix + spell(3 + 11 * n, n), names[n % len(names)], n=2, seed=n, routed_from=start, **sampling
        )
        for n, start in enumerate([0, 0, 37, 136])  # the last is the length of its prompt
    ]
    requests.append(harness.request(prefix[::-1], names[-1], max_new_tokens=0, routed_from=0))
    preempt_often(harness)
    harness.run(requests)
    assert harness.load.preemptions
    return [harness.results[id] for request in requests for id in request.ids]


def check_experts(harness, results, oracles):
    assert any(result.cached_tokens for result in results)
    for result in results:
        request = result.request
        assert result.finish in ("stop", "length")
        expected = oracle_experts(oracles[request.adapter and request.adapter.key], result.ids)
        np.testing.assert_array_equal(returned_experts(harness, result), expected[request.routed_from : -1])
