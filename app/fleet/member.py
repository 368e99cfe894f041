"""One replica's server, as a child process of its Ray actor."""

import asyncio
from typing import Any

import structlog
from msgspec import Struct
from msgspec.structs import replace

from loramux.app.common.child_process import Parent
from loramux.app.common.hardware import choose_device
from loramux.app.common.keys import Key, has_admin
from loramux.app.common.messages import MTP
from loramux.app.common.settings import Settings
from loramux.app.common.startup import CannotStart, keep_torch_out
from loramux.app.common.tracer import get_tracer
from loramux.app.engine.client import ENGINE_COMMAND
from loramux.app.server.launch import launch, take_port

TURNED_AWAY = "x-loramux-turned-away"  # on the answer to a request that was not looked at, so another may take it


class ReplicaConfig(Struct):
    """What each replica of a fleet is started with."""

    settings: Settings
    revision: str | None
    engine_command: tuple[str, ...] | None  # None: the real engine, on the Python of the replica's machine


Facts = dict[str, str]  # what the ingress must know of a replica: its name, url and store
Report = Facts | str  # the facts once the server is ready, and the cause when it ends


class Member:
    """The hooks that make a server a member of a fleet."""

    def __init__(self, actor: Parent[dict[str, Key], Report]) -> None:
        self._actor = actor

    def wrap(self, app: Any, service: Any) -> Any:
        self._registry = service.registry
        self._listening = asyncio.create_task(self._actor.listen(service.replace_keys))

        async def front(scope: Any, receive: Any, send: Any) -> None:
            await (turn_away(send) if service.stopping or service.engine.failure else app(scope, receive, send))

        return front

    async def on_ready(self, url: str) -> None:
        self._actor.send({"name": self._registry.replica, "url": url, "store": self._registry.store.uid})


async def turn_away(send: Any) -> None:
    await send({"type": "http.response.start", "status": 503, "headers": [(TURNED_AWAY.encode(), b"1")]})
    await send({"type": "http.response.body"})


def main() -> None:
    actor: Parent[dict[str, Key], Report] = Parent(ReplicaConfig, dict[str, Key])
    config, member = actor.arguments, Member(actor)
    keep_torch_out()
    from loramux.base_model.config import ModelRejected
    from loramux.base_model.loader.download import fetch_draft_head, fetch_model

    settings = config.settings
    try:
        listener = take_port(settings.host, 0, has_admin(settings.keys))
        get_tracer()
        choose_device(settings.engine.device)
        folder = fetch_model(settings.model, config.revision, impl=settings.engine.model_impl)
        engine = replace(settings.engine, model_folder=str(folder))
        if engine.draft and engine.draft != MTP:
            engine = replace(engine, draft=str(fetch_draft_head(engine.draft)))
        structlog.contextvars.bind_contextvars(replica=f"{settings.host}:{listener.getsockname()[1]}")
        command = config.engine_command or ENGINE_COMMAND
        launch(replace(settings, engine=engine), listener, member.on_ready, command, member.wrap)
    except (CannotStart, ModelRejected) as error:
        actor.send(str(error))
    except SystemExit as exit:
        actor.send(str(exit.code or "It was told to stop.").removeprefix("Error: "))


if __name__ == "__main__":
    main()
