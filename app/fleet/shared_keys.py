"""A fleet's current keys, in Ray's key-value store. The ingress writes them, and the replicas' actors read them.

A replica's own arguments are those of the fleet's start, so one that replaces another would bring old keys back.
"""

import msgspec
from ray.experimental.internal_kv import _internal_kv_del, _internal_kv_get, _internal_kv_put

from loramux.app.common.keys import Key

NAMESPACE = "loramux-keys"


class SharedKeys:
    """The entry of one Ray Serve application. Each call blocks until Ray's head node has answered."""

    def __init__(self, application: str) -> None:
        self._application = application

    def write(self, keys: dict[str, Key]) -> None:
        _internal_kv_put(self._application, msgspec.msgpack.encode(keys), namespace=NAMESPACE)

    def read(self) -> dict[str, Key]:
        return msgspec.msgpack.decode(_internal_kv_get(self._application, namespace=NAMESPACE), type=dict[str, Key])

    def remove(self) -> None:
        _internal_kv_del(self._application, namespace=NAMESPACE)
