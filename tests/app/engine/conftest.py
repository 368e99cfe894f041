import pytest

from loramux.app.common.messages import EngineSettings
from tests.support.engine.harness import Harness
from tests.support.models.tiny import make_adapter


@pytest.fixture(scope="module")
def adapter(model_folder, tmp_path_factory):
    return make_adapter(model_folder, tmp_path_factory.mktemp("adapter"))


@pytest.fixture
def start_guided(model_folder, adapter):
    """Starts engines whose requests may have grammars. Each must end with none of them left, and no page in use."""
    started = []

    def start(overlap, model=model_folder, adapter=adapter, **settings):
        settings = EngineSettings(model_folder=str(model), **{"adapter_memory": 1 << 20} | settings)
        started.append(Harness(settings, {"a": adapter}, overlap))
        return started[-1]

    yield start
    for harness in started:
        structured_output = harness.engine.structured_output
        assert (structured_output.sequences, structured_output.masks, harness.load.used_pages) == ({}, {}, 0)
        if structured_output.worker:
            structured_output.worker.close()
