"""The closed loop, in which each client sends its next request when its last one ends, and what it measures."""

import asyncio
import time
from dataclasses import dataclass
from itertools import pairwise

import uvloop
from msgspec import Struct

from loramux.app.cli.loadgen.client import Client, Reply
from loramux.app.cli.loadgen.workload import Workload


class Percentiles(Struct):
    p50: float
    p90: float
    p99: float


@dataclass
class Run:
    replies: list[Reply]
    seconds: float

    @property
    def input_tokens(self) -> int:
        return sum(len(reply.request.ids) for reply in self.replies)

    @property
    def output_tokens(self) -> int:
        return sum(reply.request.output for reply in self.replies)

    @property
    def first_tokens(self) -> list[float]:
        """Seconds to the first token of each stream, or to a prompt's scores."""
        return [reply.arrivals[0] for reply in self.replies if reply.arrivals]

    @property
    def gaps(self) -> list[float]:
        """Seconds for which a stream was silent, between any two of its reads."""
        return [later - earlier for reply in self.replies for earlier, later in pairwise(reply.arrivals)]


def drive(client: Client, workload: Workload, seed: str | None = None) -> Run:
    """Without a seed, no run finds another's prefixes in the server's cache. The first failure ends the run."""
    conversations, replies = iter(workload.draw(seed)), []

    async def one_client() -> None:
        for conversation in conversations:
            for request in conversation:
                replies.append(await client.generate(request))

    async def all_clients() -> float:
        started = time.perf_counter()
        await asyncio.gather(*(one_client() for _ in range(workload.clients)))
        return time.perf_counter() - started

    return Run(replies, uvloop.run(all_clients()))


def percentiles(seconds: list[float]) -> Percentiles | None:
    """By nearest rank, in milliseconds."""
    if not seconds:
        return None
    ordered = sorted(seconds)
    return Percentiles(*(round(1000 * ordered[(len(ordered) * p - 1) // 100], 2) for p in (50, 90, 99)))
