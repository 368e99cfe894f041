"""Trains with TRL against a server, and writes the trainer's log. Arguments: trainer, model, URL, options, folder."""

import json
import sys
from pathlib import Path

import torch
import trl.generation.vllm_client
import trl.generation.vllm_generation
from datasets import Dataset
from peft import LoraConfig
from trl import AsyncGRPOConfig, AsyncGRPOTrainer, GRPOConfig, GRPOTrainer

CHAT = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Name a year."}]
SAMPLES = 16


def share_of_digits(completions, **_):
    texts = [completion[0]["content"] for completion in completions]
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in texts]


def main(kind, model, url, options, folder):
    settings = {
        "output_dir": folder,
        "vllm_server_base_url": url,
        "num_generations": SAMPLES,
        "per_device_train_batch_size": SAMPLES,
        "max_completion_length": 4,
        "learning_rate": 1e-3,
        "lr_scheduler_type": "constant",
        "logging_steps": 1,
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    } | json.loads(options)
    if kind == "async":
        torch.cuda.get_device_name = lambda device: "CPU"  # it asks without a GPU too, for one of its metrics
        config = AsyncGRPOConfig(**settings, max_staleness=1, max_concurrent_rollouts=SAMPLES, token_budget=96)
    else:
        for module in trl.generation.vllm_client, trl.generation.vllm_generation:
            module.is_vllm_available = lambda min_version=None: True
        config = GRPOConfig(**settings, use_vllm=True, vllm_mode="server", model_init_kwargs={"dtype": "float32"})
    trainer = (AsyncGRPOTrainer if kind == "async" else GRPOTrainer)(
        model,
        reward_funcs=share_of_digits,
        args=config,
        train_dataset=Dataset.from_list([{"prompt": CHAT}] * 200),
        peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    Path(folder, "seen.json").write_text(json.dumps([each for each in trainer.state.log_history if "reward" in each]))


if __name__ == "__main__":
    main(*sys.argv[1:])
