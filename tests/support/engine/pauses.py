"""Pauses and resets in the middle of an engine's steps."""

from loramux.app.common.messages import Pause, ResetPrefixCache, Resume
from tests.support.engine.harness import Result


def order(harness, command):
    """Step until the engine has answered it."""
    harness.results[command.id] = answer = Result(None)
    harness.engine.handle(command)
    while not answer.finish:
        harness.step()
    del harness.results[command.id]


def run_with_pauses(harness, requests, every=4):
    """As `Harness.run`. A third of the pauses also reset the prefix cache, and a third preempt as well."""
    results, pauses = [harness.submit(request) for request in requests], 0
    while not all(result.finish for result in results):
        for _ in range(every):
            harness.step()
        order(harness, Pause(-1))
        tokens = [len(result.tokens) for result in results]
        if pauses % 3 and pauses < 9:  # a long prompt needs some steps in a row
            order(harness, ResetPrefixCache(-2, preempt=pauses % 3 == 2))
        harness.step()
        assert [len(result.tokens) for result in results] == tokens and not harness.engine.busy
        harness.engine.handle(Resume())
        pauses += 1
    harness.run()
    assert pauses > 3 and harness.load.preemptions
    return results
