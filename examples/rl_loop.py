"""A small RL loop: loramux samples, PEFT learns, and each update is pushed as the adapter's next version.

    python examples/rl_loop.py HuggingFaceTB/SmolLM2-135M-Instruct

The reward is the share of digits in a reply, or with --reward ID the score of a reward model on the same server.
docs/rl.md explains each call.
"""

import argparse
import os
import tempfile
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import httpx
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

PROMPTS = ["The answer is", "It happened in"]
GROUP, NEW_TOKENS = 8, 8  # replies to each prompt, and tokens in each
MAX_WEIGHT = 2.0  # of a token that the trainer finds likelier than the server did
# The model's generation_config.json fills in what a request leaves out, and the trainer knows nothing of it.
UNFILTERED = {"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "repetition_penalty": 1}

Reply = dict[str, Any]


def share_of_digits(text: str) -> float:
    return sum(character in "0123456789" for character in text) / max(len(text), 1)


def answer(response: httpx.Response) -> Any:
    if not response.is_success:
        raise SystemExit(f"Error {response.status_code}: {response.text}")
    return response.json()


def push(http: httpx.Client, id: str, policy: PeftModel, current: int | None) -> int:
    """Returns the version that has these weights. Fails if another writer has replaced `current`."""
    headers = {"If-Match": f'"{current}"'} if current else {}
    with tempfile.TemporaryDirectory() as folder:
        policy.save_pretrained(folder, save_embedding_layers=False)
        files = [("files", (path.name, path.read_bytes())) for path in Path(folder).glob("adapter_*")]
    return answer(http.put(f"/admin/adapters/{id}", files=files, headers=headers))["version"]


def sample(http: httpx.Client, reference: str, prompt: list[int], seed: int) -> list[Reply]:
    body = {"adapter_id": reference, "input_ids": prompt, "n": GROUP, "max_new_tokens": NEW_TOKENS, "seed": seed}
    return answer(http.post("/generate", json=body | UNFILTERED | {"logprobs": True, "logprobs_mode": "processed"}))


def judge(http: httpx.Client, reward_model: str | None, prompt: list[int], replies: list[Reply]) -> list[float]:
    """Each reply's reward. A reward model gets the very tokens that were sampled, after their prompt."""
    if reward_model is None:
        return [share_of_digits(reply["text"]) for reply in replies]
    body = {"model": reward_model, "input": [prompt + reply["output_ids"] for reply in replies]}
    scored = answer(http.post("/classify", json=body | {"use_activation": False}))["data"]
    if (labels := scored[0]["num_classes"]) > 1:
        raise SystemExit(f"{reward_model} has {labels} labels, and a reward model has one.")
    return [each["probs"][0] for each in scored]


def learn(policy: PeftModel, prompt: list[int], replies: list[Reply], rewards: list[float]) -> float:
    """Adds a group's policy gradient. Returns the largest gap between a logprob of the server's and the trainer's."""

    def padded(field: str) -> torch.Tensor:  # on the right, where attention needs no mask
        rows = [torch.tensor(reply[field], device=policy.device) for reply in replies]
        return torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1)

    outputs, served = padded("output_ids"), padded("output_logprobs")
    real, outputs = outputs >= 0, outputs.clamp(min=0)
    ids = torch.cat([outputs.new_tensor(prompt).expand(len(replies), -1), outputs[:, :-1]], dim=1)
    logits = policy(input_ids=ids, use_cache=False).logits[:, len(prompt) - 1 :]
    logprobs = logits.log_softmax(-1).gather(-1, outputs[..., None])[..., 0]

    advantages = (served.new_tensor(rewards) - fmean(rewards)) / (pstdev(rewards) + 1e-6)
    gaps = logprobs.detach() - served
    weights = gaps.exp().clamp(max=MAX_WEIGHT)
    (-weights * advantages[:, None] * logprobs)[real].mean().backward()
    return gaps[real].abs().max().item()


def train(http: httpx.Client, model: str, id: str, steps: int, learning_rate: float, reward_model: str | None) -> None:
    torch.manual_seed(0)
    prompts = AutoTokenizer.from_pretrained(model)(PROMPTS)["input_ids"]
    base = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    policy = get_peft_model(base, LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    optimizer = torch.optim.Adam([weight for weight in policy.parameters() if weight.requires_grad], learning_rate)

    version = push(http, id, policy, None)
    for step in range(steps):
        reference, rewards, gap = f"{id}@{version}", [], 0.0
        for n, prompt in enumerate(prompts):
            replies = sample(http, reference, prompt, seed=(step * len(prompts) + n) * GROUP)
            rewards += (earned := judge(http, reward_model, prompt, replies))
            gap = max(gap, learn(policy, prompt, replies, earned))
        print(f"{reference}  reward {fmean(rewards):.2f}  logprob gap {gap:.1e}  {replies[0]['text']!r}", flush=True)
        optimizer.step()
        optimizer.zero_grad()
        version = push(http, id, policy, version)
    print(f"Serving {id}@{version}")


def main() -> None:
    parser = argparse.ArgumentParser(description="Train an adapter on a loramux server's samples.")
    parser.add_argument("model", help="the server's base model: a folder or a Hugging Face name")
    parser.add_argument("--url", default=os.environ.get("LORAMUX_URL", "http://127.0.0.1:8000"))
    parser.add_argument("--id", default="rl/digits", help="an id that is registered gets further versions")
    parser.add_argument("--reward", help="a reward model on the server, as ID or ID@VERSION")
    parser.add_argument("--steps", type=int, default=9)
    parser.add_argument("--learning-rate", type=float, default=1e-3)
    options = parser.parse_args()
    key = os.environ.get("LORAMUX_ADMIN_KEY", "").strip()
    headers = {"Authorization": f"Bearer {key}"} if key else {}
    try:
        with httpx.Client(base_url=options.url, headers=headers, timeout=600) as http:
            train(http, options.model, options.id, options.steps, options.learning_rate, options.reward)
    except httpx.TransportError as error:
        raise SystemExit(f"No answer from {options.url}: {error}. Start `loramux serve`, or set --url.") from None


if __name__ == "__main__":
    main()
