"""The fleet's map in Redis: which replica has which version in which tier, and each id's latest entry.

Each replica owns one hash, under a lease that it renews. No replica that has its store waits for Redis to serve
a request, and all that is written there can be rebuilt from the replica's own memory.
"""

import asyncio
from contextlib import suppress

import msgspec
import structlog
from redis.asyncio import Redis
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import RedisError

from loramux.app.common.errors import Problem
from loramux.app.engine.client import EngineClient
from loramux.app.registry.cache.residents import Residents, Tier
from loramux.app.registry.store.records import Entry
from loramux.app.registry.store.store import Store

log = structlog.get_logger()

LEASE = 10.0  # seconds
HEARTBEAT = 1.0
GATHER = 0.05  # changes within this time go out together
TIMEOUT = 2.0
LOOKUP_TIMEOUT = 0.25
BATCH = 256
_SERIAL = "#"  # no id looks like this


class Residency(msgspec.Struct, frozen=True, order=True):
    replica: str
    version: int
    tier: Tier


def connect(url: str) -> Redis:
    try:
        return Redis.from_url(url, retry=Retry(NoBackoff(), 0), decode_responses=True)
    except ValueError as error:
        raise Problem("invalid_redis_url", f"--redis-url cannot be used: {error}") from error


def replica_key(store_uid: str, replica: str) -> str:
    """Fleets with other stores may share the Redis."""
    return f"loramux:{{{store_uid}}}:replica:{replica}"


def decode_tiers(field: str | None) -> list[tuple[int, Tier]]:
    return msgspec.json.decode(field or "[]", type=list[tuple[int, Tier]])


class ResidencyMap:
    """This replica's client of that map. `run` keeps its own part up to date."""

    def __init__(self, url: str, store: Store, replica: str, residents: Residents, engine: EngineClient) -> None:
        self._redis = connect(url)
        self.reachable = True
        self._store, self._uid, self._roster = store, store.uid, f"loramux:{{{store.uid}}}:replicas"
        self._entries = f"loramux:{{{store.uid}}}:entries"  # ids, each scored by its latest entry's number
        self._seen: dict[str, Entry] = {}  # entries that Redis is yet to be told of
        self._replica, self._residents, self._engine = replica, residents, engine
        self._serial = 0  # of our last write, kept in the hash too; 0 asks for a rebuild
        self._changed: set[str] = set()
        self._on_device: set[str] = set()
        self._wake = asyncio.Event()
        residents.on_change = self._mark
        engine.on_residency = self._wake.set

    def _mark(self, id: str) -> None:
        if self._serial:
            self._changed.add(id)
            self._wake.set()

    def saw(self, head: Entry) -> None:
        if self._serial:
            self._seen[head.id] = head
            self._wake.set()

    async def announce(self, head: Entry) -> None:
        """Call before answering a change, for replicas that lack the store. `run` makes up for a miss."""
        if self.reachable:
            with suppress(RedisError, OSError):
                async with asyncio.timeout(LOOKUP_TIMEOUT):
                    await self._redis.zadd(self._entries, {head.id: head.number}, gt=True)

    async def latest_entry(self, id: str) -> int:
        """The number of the id's latest entry that any replica has seen, or 0 if Redis cannot say."""
        if self.reachable:
            with suppress(RedisError, OSError):
                async with asyncio.timeout(LOOKUP_TIMEOUT):
                    return int(await self._redis.zscore(self._entries, id) or 0)
        return 0

    async def run(self) -> None:
        task = asyncio.current_task()
        assert task
        while not task.cancelling():  # on Python 3.11, redis loses a cancellation that comes as a command is sent
            self._wake.clear()
            try:
                await self._publish()
            except (RedisError, OSError) as error:
                if self.reachable:
                    log.warning("Redis is unreachable: residency shows only this replica", cause=repr(error))
                self.reachable, self._serial = False, 0
                await asyncio.sleep(HEARTBEAT)
                continue
            if not self.reachable:
                log.info("Redis is reachable again")
            self.reachable = True
            await asyncio.sleep(GATHER)
            with suppress(TimeoutError):
                async with asyncio.timeout(HEARTBEAT if self._serial else 0):
                    await self._wake.wait()

    async def _publish(self) -> None:
        rebuild = not self._serial
        now = set(self._engine.on_device)
        for key in now ^ self._on_device:
            if packed := self._residents.host.entries.get(key):
                self._changed.update(packed.versions)
        ids = list(self._residents.by_id if rebuild else self._changed)
        seen = [(id, head.number) for id, head in (self._store.heads_seen if rebuild else self._seen).items()]
        self._on_device, self._changed, self._seen = now, set(), {}
        mine, replicas = replica_key(self._uid, self._replica), self._roster
        for start in range(0, max(len(ids), len(seen), 1), BATCH):
            async with asyncio.timeout(TIMEOUT), self._redis.pipeline() as writes:
                if not self._serial:
                    writes.delete(mine)
                self._serial += 1
                for id in ids[start : start + BATCH]:
                    if tiers := self._residents.tiers(id):
                        writes.hset(mine, id, msgspec.json.encode(tiers))
                    else:
                        writes.hdel(mine, id)
                if entries := dict(seen[start : start + BATCH]):
                    writes.zadd(self._entries, entries, gt=True)
                writes.hincrby(mine, _SERIAL)
                writes.sadd(replicas, self._replica)
                for key in mine, replicas, self._entries:
                    writes.pexpire(key, int(LEASE * 1000))
                if (await writes.execute())[-5] != self._serial:  # flushed, expired, or restarted from a snapshot
                    self._serial = 0
                    return

    async def others(self, id: str) -> list[Residency] | None:
        """Where the other replicas have an id, or None if Redis cannot say."""
        if not self.reachable:
            return None
        try:
            async with asyncio.timeout(LOOKUP_TIMEOUT), self._redis.pipeline(transaction=False) as reads:
                names = sorted(map(str, await self._redis.smembers(self._roster) - {self._replica}))
                for name in names:
                    reads.hmget(replica_key(self._uid, name), [id, _SERIAL])
                found = dict(zip(names, await reads.execute(), strict=True))
                if expired := [name for name, (_, serial) in found.items() if serial is None]:
                    await self._redis.srem(self._roster, *expired)  # one that lives adds itself again
            return [
                Residency(name, version, tier)
                for name, (tiers, _) in found.items()
                for version, tier in decode_tiers(tiers)
            ]
        except (RedisError, OSError, msgspec.DecodeError):
            return None

    async def close(self) -> None:
        with suppress(RedisError, OSError):
            async with asyncio.timeout(LOOKUP_TIMEOUT):
                await self._redis.srem(self._roster, self._replica)
                await self._redis.delete(replica_key(self._uid, self._replica))
        with suppress(RedisError, OSError):
            async with asyncio.timeout(LOOKUP_TIMEOUT):
                await self._redis.aclose()
