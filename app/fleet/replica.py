"""The actor that Ray Serve places, watches and replaces. It lives as long as the server that it starts."""

import asyncio
import os
from contextlib import suppress
from typing import Any

import httpx
import msgspec
import ray
import structlog
from msgspec.structs import replace
from ray import serve
from ray.serve._private import replica as ray_replica
from ray.serve.schema import ApplicationStatus

from loramux.app.common.child_process import Child, python_module
from loramux.app.common.keys import Key
from loramux.app.common.logs import FORMAT, configure_logging
from loramux.app.fleet.member import Facts, ReplicaConfig, Report
from loramux.app.fleet.shared_keys import SharedKeys
from loramux.app.fleet.shared_log import LOG_SOCKET, borrow_stderr
from loramux.app.registry.cache.host_tier import default_budget
from loramux.kernels.host import processors

log = structlog.get_logger()

MARK = "\x1f"  # around the cause of a failed start, which Ray hands on inside a traceback
KEYS_POLL = 1.0  # seconds between looks at the keys, for a replica that missed the word of their change


class Replica:
    """A Ray Serve actor that starts one server, and stands for it."""

    async def __init__(self, encoded: bytes, neighbours: int, environment: dict[str, str]) -> None:  # type: ignore[misc]
        config, address = msgspec.json.decode(encoded, type=ReplicaConfig), ray.util.get_node_ip_address()
        keep_grpc_on(address)
        os.environ[FORMAT] = config.settings.log_format
        configure_logging()
        budget = config.settings.host_adapter_memory or default_budget() // neighbours >> 21 << 21
        self._shared_keys, self._reading_keys = SharedKeys(serve.get_replica_context().app_name), asyncio.Lock()
        self._keys = await asyncio.to_thread(self._shared_keys.read)
        config.settings = replace(config.settings, host=address, host_adapter_memory=budget, keys=self._keys)
        if await asyncio.to_thread(is_replacement):  # the ids of --adapter may have been changed or deleted since
            config.settings = replace(config.settings, adapters=())
        threads = {"OMP_NUM_THREADS": str(max(1, processors() // neighbours))}
        self._stopping = False
        self._server: Child[Report, dict[str, Key]] = Child(
            python_module("loramux.app.fleet.member"),
            config,
            Report,
            environment=threads | environment,
            stderr=borrow_stderr(os.environ[LOG_SOCKET]) if LOG_SOCKET in os.environ else None,
        )
        self._keys_watcher = asyncio.create_task(self._poll_keys())
        if isinstance(report := await asyncio.to_thread(self._next_report), str):
            raise RuntimeError(f"{MARK}{report}{MARK}")
        self._facts = report
        self._http = httpx.AsyncClient(timeout=None, trust_env=False)
        self._watcher = asyncio.create_task(self._follow())

    def _next_report(self) -> Report:
        try:
            return self._server.receive()
        except EOFError:
            return f"Its server exited with status {self._server.process.wait()}."

    async def _follow(self) -> None:
        cause = await asyncio.to_thread(self._next_report)
        if not self._stopping:
            log.error("A replica has ended, and will be replaced", replica=self._facts["name"], cause=cause)
            os._exit(1)  # Ray acts on an actor's death at once, and on failed health checks only at the third

    async def follow_keys(self) -> None:
        """Give the server the fleet's keys, if they have changed."""
        async with self._reading_keys:
            if (keys := await asyncio.to_thread(self._shared_keys.read)) != self._keys:
                self._keys = keys
                self._server.send(keys)

    async def _poll_keys(self) -> None:
        while True:
            await asyncio.sleep(KEYS_POLL)
            with suppress(ray.exceptions.RayError):  # replicas serve on while a cluster's head node restarts
                await self.follow_keys()

    async def check_health(self) -> None:
        """Whether the server answers at all. It watches its engine itself, and exits if that fails."""
        if not self._stopping:
            await self._http.get(f"{self._facts['url']}/health")

    async def record_replica_metadata(self) -> Facts:
        return self._facts

    async def stop(self) -> None:
        self._stopping = True
        self._server.process.terminate()
        await asyncio.to_thread(self._server.process.wait)

    __del__ = stop  # Ray Serve awaits it, once the replica's requests have ended


def is_replacement() -> bool:
    """A fleet is deploying only until all of its first replicas are ready."""
    return serve.status().applications[serve.get_replica_context().app_name].status != ApplicationStatus.DEPLOYING


def keep_grpc_on(address: str) -> None:
    """Each replica of Ray Serve opens a gRPC port on every interface, and has no setting for it."""
    module: Any = ray_replica
    bind, host = module.add_port_to_grpc_server, f"[{address}]" if ":" in address else address
    module.add_port_to_grpc_server = lambda server, _: bind(server, f"{host}:0")
