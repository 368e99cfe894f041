"""Ports for Ray's agents, named in advance, so that a Ray of our own starts on a busy machine.

Its raylet gives two Python processes, the agents, a fixed 15 s to import their modules and choose their ports, and then
aborts. It does not wait for ports that it is told, but `ray.init` has no arguments for them.
"""

import socket
from functools import partialmethod
from typing import Any

from ray._private import parameter, services
from ray._private.ray_constants import PROCESS_TYPE_RAYLET


def name_agent_ports() -> dict[str, int]:
    """Call it once. Returns more arguments for `ray.init`."""
    names = "metrics_agent_port", "runtime_env_agent_port", "dashboard_agent_listen_port"
    ports = {name: reserve_port() for name in names}
    parameters: Any = parameter.RayParams
    parameters.__init__ = partialmethod(parameters.__init__, **ports)
    module: Any = services
    start = module.start_ray_process

    def start_process(command: list[str], process_type: str, **options: Any) -> Any:
        if process_type == PROCESS_TYPE_RAYLET:  # Ray tells this one only to the agent
            command = [*command, f"--dashboard_agent_listen_port={ports['dashboard_agent_listen_port']}"]
        return start(command, process_type, **options)

    module.start_ray_process = start_process
    return {"_metrics_export_port": reserve_port()}


def reserve_port() -> int:
    """A free loopback port. It is left in TIME_WAIT, so for a minute only a server that names it can have it."""
    with socket.create_server(("127.0.0.1", 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return int(listener.getsockname()[1])
