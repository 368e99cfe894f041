"""The router's view of the map that replicas keep in Redis."""

import asyncio
import math
from contextlib import suppress

import msgspec
import structlog
from cachetools import TTLCache
from redis.exceptions import RedisError

from loramux.app.registry.cache.residency import HEARTBEAT, LOOKUP_TIMEOUT, TIMEOUT, connect, decode_tiers, replica_key
from loramux.app.registry.cache.residents import Tier

log = structlog.get_logger()

FRESH = 1.0  # seconds that an answer is used for, so a hot adapter costs one lookup in that time


class ResidencyLookup:
    """Which replicas hold an adapter, and in which tier: a cached reading of Redis."""

    def __init__(self, url: str) -> None:
        self._redis = connect(url)
        self._known: TTLCache[str, asyncio.Task[dict[str, Tier]]] = TTLCache(math.inf, FRESH)
        self._outage: asyncio.Task[None] | None = None

    async def of(self, id: str, store_uid: str, replicas: list[str]) -> dict[str, Tier]:
        """Each replica's fastest tier for any version of the id. Empty, at once, while Redis is away."""
        if self._outage:
            return {}
        if (lookup := self._known.get(id)) is None:
            lookup = self._known[id] = asyncio.create_task(self._look_up(id, store_uid, replicas))
        return await asyncio.shield(lookup)

    async def _look_up(self, id: str, store_uid: str, replicas: list[str]) -> dict[str, Tier]:
        try:
            async with asyncio.timeout(LOOKUP_TIMEOUT), self._redis.pipeline(transaction=False) as reads:
                for name in replicas:
                    reads.hget(replica_key(store_uid, name), id)
                found = zip(replicas, map(decode_tiers, await reads.execute()), strict=True)
            return {name: min(tier for _, tier in tiers) for name, tiers in found if tiers}  # "device" sorts first
        except (RedisError, OSError, msgspec.DecodeError) as error:
            if not self._outage:
                log.warning("Redis is unreachable: requests are routed by a hash of their adapter", cause=repr(error))
                self._outage = asyncio.create_task(self._wait_for_redis())
            return {}

    async def _wait_for_redis(self) -> None:
        while self._outage:
            await asyncio.sleep(HEARTBEAT)
            with suppress(RedisError, OSError):
                async with asyncio.timeout(TIMEOUT):
                    await self._redis.ping()
                log.info("Requests are routed by residency again")
                self._outage = None
