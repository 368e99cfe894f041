"""Stands in for the engine in http_side.py: each step gives every running sequence a random token, and costs nothing.

It is started as the engine is, after one argument of its own: the seconds that a step takes.
"""

import random
import sys
import time

from loramux.app.common.child_process import Parent
from loramux.app.common.messages import Cancel, Command, EngineOutputs, EngineRequest, Load, Logprob, Output, Ready


def main() -> None:
    step_seconds, api = float(sys.argv[1]), Parent(tuple, Command)
    api.send(Ready(max_context=8192, pages=1, adapter_memory=1 << 20, max_vocab_size=1 << 20))
    remaining: dict[int, list[int]] = {}
    scores: dict[int, list[Logprob] | None] = {}
    while True:
        api.wait(0 if remaining else 0.5)
        started, outputs = time.monotonic(), []
        for command in api.arrived(4096):
            match command:
                case EngineRequest(id=id, sampling=sampling, vocab_size=vocab_size):
                    remaining[id] = random.choices(range(300, vocab_size), k=sampling.max_new_tokens)
                    scores[id] = [Logprob(-1.5)] if sampling.logprobs else None
                case Cancel(id=id) if remaining.pop(id, None):
                    outputs.append(Output(id, finish="cancelled"))
        for id, tokens in list(remaining.items()):
            outputs.append(Output(id, [tokens.pop()], None if tokens else "length", scores=scores[id]))
            if not tokens:
                del remaining[id], scores[id]
        time.sleep(max(0, started + step_seconds - time.monotonic()))
        api.send(EngineOutputs(outputs, Load(running=len(remaining))))


if __name__ == "__main__":
    main()
