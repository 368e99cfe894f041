"""python run_trl_heads.py BASE FOLDER: trains a process reward model and a value head with TRL 1.0, and scores."""

import json
import sys

import torch
from datasets import Dataset
from peft import LoraConfig
from transformers import AutoModelForTokenClassification, AutoTokenizer
from trl.experimental.ppo import AutoModelForCausalLMWithValueHead
from trl.experimental.prm import PRMConfig, PRMTrainer

BASE, FOLDER = sys.argv[1:]
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(BASE, pad_token="</s>")
ids = tokenizer.encode("2 + 3 * 2?3 * 2 = 6\n2 + 6 = 8\n")
tensor = torch.tensor([ids])

steps = {"prompt": "2 + 3 * 2?", "completions": ["3 * 2 = 6", "2 + 6 = 9"], "labels": [True, False]}
quiet = {"report_to": "none", "save_strategy": "no", "use_cpu": True, "bf16": False, "gradient_checkpointing": False}
trainer = PRMTrainer(
    AutoModelForTokenClassification.from_pretrained(BASE, num_labels=2),
    PRMConfig(f"{FOLDER}/trl-process", max_steps=3, learning_rate=0.02, **quiet),
    train_dataset=Dataset.from_list([steps] * 4),
    processing_class=tokenizer,
    peft_config=LoraConfig(task_type="TOKEN_CLS"),
)
trainer.train()
trainer.save_model()

critic = AutoModelForCausalLMWithValueHead.from_pretrained(BASE, peft_config=LoraConfig(task_type="CAUSAL_LM"))
optimizer = torch.optim.Adam([weight for weight in critic.parameters() if weight.requires_grad], lr=0.02)
for _ in range(3):
    optimizer.zero_grad()
    (critic(tensor)[2] - 1).square().mean().backward()
    optimizer.step()
critic.pretrained_model.save_pretrained(f"{FOLDER}/trl-value")  # it does not make the folder itself
critic.save_pretrained(f"{FOLDER}/trl-value")

scores = {"trl-process": trainer.model.eval()(tensor).logits[0], "trl-value": critic.eval()(tensor)[2].T}
print(json.dumps({name: {"ids": ids, "scores": each.tolist()} for name, each in scores.items()}))
