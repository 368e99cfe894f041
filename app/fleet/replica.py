"""The actor that Ray Serve places, watches and replaces. It lives as long as the server that it starts."""

import asyncio
import os
import sys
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

from loramux.app.common.logs import FORMAT, configure_logging
from loramux.app.fleet.member import Order
from loramux.app.fleet.shared_log import LOG_SOCKET, borrow_stderr
from loramux.app.registry.cache.host_tier import default_budget

log = structlog.get_logger()

MARK = "\x1f"  # around the cause of a failed start, which Ray hands on inside a traceback


class Replica:
    async def __init__(self, encoded: bytes, neighbours: int, environment: dict[str, str]) -> None:  # type: ignore[misc]
        order, address = msgspec.json.decode(encoded, type=Order), ray.util.get_node_ip_address()
        keep_grpc_on(address)
        os.environ[FORMAT] = order.settings.log_format
        configure_logging()
        budget = order.settings.host_adapter_memory or default_budget() // neighbours >> 21 << 21
        order.settings = replace(order.settings, host=address, host_adapter_memory=budget)
        if await asyncio.to_thread(is_replacement):  # the ids of --adapter may have been changed or deleted since
            order.settings = replace(order.settings, adapters=())
        threads = {"OMP_NUM_THREADS": str(max(1, (os.cpu_count() or 1) // neighbours))}
        reading, writing = os.pipe()
        self._stopping = False
        self._reports = open(reading, "rb")  # noqa: ASYNC230, SIM115
        self._server = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "loramux.app.fleet.member", str(writing)),
            stdin=asyncio.subprocess.PIPE,  # closes when this process ends, however it does, and the server follows
            stderr=borrow_stderr(os.environ[LOG_SOCKET]) if LOG_SOCKET in os.environ else None,
            pass_fds=[writing],
            env=os.environ | threads | environment,
        )
        os.close(writing)
        assert self._server.stdin
        self._server.stdin.write(msgspec.json.encode(order) + b"\n")
        self._facts = await self._next_report()
        if "error" in self._facts:
            raise RuntimeError(f"{MARK}{self._facts['error']}{MARK}")
        self._http = httpx.AsyncClient(timeout=None, trust_env=False)
        self._watcher = asyncio.create_task(self._follow())

    async def _next_report(self) -> dict[str, str]:
        if line := await asyncio.to_thread(self._reports.readline):
            return msgspec.json.decode(line, type=dict[str, str])
        return {"error": f"Its server exited with status {await self._server.wait()}."}

    async def _follow(self) -> None:
        cause = (await self._next_report())["error"]
        if not self._stopping:
            log.error("A replica has ended, and will be replaced", replica=self._facts["name"], cause=cause)
            os._exit(1)  # Ray acts on an actor's death at once, and on failed health checks only at the third

    async def check_health(self) -> None:
        """Whether the server answers at all. It watches its engine itself, and exits if that fails."""
        if not self._stopping:
            await self._http.get(f"{self._facts['url']}/health")

    async def record_replica_metadata(self) -> dict[str, str]:
        return self._facts

    async def stop(self) -> None:
        self._stopping = True
        with suppress(ProcessLookupError):
            self._server.terminate()
        await self._server.wait()

    __del__ = stop  # Ray Serve awaits it, once the replica's requests have ended


def is_replacement() -> bool:
    """A fleet is deploying only until all of its first replicas are ready."""
    return serve.status().applications[serve.get_replica_context().app_name].status != ApplicationStatus.DEPLOYING


def keep_grpc_on(address: str) -> None:
    """Each replica of Ray Serve opens a gRPC port on every interface, and has no setting for it."""
    module: Any = ray_replica
    bind, host = module.add_port_to_grpc_server, f"[{address}]" if ":" in address else address
    module.add_port_to_grpc_server = lambda server, _: bind(server, f"{host}:0")
