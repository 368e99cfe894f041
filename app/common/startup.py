"""What every process needs at its start: a way to refuse it, and a way to keep it quick."""

import os
import sys


class CannotStart(Exception):
    """A server cannot start. The message names the cause and the remedy."""


def keep_torch_out() -> None:
    """For a process that needs no model from transformers. Without torch, that imports five times as fast."""
    sys.modules["torch"] = None  # type: ignore[assignment]
    os.environ["TRANSFORMERS_NO_ADVISORY_WARNINGS"] = "1"
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
