"""Starting a server. The engine and the packer are started before the slow imports, so all three load side by side."""

import ipaddress
import resource
import socket
import sys
from contextlib import closing
from typing import NoReturn

import structlog
from msgspec.structs import replace

from loramux.app.common.host_arena import create_arena
from loramux.app.common.logs import configure_logging, start_log
from loramux.app.common.settings import Settings
from loramux.app.common.startup import CannotStart
from loramux.app.engine.client import ENGINE_COMMAND, EngineClient
from loramux.app.registry.cache.host_tier import default_budget
from loramux.app.registry.packer.client import Packer
from loramux.app.server.hooks import OnReady, Wrap

OPEN_FILES = 10240  # the usual 1024 is less than the queue holds; macOS may refuse more than this


def take_port(host: str, port: int, has_admin_key: bool) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM, flags=socket.AI_PASSIVE)[0]
        if not has_admin_key and not ipaddress.ip_address(address[0]).is_loopback:
            raise CannotStart(f"{host} is not a loopback address, so others could load adapters. Set --admin-key.")
        listener = socket.socket(family)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise CannotStart(f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port.") from error
    return listener


def launch(
    settings: Settings,
    listener: socket.socket,
    on_ready: OnReady | None = None,
    engine_command: tuple[str, ...] = ENGINE_COMMAND,
    wrap: Wrap | None = None,
) -> NoReturn:
    """Serve until a signal or a failure, then exit. `wrap` is a fleet's."""
    if not (host_memory := settings.host_adapter_memory or default_budget()):
        sys.exit("Error: No memory is free for adapters. Raise this process's limit, or set --host-adapter-memory.")
    if wrap:  # its stderr is the ingress's relay, or a file of Ray's
        configure_logging()
    else:
        start_log(settings.log_format)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, OPEN_FILES)), hard))
    settings = replace(settings, port=listener.getsockname()[1])
    arena = create_arena(host_memory)
    with closing(EngineClient(settings.engine, arena, engine_command)) as engine:
        structlog.get_logger().info("Loading", model=settings.model, device=settings.engine.device, engine=engine.pid)
        packer = Packer(settings.engine, settings.model, arena)
        packer.spawn()
        from loramux.app.server.lifecycle import run_server

        failure = run_server(settings, listener, arena, engine, packer, on_ready, wrap)
    sys.exit(failure and f"Error: {failure}")
