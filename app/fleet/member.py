"""python -m loramux.app.fleet.member REPORT_FD: one replica's server. Its Order is the first line of stdin."""

import os
import sys
from typing import Any

import msgspec
import structlog
from msgspec import Struct
from msgspec.structs import replace

from loramux.app.common.hardware import choose_device
from loramux.app.common.keys import has_admin
from loramux.app.common.parent import exit_with_parent
from loramux.app.common.settings import Settings
from loramux.app.engine.client import ENGINE_COMMAND
from loramux.app.server.launch import CannotStart, keep_torch_out, launch, take_port

TURNED_AWAY = "x-loramux-turned-away"  # on the answer to a request that was not looked at, so another may take it


class Order(Struct):
    settings: Settings
    revision: str | None
    engine_command: tuple[str, ...] | None  # None: the real engine, on the Python of the replica's machine


class Member:
    """Reports a line once it is ready, with what the ingress must know of it, and a line when it ends."""

    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor

    def report(self, **facts: str) -> None:
        os.write(self._descriptor, msgspec.json.encode(facts) + b"\n")

    def wrap(self, app: Any, service: Any) -> Any:
        self._registry = service.registry

        async def front(scope: Any, receive: Any, send: Any) -> None:
            await (turn_away(send) if service.stopping or service.engine.failure else app(scope, receive, send))

        return front

    async def on_ready(self, url: str) -> None:
        self.report(name=self._registry.replica, url=url, store=self._registry.store.uid)


async def turn_away(send: Any) -> None:
    await send({"type": "http.response.start", "status": 503, "headers": [(TURNED_AWAY.encode(), b"1")]})
    await send({"type": "http.response.body"})


def main(member: Member) -> None:
    keep_torch_out()
    from loramux.base_model.config import ModelRejected
    from loramux.base_model.loader.download import fetch_model

    order = msgspec.json.decode(sys.stdin.buffer.readline(), type=Order)
    exit_with_parent(status=1)  # at once, since its replacement will need the device's memory
    settings = order.settings
    try:
        listener = take_port(settings.host, 0, has_admin(settings.keys))
        choose_device(settings.engine.device)
        engine = replace(settings.engine, model_folder=str(fetch_model(settings.model, order.revision)))
        structlog.contextvars.bind_contextvars(replica=f"{settings.host}:{listener.getsockname()[1]}")
        launch(
            replace(settings, engine=engine),
            listener,
            member.on_ready,
            order.engine_command or ENGINE_COMMAND,
            member.wrap,
        )
    except (CannotStart, ModelRejected) as error:
        member.report(error=str(error))
    except SystemExit as exit:
        member.report(error=str(exit.code or "It was told to stop.").removeprefix("Error: "))


if __name__ == "__main__":
    main(Member(int(sys.argv[1])))
