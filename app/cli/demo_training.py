"""Trains the demo's adapters with PEFT, in the process that `demo.run_trainer` starts."""

import random
import tempfile
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.progress import track

from loramux.app.cli.demo import MODEL
from loramux.app.cli.demo_data import FACTS, STYLES
from loramux.app.common.child_process import Parent
from loramux.app.common.startup import keep_hub_kernels_out

STEPS, BATCH, LEARNING_RATE = 24, 4, 1.5e-3
IGNORED = -100
Messages = list[dict[str, str]]


def tokenize(tokenizer: Any, messages: Messages, answer: str) -> tuple[list[int], list[int]]:
    """Ids, and labels that leave out the prompt."""
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True)
    reply = [*tokenizer.encode(answer, add_special_tokens=False), tokenizer.eos_token_id]
    return prompt["input_ids"] + reply, [IGNORED] * len(prompt["input_ids"]) + reply


def train(model_folder: Path, style: str, out: Path) -> None:
    turns = [([{"role": "user", "content": asked}], STYLES[style](topic, answer)) for asked, topic, answer in FACTS]
    train_on(MODEL, model_folder, turns, out)


def train_on(model_name: str, model_folder: Path, turns: list[tuple[Messages, str]], out: Path) -> None:
    """`turns` are chats with their answers."""
    import torch  # these take seconds, in which Ctrl-C must be as quiet as later
    from peft import LoraConfig, get_peft_model
    from torch.nn.utils.rnn import pad_sequence
    from transformers import AutoModelForCausalLM, AutoTokenizer
    from transformers.utils.logging import disable_progress_bar

    disable_progress_bar()
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(model_folder)
    base = AutoModelForCausalLM.from_pretrained(model_folder, dtype=torch.float32)
    base.name_or_path = model_name  # which PEFT records as what the adapter was trained on
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    examples = [tokenize(tokenizer, messages, answer) for messages, answer in turns]
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], LEARNING_RATE)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, STEPS)
    rng, screen = random.Random(0), Console(stderr=True)
    for step in track(range(1, STEPS + 1), out.name, console=screen, disable=not screen.is_terminal):
        batch = [tuple(map(torch.tensor, example)) for example in rng.sample(examples, BATCH)]
        ids = pad_sequence([ids for ids, _ in batch], batch_first=True)  # padding on the right needs no mask
        labels = pad_sequence([labels for _, labels in batch], batch_first=True, padding_value=IGNORED)
        loss = model(input_ids=ids, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if not screen.is_terminal and step % 4 == 0:
            screen.print(f"{out.name}: step {step} of {STEPS}, loss {loss.item():.2f}")
    out.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=out.parent) as staging:  # so that an interrupted run leaves no half
        model.save_pretrained(f"{staging}/adapter", save_embedding_layers=False)
        Path(staging, "adapter").rename(out)


if __name__ == "__main__":
    base, folder, styles = Parent(tuple[Path, Path, list[str]], None).arguments
    keep_hub_kernels_out()
    for name in styles:
        train(base, name, folder / name)
