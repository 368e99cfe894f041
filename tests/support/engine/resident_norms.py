"""An engine that finishes a DoRA adapter, beside the same adapter as the packer alone makes it."""

from functools import partial
from pathlib import Path

import pytest
import torch

from loramux.app.common.messages import FinishDora
from loramux.base_model.implementations import open_checkpoint
from loramux.lora.memory.packed import read_layout, unpack
from loramux.lora.peft.reader import build_adapter
from loramux.lora.peft.saved import open_adapter
from tests.support.engine.harness import Harness, Result


def _checkpoint(settings):
    return open_checkpoint(Path(settings.model_folder), settings.quantize, settings.model_impl)


def unfinished_harness(settings, folder, ranks=None, **others):
    checkpoint = _checkpoint(settings)
    unfinished = build_adapter(open_adapter(folder, checkpoint, 1024), checkpoint, resident_norms=True)
    return Harness(settings, {"unfinished": unfinished, **others}, ranks=ranks)


def assert_same_vectors(found, expected, specs, dtype):
    """Of two packed adapters. The engine has A, B and the base in 16 bits, where the packer has the files' float32."""
    found, expected = (unpack(read_layout(data, specs), data, specs, dtype).updates for data in (found, expected))
    for index, update in expected.items():
        torch.testing.assert_close(found[index].gain, update.gain, rtol=3e-3, atol=0)
        torch.testing.assert_close(found[index].bias, update.bias, rtol=0, atol=1e-2)


def assert_finished_alike(settings, folder, ranks=None):
    """While a request runs."""
    harness = unfinished_harness(settings, folder, ranks, whole=folder)
    packed = (harness.host[harness.adapters[name].offset :] for name in ("unfinished", "whole"))
    compare = partial(assert_same_vectors, *packed, _checkpoint(settings).linear_specs, getattr(torch, settings.dtype))
    with pytest.raises(AssertionError):
        compare()
    harness.results[-1] = answer = Result(None)
    harness.engine.handle(FinishDora(-1, harness.adapters["unfinished"].offset))
    [result] = harness.run([harness.request([3, 4, 5], "whole", max_new_tokens=2)])
    assert (answer.finish, result.finish) == ("stop", "length")
    compare()
