"""What every process needs at its start: a way to refuse it, and ways to keep it quick.

An error inside one of the blocks below ends the process, so they restore nothing then.
"""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager


class CannotStart(Exception):
    """A server cannot start. The message names the cause and the remedy."""


def keep_torch_out() -> None:
    """For a process that needs no model from transformers. Without torch, that imports five times as fast."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")


def keep_hub_kernels_out() -> None:
    """With the `kernels` package, merely importing bitsandbytes or some of transformers' models runs the hub's code."""
    sys.modules.setdefault("kernels", None)  # type: ignore[arg-type]
    os.environ["USE_HUB_KERNELS"] = "NO"  # or `from_pretrained` insists on that package


@contextmanager
def torch_kept_out() -> Iterator[None]:
    """For a process that needs torch, but not in transformers. That must be first imported inside the block."""
    keep_torch_out()
    yield
    del sys.modules["torch"]


@contextmanager
def gc_paused() -> Iterator[None]:
    """For slow imports. What they make stays for good, so collections during them, or later, would walk it in vain."""
    gc.disable()
    yield
    gc.freeze()
    gc.enable()
