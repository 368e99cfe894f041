"""Sends a generation to its client, whole or as server-sent events, and cancels it if the client leaves.

This is the path of every token. A stream costs one wake-up of the request's own task and one write for each step,
and a client that reads slowly gets all that has piled up in one event.
"""

import asyncio

from litestar.types import ASGIApp, Receive, Scope, Send

from loramux.app.api.http.writer import ReplyWriter
from loramux.app.api.serving.choice import Choice
from loramux.app.api.serving.generation import Generation
from loramux.app.api.serving.prompts import check_prompt_logprobs
from loramux.app.common.errors import Problem

JSON = [(b"content-type", b"application/json")]
EVENT_STREAM = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # nginx would hold the events back
]
GONE = Problem("client_gone", "The client closed the connection.")


async def reply(writer: ReplyWriter, stream: bool, receive: Receive) -> ASGIApp:
    """Raises a Problem that comes before the first event, so that it can still have its own status."""
    generation = writer.generation
    watcher = asyncio.create_task(cancel_on_disconnect(generation, receive))
    try:
        if stream:
            check_prompt_logprobs(generation.prompts, stream)
        changed = await generation.changes()
        if not stream:
            await generation.finished()
    except BaseException:
        watcher.cancel()
        generation.fail(GONE)
        raise

    async def respond(scope: Scope, receive: Receive, send: Send) -> None:
        try:
            if stream:
                await send_events(writer, changed, send)
            else:  # it can have millions of entries
                body = await asyncio.to_thread(writer.whole) if is_large(writer) else writer.whole()
                await send_whole(writer.shared.expand(body), send)
        finally:
            watcher.cancel()
            generation.fail(GONE)

    return respond


async def finished(generation: Generation, receive: Receive) -> list[Choice]:
    """For a route that answers once the whole generation has ended."""
    watcher = asyncio.create_task(cancel_on_disconnect(generation, receive))
    try:
        return await generation.finished()
    finally:
        watcher.cancel()
        generation.fail(GONE)


async def cancel_on_disconnect(generation: Generation, receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    generation.fail(GONE)


def is_large(writer: ReplyWriter) -> bool:
    generation = writer.generation
    entries = len(generation.choices) + generation.array_bytes // 4
    for choice in generation.choices:
        prompt, sampling = choice.prompt, choice.prompt.sampling
        each = 1 + sampling.top_logprobs + len(sampling.logprob_token_ids)
        entries += (len(choice.scores) + len(prompt.scores)) * each + sum(map(len, sampling.prompt_logprob_token_ids))
        entries += len(choice.ids) if writer.parses_each_token else 0
        entries += len(choice.routed) // 64
        if entries > 1000:
            return True
    return False


async def send_whole(pieces: list[bytes], send: Send) -> None:
    headers = [*JSON, (b"content-length", b"%d" % sum(map(len, pieces)))]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    await send_last_pieces(pieces, send)


async def send_last_pieces(pieces: list[bytes], send: Send) -> None:
    """Each waits until the client has taken the one before, so a part that repeats is never held twice."""
    for left, piece in enumerate(pieces, 1 - len(pieces)):
        await send({"type": "http.response.body", "body": piece, "more_body": left < 0})


async def send_events(writer: ReplyWriter, changed: dict[Choice, None], send: Send) -> None:
    generation, started = writer.generation, False
    while True:
        # No await comes between `changes` and these two lines, or a choice could end without its last event.
        body = b"".join([writer.frame % event for choice in changed for event in writer.events(choice)])
        last = not generation.unfinished
        if not started:
            started = True
            await send({"type": "http.response.start", "status": 200, "headers": EVENT_STREAM})
        if last:
            break
        for piece in writer.shared.expand(body):
            await send({"type": "http.response.body", "body": piece, "more_body": True})
        try:
            changed = await generation.changes()
        except Problem as problem:
            body = writer.frame % writer.failure(problem)
            break
    body += b"".join([writer.frame % event for event in writer.ending()])
    await send_last_pieces(writer.shared.expand(body), send)
