"""Adapters that sentence-transformers saves, and its `encode()` as the oracle."""

import pytest
import torch
from peft import LoraConfig
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Transformer

from tests.support.models.tiny import PROJECTIONS, perturb

TEXTS = ["Why do cats purr?", " é", "Far longer than the longest that some of these adapters take. " * 3]


def save_sentence_model(base, folder, modules, template=None, transformer=None, **options):
    """Returns what the library loads from the folder."""
    torch.manual_seed(0)
    tokenizer = {"chat_template": template} if template != "the base's" else {}
    first = Transformer(str(base), processor_kwargs={"pad_token": "</s>"} | tokenizer, **(transformer or {}))
    model = SentenceTransformer(modules=[first, *modules()], device="cpu", **options)
    model.add_adapter(LoraConfig(task_type="FEATURE_EXTRACTION", target_modules=PROJECTIONS))
    perturb(model, 1)
    model.save_pretrained(str(folder), create_model_card=False)
    return SentenceTransformer(str(folder), device="cpu", local_files_only=True)


def encoded(oracle, **options):
    return [pytest.approx(vector.tolist(), abs=2e-4) for vector in oracle.encode(TEXTS, **options)]
