"""Changing a running server's keys."""

import json
import re
import signal

from tests.support.server.serving import wait_until
from tests.support.server.shared import key_of


def table(name, key, **fields):
    """A table of keys.toml, whose key is `key_of(key)`."""
    fields = {"key": key_of(key), "prefixes": []} | fields
    return f"[{name}]\n" + "".join(f"{field} = {json.dumps(value)}\n" for field, value in fields.items())


def bearer(key):
    return {"Authorization": f"Bearer {key_of(key)}"}


def hang_up(server, how=None):
    """Send SIGHUP, or have `how` cause one, and return the log's line on what came of it."""

    def lines():
        return re.findall(r"(?m)^.*(?:Read the keys again|Kept the old keys).*\n", server.log())

    before = len(lines())
    how() if how else server.process.send_signal(signal.SIGHUP)
    return wait_until(lambda: lines()[before:], 120, server.log)[0]
