"""Stands in for the engine in http_side.py: each step gives every running sequence a random token, and costs nothing.

It is started as the engine is, after one argument of its own: the seconds that a step takes.
"""

import random
import sys
import time

import msgspec
import zmq

from loramux.app.common.messages import Cancel, Command, EngineOutputs, EngineRequest, Load, Output, Ready
from loramux.app.common.parent import exit_with_parent


def main() -> None:
    step_seconds, _, commands_address, events_address, _ = sys.argv[1:]
    exit_with_parent()
    context = zmq.Context()
    commands, events = context.socket(zmq.PULL), context.socket(zmq.PUSH)
    commands.hwm = events.hwm = 0
    commands.connect(commands_address)
    events.connect(events_address)
    events.send(
        msgspec.msgpack.encode(Ready(max_context=8192, pages=1, adapter_memory=1 << 20, max_vocab_size=1 << 20))
    )
    decode = msgspec.msgpack.Decoder(Command).decode
    remaining: dict[int, list[int]] = {}
    while True:
        commands.poll(0 if remaining else 500)
        started, outputs = time.monotonic(), []
        while commands.poll(0):
            match decode(commands.recv()):
                case EngineRequest(id=id, sampling=sampling, vocab_size=vocab_size):
                    remaining[id] = random.choices(range(300, vocab_size), k=sampling.max_new_tokens)
                case Cancel(id=id) if remaining.pop(id, None):
                    outputs.append(Output(id, finish="cancelled"))
        for id, tokens in list(remaining.items()):
            outputs.append(Output(id, [tokens.pop()], None if tokens else "length"))
            if not tokens:
                del remaining[id]
        time.sleep(max(0, started + float(step_seconds) - time.monotonic()))
        events.send(msgspec.msgpack.encode(EngineOutputs(outputs, Load(running=len(remaining)))))


if __name__ == "__main__":
    main()
