import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
    torch.set_num_threads(1)  # the models are tiny, and tests run beside servers


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from tests.support.models.tiny import make_model

    return make_model(tmp_path_factory.mktemp("model"))
