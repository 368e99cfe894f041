"""Runs the same requests in many random batches, and tells where their results differ from those of running alone."""

import random
from collections import Counter

from msgspec.structs import replace

from tests.support.adapters.kinds import KINDS, Kind

# Ranks that share a tile unevenly or take two passes, and changes to both ends, to the vocabulary and to the start.
NEIGHBOURS = {name: KINDS[name] for name in ("plain", "rank_7", "rank_33", "added_lora", "alora")}
SAMPLINGS = [
    {"temperature": 0.9, "top_p": 0.9, "top_logprobs": 5},
    {"top_logprobs": 20, "processed_logprobs": True, "frequency_penalty": 0.5},
    {"temperature": 1.2, "top_k": 40, "min_p": 0.001, "repetition_penalty": 1.1, "processed_logprobs": True},
]
NEW_TOKENS = 22  # which cross the end of a page


class Batches:
    """`kinds` are the harness's adapters. The first's request is in every batch, and the others' take turns."""

    def __init__(self, harness, model, kinds, length):
        self.harness, self.model, self.kinds, self.length = harness, model, kinds | {None: Kind()}, length
        self.seen = Counter()  # what happened to the requests that are watched
        self.alone = {name: harness.run([self._watched(name, "alone", True)])[0] for name in self.kinds}

    def _request(self, name, ids, **options):
        return self.harness.request(ids, name, adapter_start=self.kinds[name].adapter_start(ids), **options)

    def _prompt(self, name):
        return self.kinds[name].prompt(self.model, self.length)

    def _watched(self, name, salt, scored):
        options = SAMPLINGS[list(self.kinds).index(name) % len(SAMPLINGS)] | {"logprobs": True, "seed": 7}
        return self._request(
            name, self._prompt(name), max_new_tokens=NEW_TOKENS, cache_salt=salt, prompt_logprobs=scored, **options
        )

    def _neighbour(self, rng, names):
        name, options = rng.choice(names), rng.choice([{}, {}, {"logprobs": True}, *SAMPLINGS])
        ids = self.kinds[name].prompt(self.model, rng.choice([14, 14, rng.randint(14, self.length)]), rng.random())
        return self._request(name, ids, max_new_tokens=rng.randint(1, 2 * NEW_TOKENS), **options)

    def differences(self, batches, sizes):
        """(batch, adapter, what differs), with so many neighbours as one of `sizes`."""
        first, *others = self.kinds
        found = []
        for batch in range(batches):
            for name, result in self._run(batch, [first, others[batch % len(others)]], sizes).items():
                alone = self.alone[name]
                same = {"tokens": result.tokens == alone.tokens, "logprobs": result.scores == alone.scores}
                same["prompt logprobs"] = result.prompt_scores in (None, alone.prompt_scores)
                found += [(batch, name, what) for what, equal in same.items() if not equal]
                self.seen["cached"] += result.cached_tokens > 0
        return found

    def scores_its_reply_alike(self):
        """Whether the first's reply, given as a prompt, has the logprobs that it was drawn with."""
        name, alone = next(iter(self.alone.items()))
        [scored] = self.harness.run([self._request(name, alone.ids, max_new_tokens=0, prompt_logprobs=True)])
        return scored.logprobs.equal(alone.logprobs)

    def _run(self, batch, watched, sizes):
        rng, harness, scheduler = random.Random(batch), self.harness, self.harness.engine.scheduler
        pages = scheduler.batch.kv_caches[0].pages
        names, salt = rng.choice([[None], watched, list(self.kinds), list(self.kinds)]), str(batch)
        if batch % 3 == 1:  # leaves some of the prompt's pages in the cache
            ids, start = self._prompt(watched[0]), self.kinds[watched[0]].adapter_start(self._prompt(watched[0]))
            ids = ids[: rng.randint(17, self.length)]
            harness.run([harness.request(ids, watched[0], adapter_start=start, max_new_tokens=1, cache_salt=salt)])
        neighbours, settings = [self._neighbour(rng, names) for _ in range(rng.choice(sizes))], scheduler._settings
        if batch % 2:
            room = min(len(neighbours) + rng.randint(5, self.length // 2), settings.max_step_tokens)
            scheduler._settings = replace(settings, max_step_tokens=room)
        early = rng.randint(0, len(neighbours))
        for request in neighbours[:early]:
            harness.submit(request)
        for _ in range(rng.randint(0, 2)):
            harness.step()
        results = {name: harness.submit(self._watched(name, salt, batch % 3 == 0)) for name in watched}
        own, late, taken, squeezed = results[watched[0]], neighbours[early:], [], batch % 4 >= 2
        while harness.engine.busy or late:
            for _ in range(rng.randint(0, len(late))):
                harness.submit(late.pop())
            sequence = scheduler.batch.running.get(own.request.id)
            self.seen["chunked"] += bool(sequence and 0 < sequence.computed < self.length)
            if squeezed and own.tokens:  # takes every free page until the request has been preempted
                taken += [pages.take() for _ in range(pages.available * (sequence is not None))]
                if sequence is None:
                    self.seen["preempted"] += own.finish is None
                    pages.release(taken)
                    squeezed, taken = False, []
            harness.step()
        pages.release(taken)
        scheduler._settings = settings
        return results
