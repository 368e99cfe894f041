"""The ingress's end of Ray Serve: it deploys the replicas, and asks for one of them or for all."""

import asyncio
import logging
import socket
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

import msgspec
import ray
from msgspec.structs import replace
from ray import serve
from ray.serve.config import RequestRouterConfig
from ray.serve.exceptions import DeploymentUnavailableError
from ray.serve.handle import DeploymentHandle

from loramux.app.common.errors import Problem
from loramux.app.common.keys import Key
from loramux.app.common.startup import CannotStart
from loramux.app.fleet.member import Facts, ReplicaConfig
from loramux.app.fleet.placement import place
from loramux.app.fleet.replica import MARK, Replica
from loramux.app.fleet.shared_keys import SharedKeys
from loramux.app.server.connections import most_connections

ANSWER = 5.0  # seconds for every replica to answer
MOST_ON_A_NODE = 100  # the highest limit that Ray takes


class Replicas:
    """The Ray Serve deployment of a fleet's replicas."""

    def __init__(self, config: ReplicaConfig, environment: dict[str, str]) -> None:
        self._config, self._environment = config, environment
        self._name = f"loramux-{socket.gethostname()}-{config.settings.port}"
        self._keys = SharedKeys(self._name)
        self._keys.write(config.settings.keys)
        quieten_ray()
        self._handle: DeploymentHandle[Any] | None = None

    def deploy(self) -> None:
        """Returns once every replica is ready."""
        settings = self._config.settings
        nodes = [int(node["Resources"].get("GPU", 0)) for node in ray.nodes() if node["Alive"]]
        gpus, sharers, neighbours = place(
            settings.replicas, settings.engine.device, nodes, settings.engine.tensor_parallel
        )
        # Requests drain at the ingress, so a replica that is told to stop ends those that are left.
        each = replace(settings, replicas=1, drain_timeout=0, engine=replace(settings.engine, sharers=sharers))
        each = replace(each, tls_cert=None, tls_key=None)  # TLS ends at the ingress
        quiet = {"log_level": "WARNING", "enable_access_log": False}
        deployment = serve.deployment(
            Replica,
            num_replicas=settings.replicas,
            ray_actor_options={"num_cpus": 0, "num_gpus": gpus},
            max_replicas_per_node=min(neighbours, MOST_ON_A_NODE),
            max_ongoing_requests=most_connections(settings),  # a replica's own queue fills first, and says so
            max_constructor_retry_count=1,  # only at the first start: replacements are tried for ever
            health_check_period_s=1,
            health_check_timeout_s=10,  # three of these in a row, and it counts as hung
            graceful_shutdown_wait_loop_s=0.2,
            graceful_shutdown_timeout_s=settings.drain_timeout + ANSWER,
            request_router_config=RequestRouterConfig(
                request_router_class="loramux.app.fleet.router.ResidencyRouter",  # type: ignore[arg-type]
                request_router_kwargs={"redis_url": settings.redis_url},
            ),
        )
        config = msgspec.json.encode(replace(self._config, settings=each))
        serve.start(proxy_location="Disabled", logging_config=quiet)
        try:
            application = deployment.bind(config, neighbours, self._environment)
            handle = serve.run(application, name=self._name, route_prefix=None, logging_config=quiet)
        except RuntimeError as error:
            (status,) = serve.status().applications[self._name].deployments.values()
            cause = status.message.split(MARK)[1] if MARK in status.message else status.message or error
            raise CannotStart(f"A replica cannot start: {cause}") from error
        if len({facts["store"] for facts in handle.broadcast("record_replica_metadata").results()}) > 1:
            raise CannotStart("The replicas see different stores. Name a --store that all their machines share.")
        handle.broadcast("follow_keys").results()  # they may have changed while the replicas loaded
        self._handle = handle

    @property
    def deployed(self) -> bool:
        return self._handle is not None

    @asynccontextmanager
    async def one(self, adapter: str | None, is_work: bool, failed: set[str], until: float) -> AsyncIterator[Facts]:
        """Ray counts the request as that replica's until the block ends."""
        assert self._handle
        async with AsyncExitStack() as stack:
            try:
                async with asyncio.timeout_at(until):
                    chosen = await stack.enter_async_context(self._handle.choose_replica(adapter, is_work, failed))
            except (TimeoutError, DeploymentUnavailableError):
                raise no_replica() from None
            yield chosen.replica_metadata

    async def all(self) -> list[Facts]:
        return await self._tell("record_replica_metadata")

    async def replace_keys(self, keys: dict[str, Key]) -> None:
        """A replica that is starting, or does not answer, finds them itself."""
        await asyncio.to_thread(self._keys.write, keys)
        await self._tell("follow_keys")

    async def stop(self) -> None:
        await self._tell("stop")

    def remove(self) -> None:
        """A cluster that we only joined would keep the application."""
        if self._name in serve.status().applications:
            serve.delete(self._name)
        self._keys.remove()

    async def _tell(self, method: str) -> list[Any]:
        """The answers of those that live."""
        answers = []
        if self._handle:
            with suppress(TimeoutError, DeploymentUnavailableError):
                answers = await self._handle.broadcast(method).results_async(timeout_s=ANSWER, return_exceptions=True)
        return [answer for answer in answers if not isinstance(answer, BaseException)]


def quieten_ray() -> None:
    """In this process, Serve's errors go to our log. Its warnings are of every slow probe."""
    for name in "ray", "ray.serve":
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [], True
        logger.setLevel(logging.ERROR)
    # It would print a traceback for each request of a replica that has died, whose slots went with it.
    logger.addFilter(lambda record: "Failed to release reserved" not in str(record.msg))


def no_replica() -> Problem:
    return Problem("no_replica", "No replica is serving. The server's log has the cause. Try again shortly.")
