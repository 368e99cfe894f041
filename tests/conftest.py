import gc
import os
import sys
from dataclasses import replace

import pytest
import torch
from xdist.scheduler import LoadFileScheduling

from loramux.app.common.startup import keep_hub_kernels_out

keep_hub_kernels_out()  # as in every process of ours, so no oracle depends on the network
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
    torch.set_num_threads(1)  # the models are tiny, and tests run beside servers

for name in [name for name in os.environ if name.startswith("OTEL_")]:
    del os.environ[name]  # or the tests' servers would send traces to whatever this machine has

REGISTRY, COMPILATION = "tests/app/registry/", "tests/kernels/compilation/"


class BySharedServers(LoadFileScheduling):
    """A worker takes a whole file, or all of the registry's tests, whose servers each worker would start again.

    The compilations share nothing and take a minute each, so any worker takes any.
    """

    def _split_scope(self, nodeid):
        if nodeid.startswith(COMPILATION):
            return nodeid
        return REGISTRY if nodeid.startswith(REGISTRY) else super()._split_scope(nodeid)


def pytest_xdist_make_scheduler(config, log):
    return BySharedServers(config, log) if config.option.dist == "loadfile" else None


def pytest_collection_finish():
    if interpreter := sys.modules.get("triton.runtime.interpreter"):
        builder = interpreter.interpreter_builder  # it spends a quarter of its time on checks that it then discards
        builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)
    gc.freeze()  # or each full collection would walk every object of torch and transformers


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from tests.support.models.tiny import make_model

    return make_model(tmp_path_factory.mktemp("model"))
