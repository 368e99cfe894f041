"""On the PYTHONPATH of a trainer and its children, so that none of their Python code reaches past this machine."""

import sys


def refuse_other_hosts(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event == "socket.getaddrinfo":
        host = arguments[0]
    else:
        return
    if host not in ("127.0.0.1", "::1", "localhost"):
        raise PermissionError(f"The tests keep trainers on loopback, and this one asked for {host!r}.")


sys.addaudithook(refuse_other_hosts)
