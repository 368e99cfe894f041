"""A base that `AutoModel` saved, as embedding models are: its tensors lack `model.`, and it may have no head."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModel

from loramux.base_model.decoder import Decoder
from loramux.base_model.loader.checkpoint import Checkpoint
from tests.support.models.families import make_family
from tests.support.models.tiny import PROJECTIONS, make_tokenizer, perturb
from tests.support.server.serving import serve


def save_bare(root, **overrides):
    model = AutoModel.from_pretrained(make_family(root / "whole", "qwen3", head_dim=16, **overrides))
    model.save_pretrained(root / "bare", max_shard_size="100KB" if overrides else "1GB")
    make_tokenizer().save_pretrained(root / "bare")
    return model


@pytest.mark.soak
@torch.no_grad()
def test_a_base_without_a_head_embeds_and_refuses_to_generate(tmp_path):
    model, ids = save_bare(tmp_path), make_tokenizer().encode("Hello")

    def expected(model):
        vector = model(input_ids=torch.tensor([ids])).last_hidden_state[0, -1]
        return pytest.approx((vector / vector.norm()).tolist(), abs=1e-4)

    vectors = {"base": expected(model)}
    adapted = get_peft_model(model, LoraConfig(target_modules=PROJECTIONS, task_type="FEATURE_EXTRACTION"))
    perturb(adapted, 0)
    adapted.save_pretrained(tmp_path / "a")
    vectors["a"] = expected(adapted)
    with serve(tmp_path / "bare", "--served-model-name", "base", "--adapter", f"a={tmp_path / 'a'}") as server:
        for name, vector in vectors.items():
            reply = server.http.post("/v1/embeddings", json={"model": name, "input": "Hello"})
            assert reply.json()["data"][0]["embedding"] == vector
        for body in ({}, {"stream": True}, {"max_new_tokens": 0, "prompt_logprobs": True}):
            reply = server.http.post("/generate", json={"prompt": "Hello"} | body)
            assert (reply.status_code, "without a head" in reply.text) == (400, True)


def test_a_tied_base_keeps_its_head(tmp_path):
    model = save_bare(tmp_path, tie_word_embeddings=True)
    decoder = Decoder(Checkpoint(tmp_path / "bare"), torch.float32, torch.device("cpu"))
    assert not decoder.config.headless
    assert decoder.head.equal(model.embed_tokens.weight)
