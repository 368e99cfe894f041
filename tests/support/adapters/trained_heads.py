"""Classifiers, reward models and rerankers that the real trainers have trained for a few steps, and saved."""

from unittest.mock import patch

import torch
from datasets import Dataset
from peft import LoraConfig, get_peft_model
from sentence_transformers import CrossEncoder
from sentence_transformers.base.modules import Transformer
from sentence_transformers.cross_encoder import CrossEncoderTrainer, CrossEncoderTrainingArguments, losses
from sentence_transformers.cross_encoder.modules import LogitScore
from transformers import AutoTokenizer, DataCollatorForTokenClassification, Trainer, TrainingArguments
from trl import RewardConfig, RewardTrainer

from tests.support.adapters.heads import classifier_base
from tests.support.models.tiny import PROJECTIONS

TEXTS = ["Why do cats purr?", "é", "Where is my parcel? It should have come a week ago.", "Thanks!"]
PAIR_TEMPLATE = (
    "{% for m in messages if m.role == 'system' %}{{ m.content }}|{% endfor %}"
    "Q:{{ messages | selectattr('role', 'eq', 'query') | map(attribute='content') | first }}"
    " D:{{ messages | selectattr('role', 'eq', 'document') | map(attribute='content') | first }}</s>Fits?"
)


def few_steps(folder):
    quiet = {"report_to": "none", "save_strategy": "no", "logging_strategy": "no", "disable_tqdm": True}
    return {"output_dir": str(folder), "max_steps": 3, "learning_rate": 0.02, "use_cpu": True, "bf16": False} | quiet


def lora(task, **fields):
    torch.manual_seed(0)
    return LoraConfig(task_type=task, target_modules=PROJECTIONS, **fields)


def train_classifier(base, folder, task, names, labels):
    """By transformers' Trainer, padding with the EOS. `labels` maps a text's number and ids to its own."""
    tokenizer = AutoTokenizer.from_pretrained(base, pad_token="</s>")
    config = lora(task)
    model = get_peft_model(classifier_base(base, task, len(names), id2label=dict(enumerate(names))), config)
    rows = [{"input_ids": ids, "labels": labels(n, ids)} for n, ids in enumerate(tokenizer(TEXTS)["input_ids"])]
    collator = DataCollatorForTokenClassification(tokenizer) if task == "TOKEN_CLS" else None
    trainer = Trainer(model, TrainingArguments(**few_steps(folder)), collator, rows, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()
    model.config.save_pretrained(folder)
    return model.eval()


def train_reward_model(base, folder):
    """The base has no pad token, so TRL pads with the EOS. It saves no config.json."""
    pairs = Dataset.from_dict({"chosen": TEXTS, "rejected": TEXTS[::-1]})
    arguments = RewardConfig(**few_steps(folder), gradient_checkpointing=False, model_init_kwargs={"dtype": "float32"})
    with patch("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True):
        trainer = RewardTrainer(str(base), arguments, train_dataset=pairs, peft_config=lora("SEQ_CLS"))
    trainer.train()
    trainer.save_model()
    return trainer.model.eval()


def cross_encoder(base, token_ids=(), labels=1, template=None, max_length=60, **options):
    """With `token_ids`, it scores by the LM head. It has no adapter yet."""
    torch.manual_seed(0)
    tokenizer = {"pad_token": "</s>", "chat_template": template, "model_max_length": max_length}
    task = "text-generation" if token_ids else "sequence-classification"
    first = Transformer(
        str(base), transformer_task=task, processor_kwargs=tokenizer, config_kwargs={"num_labels": labels}
    )
    modules = [first, LogitScore(*token_ids)] if token_ids else [first]
    return CrossEncoder(modules=modules, device="cpu", local_files_only=True, **options)


def train_cross_encoder(base, folder, token_ids=(), labels=1, **options):
    model = cross_encoder(base, token_ids, labels, **options)
    model.add_adapter(lora("CAUSAL_LM") if token_ids else lora("SEQ_CLS", modules_to_save=["score"]))
    pairs = Dataset.from_dict({"query": TEXTS, "document": TEXTS[::-1], "label": [1, 0, 0, 1]})
    loss = (losses.BinaryCrossEntropyLoss if labels == 1 else losses.CrossEntropyLoss)(model)
    CrossEncoderTrainer(model, CrossEncoderTrainingArguments(**few_steps(folder)), pairs, loss=loss).train()
    model.save_pretrained(str(folder), create_model_card=False)
    return model
