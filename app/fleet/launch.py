"""Starting a fleet. Ray reads its settings when it is imported, so this module imports it late."""

import logging
import os
import secrets
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NoReturn

from msgspec.structs import replace

from loramux.app.common.logs import start_log
from loramux.app.common.settings import Settings
from loramux.app.common.startup import CannotStart
from loramux.app.common.threads import ASKED_THREADS
from loramux.app.fleet.shared_log import LOG_SOCKET, lend_stderr
from loramux.app.server.hooks import OnReady

OBJECT_STORE = 80 << 20  # about the least that Ray takes. No request passes through it
PLAIN = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "GRPC_VERBOSITY": "ERROR",
    "RAY_DEDUP_LOGS": "0",  # replicas' lines reach our log as they were written
    "RAY_DISABLE_WORKER_LOG_PREFIX": "1",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # under `uv run` it would copy the working directory and install it again
    "RAY_agent_register_timeout_ms": "300000",  # how long the first actor waits for Ray's agents on a busy machine
}


def cluster_address() -> str | None:
    address = os.environ.get("RAY_ADDRESS")
    return None if address in ("", "local") else address


def check_fleet(device: str, store: str | None) -> bool:
    """Returns whether the replicas will run on a cluster that exists already."""
    if not all(map(find_spec, ("ray", "aiohttp", "grpc"))):
        raise CannotStart(
            "--replicas needs the `fleet` extra. Install it with `pip install '.[fleet]'` or `uv sync --extra fleet`."
        )
    address = cluster_address()
    if address and "://" in address:
        raise CannotStart("RAY_ADDRESS is a URL. Run this on one of the cluster's nodes, with `auto` or HOST:PORT.")
    if address and (device == "auto" or not store):
        raise CannotStart("With RAY_ADDRESS, replicas run on other machines. Name --device, and a --store they share.")
    return bool(address)


def launch_fleet(
    settings: Settings,
    revision: str | None,
    listener: socket.socket,
    on_ready: OnReady | None = None,
    engine_command: tuple[str, ...] | None = None,
) -> NoReturn:
    """Serve until a signal or a failure, then exit."""
    start_log(settings.log_format)
    settings = replace(settings, port=listener.getsockname()[1])
    environment = {} if cluster_address() else {"HOME": str(Path.home())}  # of the replicas' servers; Ray gets another
    environment |= {name: value for name, value in os.environ.items() if name.startswith("OTEL_")}
    if ASKED_THREADS:
        environment["OMP_NUM_THREADS"] = ASKED_THREADS
    try:
        with ray_session(cluster_address()):
            from loramux.app.fleet.lifecycle import run_fleet
            from loramux.app.fleet.member import ReplicaConfig
            from loramux.app.fleet.replicas import Replicas

            replicas = Replicas(ReplicaConfig(settings, revision, engine_command), environment)
            failure = run_fleet(settings, replicas, listener, on_ready)
            if cluster_address():
                replicas.remove()
    except CannotStart as error:
        failure = str(error)
    sys.exit(failure and f"Error: {failure}")


@contextmanager
def ray_session(address: str | None) -> Iterator[str]:
    """Join a cluster, or start one that stays on this machine. Yields its address."""
    os.environ.update(PLAIN)
    with ExitStack() as stack:
        options: dict[str, Any] = {"address": address}
        if not address:
            # Its sockets' paths must be short, and TMPDIR may not be.
            folder = stack.enter_context(
                tempfile.TemporaryDirectory(prefix="loramux-ray-", dir="/tmp", ignore_cleanup_errors=True)
            )
            options = confine(Path(folder))
            os.environ[LOG_SOCKET] = f"{folder}/log"
            lend_stderr(Path(folder, "log"))
        import ray

        from loramux.app.fleet.agent_ports import name_agent_ports

        if not address:
            options |= name_agent_ports()
        stack.callback(ray.shutdown)
        try:
            ray.init(**options, logging_level=logging.WARNING)
        except (ConnectionError, ValueError) as error:
            raise CannotStart(f"Cannot {f'join Ray at {address}' if address else 'start Ray'}: {error}") from error
        yield ray.get_runtime_context().gcs_address


def confine(home: Path) -> dict[str, Any]:
    """Keep a Ray of our own from other machines and other users. Returns the arguments for `ray.init`."""
    # Without this file, Ray asks three clouds' metadata services where it runs, even with usage statistics off.
    (home / "ray_bootstrap_config.yaml").write_text("{}")
    os.environ["HOME"] = str(home)
    # On Linux too, this makes its address 127.0.0.1. Otherwise it takes the one that has a route to 8.8.8.8.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
    os.environ["RAY_AUTH_MODE"] = "token"  # its ports run any code that they are sent
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))
    os.environ.setdefault("PYTHONWARNINGS", "ignore:This API is deprecated")  # Serve warns of its own use of Ray
    return {
        "address": "local",
        "include_dashboard": False,
        "object_store_memory": OBJECT_STORE,
        "num_cpus": 0,  # our actors ask for none, and it would start an idle worker for each
        "resources": {"TPU": 0},  # it asks Google's metadata service about any that it finds
        "_node_ip_address": "127.0.0.1",
        "_temp_dir": str(home),
    }
