"""rank_pattern and alpha_pattern: regular expressions from the user's file, matched in bounded time."""

import math
import re
import threading
import time
from collections.abc import Mapping
from typing import Any

import regex
from cachetools import LRUCache, cached

from loramux.lora.adapter import AdapterRejected, quote

MAX_KEY_LENGTH = 1024
MAX_REPEATS = 1000  # compiling unrolls counted repeats, and has no timeout
MAX_SECONDS = 2.0  # of this thread's processor time


def match_patterns(field: str, patterns: Mapping[str, float], paths: list[str], default: float) -> list[float]:
    """For each module path, the value of the first key that matches all of it, or its tail after a dot."""
    if not patterns:
        return [default] * len(paths)
    deadline = time.thread_time() + MAX_SECONDS
    found: dict[str, float] = {}
    for key, value in patterns.items():
        try:
            if time.thread_time() > deadline:
                raise TimeoutError
            pattern = _compile(key)
            for path in paths:
                if path not in found and pattern.match(path, timeout=MAX_SECONDS / 4):
                    found[path] = value
        except (re.error, regex.error, RecursionError, OverflowError, ValueError) as error:
            raise AdapterRejected(
                f"The {field} key {quote(key)} is not a usable regular expression: {quote(str(error))}. "
                "Replace it with the names of the modules that it is meant for."
            ) from error
        except TimeoutError:
            raise AdapterRejected(
                f"Matching {field} takes too long, at the key {quote(key)}. "
                "Replace its keys with the names of the modules that they are meant for."
            ) from None
    return [found.get(path, default) for path in paths]


@cached(LRUCache(2048), lock=threading.Lock())
def _compile(key: str) -> Any:
    if len(key) > MAX_KEY_LENGTH:
        raise ValueError(f"it is longer than {MAX_KEY_LENGTH} characters")
    if math.prod(int(count) + 1 for count in re.findall(r"\{\s*(\d+)", key)) > MAX_REPEATS:
        raise ValueError(f"it repeats more than {MAX_REPEATS} times")
    source = rf"(.*\.)?({key})$"
    re.compile(source)  # PEFT uses `re`, whose syntax is narrower
    return regex.compile(source)
