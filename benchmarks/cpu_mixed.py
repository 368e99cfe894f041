"""A batch of mixed adapters on the CPU: the engine beside PEFT's own mixed batch (`adapter_names`).

python -m benchmarks.cpu_mixed [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--adapters 16] [--requests 16]

Both run in this process, in float32, greedily, on the same random prompts and rank-16 adapters on every projection.
Prompt lengths are uniform within half of the mean. Every reply has the same length, so PEFT pads only prompts.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model

from loramux.app.common.messages import EngineSettings
from loramux.base_model.loader.download import fetch_model
from tests.support.engine.harness import Harness
from tests.support.models.tiny import PROJECTIONS, load_oracle


def make_peft(model_folder, names):
    config = LoraConfig(r=16, lora_alpha=32, target_modules=PROJECTIONS, task_type="CAUSAL_LM")
    model = get_peft_model(load_oracle(model_folder), config, adapter_name=names[0])
    for name in names[1:]:
        model.add_adapter(name, config)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.01)
    return model.eval()


def run_peft(model, prompts, names, output):
    longest = max(map(len, prompts))
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in prompts])
    mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in prompts])
    options = {"max_new_tokens": output, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    with torch.inference_mode():
        return model.generate(input_ids=ids, attention_mask=mask, adapter_names=names, **options)[:, longest:].tolist()


def run_engine(harness, prompts, names, output):
    requests = [harness.request(*each, max_new_tokens=output) for each in zip(prompts, names, strict=True)]
    return [result.tokens for result in harness.run(requests)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    for name, default in {"adapters": 16, "requests": 16, "prompt": 64, "output": 32, "runs": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    torch.manual_seed(0)
    rng, model_folder, names = random.Random(0), fetch_model(args.model), [f"a{n}" for n in range(args.adapters)]
    model = make_peft(model_folder, names)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        settings = EngineSettings(model_folder=str(model_folder), adapter_memory=args.adapters << 25)
        harness = Harness(settings, {name: Path(folder, name) for name in names})

    chosen, vocab = [names[n % len(names)] for n in range(args.requests)], range(100, model.config.vocab_size)
    sides = {"peft": (run_peft, model), "loramux": (run_engine, harness)}
    seconds, same = {side: [] for side in sides}, 0
    for run, subject in sides.values():
        run(subject, [rng.choices(vocab, k=4) for _ in chosen], chosen, 2)
    for _ in range(args.runs):
        prompts = [rng.choices(vocab, k=round(args.prompt * rng.uniform(0.5, 1.5))) for _ in chosen]
        replies = []
        for side, (run, subject) in sides.items():
            start = time.perf_counter()
            replies.append(run(subject, prompts, chosen, args.output))
            seconds[side].append(time.perf_counter() - start)
        same += sum(theirs == ours for theirs, ours in zip(*replies, strict=True))
    rates = {side: args.requests * args.output / statistics.median(times) for side, times in seconds.items()}
    figures = {f"{side}_output_tok_s": round(rate, 1) for side, rate in rates.items()} | {
        "ratio": round(rates["loramux"] / rates["peft"], 2),
        "same_replies": f"{same} of {args.runs * args.requests}",
        "threads": torch.get_num_threads(),
    }
    print(json.dumps(vars(args) | figures))


if __name__ == "__main__":
    main()
