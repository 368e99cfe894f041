"""Adapters with heads of their own, and transformers with PEFT as their oracle."""

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoModelForTokenClassification

from tests.support.models.tiny import PROJECTIONS, load_oracle, make_adapter, perturb

CLASSES = {"SEQ_CLS": AutoModelForSequenceClassification, "TOKEN_CLS": AutoModelForTokenClassification}


def classifier_base(model_folder, task, labels, dtype=torch.float32, **config):
    return CLASSES[task].from_pretrained(model_folder, dtype=dtype, num_labels=labels, **config)


def make_classifier(model_folder, folder, task="SEQ_CLS", labels=3, seed=0, added_tokens=0, **lora):
    """Saves only what PEFT does. Returns the model."""
    torch.manual_seed(seed)
    model = classifier_base(model_folder, task, labels)
    if added_tokens:
        model.resize_token_embeddings(model.config.vocab_size + added_tokens, mean_resizing=False)
    lora = {"task_type": task, "target_modules": PROJECTIONS, "lora_alpha": 16} | lora
    model = get_peft_model(model, LoraConfig(**lora)).eval()
    perturb(model, seed)
    model.save_pretrained(folder)
    return model


def load_classifier(model_folder, folder, task, labels, dtype=torch.float32, device="cpu"):
    base = classifier_base(model_folder, task, labels, dtype).to(device)
    return PeftModel.from_pretrained(base, folder, autocast_adapter_dtype=False).eval()


def make_value_model(model_folder, folder, seed=0):
    """With the files of TRL's AutoModelForCausalLMWithValueHead. Returns a function from ids to [tokens, 1]."""
    model = load_oracle(model_folder, make_adapter(model_folder, folder, seed))
    head = torch.nn.Linear(model.config.hidden_size, 1)
    torch.save(head.state_dict(prefix="v_head.summary."), folder / "pytorch_model.bin")

    @torch.no_grad()
    def values(ids):
        return head(model(input_ids=torch.tensor([ids]), output_hidden_states=True).hidden_states[-1][0])

    return values


@torch.no_grad()
def logits_of(model, ids):
    """[labels] for a sequence classifier, and [tokens, labels] for a token classifier or an LM."""
    return model(input_ids=torch.tensor([ids], device=model.device)).logits[0].float().cpu()
