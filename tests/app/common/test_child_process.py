"""Real children, through the helper that starts every kind of them."""

import asyncio
import os
import random
import signal
import sys
from array import array
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import psutil
import pytest

from loramux.app.common.child_process import Child
from tests.support.server.processes import gone
from tests.support.server.serving import wait_until

PRELUDE = """
import os, sys, time
from array import array
from pathlib import Path
from loramux.app.common.child_process import Child, Parent
"""
ECHO = """
parent = Parent(None, tuple[int, bytes])
while True:
    parent.send(parent.receive())
"""


def command(code):
    return sys.executable, "-c", PRELUDE + code


def test_messages_of_any_size_keep_their_order_and_a_send_does_not_wait_for_a_stopped_child():
    rng = random.Random(0)
    sizes = [0, 1, 255, 256, 65536, 9 << 20, *(int(2 ** rng.uniform(0, 21)) for _ in range(60))]
    sent = [(n, rng.randbytes(size)) for n, size in enumerate(sizes)]

    def send(part):
        for n, content in part:
            child.send((n, b""), tail=memoryview(content)) if n % 3 else child.send((n, content))

    with closing(Child(command(ECHO), None, tuple[int, bytes])) as child, ThreadPoolExecutor(2) as threads:
        child.process.send_signal(signal.SIGSTOP)
        list(threads.map(send, [sent[::2], sent[1::2]]))
        with pytest.raises(TimeoutError):
            child.receive(0.01)
        child.process.send_signal(signal.SIGCONT)
        received = [child.receive(60) for _ in sent]
    assert sorted(received, key=lambda message: message[0] % 2) == sent[::2] + sent[1::2]


def test_an_event_loop_hears_the_last_words_of_a_child_that_left_messages_unread():
    code = "parent = Parent(None, None)\nfor n in range(200): parent.send(bytes(n))\nparent.exit(bytes(9 << 20))"
    heard = []
    with closing(Child(command(code), None, bytes)) as child:
        child.send(bytes(9 << 20))
        asyncio.run(child.listen(heard.append))
        child.send(b"to no one")
        with pytest.raises(EOFError):
            child.receive()
    assert (list(map(len, heard)), child.process.returncode) == ([*range(200), 9 << 20], 1)


def test_a_child_gets_its_arguments_its_environment_and_only_the_descriptors_that_are_named(tmp_path, monkeypatch):
    code = """
parent = Parent(tuple[Path, array, list[int]], None)
path, numbers, descriptors = parent.arguments
held = [os.path.exists(f"/dev/fd/{each}") for each in descriptors]
parent.exit((path, numbers, held, os.environ["KEPT"], os.environ["CUDA_VISIBLE_DEVICES"]))
"""
    monkeypatch.setenv("KEPT", "yes")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    path, numbers = tmp_path / os.fsdecode(b"\xff"), array("i", [-1, 2**31 - 1])
    with (tmp_path / "a").open("w") as given, (tmp_path / "b").open("w") as withheld:
        os.set_inheritable(withheld.fileno(), True)
        arguments, answer = (path, numbers, [given.fileno(), withheld.fileno()]), tuple[Path, array, list, str, str]
        options = {"descriptors": [given.fileno()], "environment": {"CUDA_VISIBLE_DEVICES": ""}}
        with closing(Child(command(code), arguments, answer, **options)) as child:
            assert os.getpgid(child.process.pid) != os.getpgrp()  # so a terminal's Ctrl-C does not reach it
            assert child.receive(60) == (path, numbers, [True, False], "yes", "")


def test_a_busy_child_cleans_up_and_ends_when_its_parent_is_killed(tmp_path):
    busy = "parent = Parent(Path, None, before_exit=Path.touch)\nparent.send(os.getpid())\nwhile True: pass"
    code = "parent = Parent(tuple[list[str], Path], None)\nchild = Child(*parent.arguments, int)\n"
    code += "parent.send(child.receive())\nparent.receive()"
    with closing(Child(command(code), (command(busy), tmp_path / "cleaned"), int)) as child:
        grandchild = psutil.Process(child.receive(60))
    wait_until(lambda: gone(grandchild))
    assert (tmp_path / "cleaned").exists()
