"""What a command that starts a server of its own, such as the demo or a fleet's replica, can add to it."""

from collections.abc import Awaitable, Callable
from typing import Any

OnReady = Callable[[str], Awaitable[None]]  # given the server's URL
Wrap = Callable[[Any, Any], Any]  # from the ASGI app and its Service to the app that is served
