"""On a GPU, with graphs: heads in a batch that decodes, within twice the error of PEFT in bfloat16."""

import pytest
import torch

from tests.support.engine.score_parity import check_score_parity
from tests.support.models.tiny import make_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
SHAPE = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 2}


@pytest.mark.parametrize("deterministic", [False, True])
def test_heads_beside_decoding(tmp_path, deterministic):
    with torch.device("cuda"):
        model = make_model(tmp_path / "model", dtype=torch.bfloat16, **SHAPE)
    first, again = check_score_parity(model, "cuda", deterministic=deterministic)
    if deterministic:
        assert all(ours.embedding.equal(theirs.embedding) for ours, theirs in zip(first, again, strict=True))
