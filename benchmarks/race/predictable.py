"""Write a variant of a synthetic Llama whose next token can be guessed at a known rate, for the same arithmetic.

    python -m benchmarks.race.predictable DIR OUT   ->  OUT/model, which links to all of DIR/model that is unchanged

Only the values of the embedding, the head and the first layer's q and o projections change.

The vocabulary has a zone for each of RATES, and a reply keeps to the zone of its prompt's last token. It walks round a
cycle of that zone's tokens, but at random leaves it for any other place on it. A memory can learn the cycle, and
nothing can learn the jumps. In the zone of rate 0, every token is a jump.

Half of the hidden state holds the embedding, which is so large that the layers hardly change it. The first layer's
heads each attend to one earlier token, chosen by RoPE's fastest pairs, and fill the other half with noise that is new
at each position. The head adds that noise to a fixed lead for the cycle's next token, so greedy replies jump too.
"""

import argparse
import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional

from benchmarks.race.shapes.shape import DEVICE, normal

RATES = 0.7, 0.6, 0.0  # of right guesses
SHORTFALL = 0.03  # by which guesses that have to learn the cycle fall short of the chance that a token follows it
CYCLE, SCATTERED = 256, 4096  # tokens that replies are made of, in a zone with a rate and in one without
SPECIAL = 300  # tokens before the first zone
EMBEDDED, NOISE = 1000.0, 500.0  # the sizes of the two halves' values
ZONE_SHARE = 0.1  # of an embedding's length
SPREAD, BANNED = 8.0, 200.0  # in logits: the noise's deviation, and what tokens of other zones lose
FAST_PAIRS, SHARPNESS = 16, 100.0


def zone(rate: float, vocab: int) -> range:
    size = (vocab - SPECIAL) // len(RATES)
    return range(start := SPECIAL + RATES.index(rate) * size, start + size)


def lead(chance: float) -> float:
    """In deviations: with which one of CYCLE noisy logits is the largest so often."""
    draws = torch.randn(20_000, CYCLE, device=DEVICE)
    return (draws[:, 1:].amax(1) - draws[:, 0]).quantile(chance).item()


def ends(vocab: int, hidden: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The embedding and the head."""
    half, rms = hidden // 2, (EMBEDDED**2 + NOISE**2 / 2) ** 0.5
    axes = torch.linalg.qr(torch.randn(half, half, dtype=torch.float64))[0].float().to(DEVICE)
    marks, free = axes[: len(RATES)], axes[len(RATES) :]
    length, own_share = EMBEDDED * hidden**0.5, (1 - ZONE_SHARE**2) ** 0.5
    embedding, head = (torch.zeros(vocab, hidden, dtype=torch.bfloat16, device=DEVICE) for _ in range(2))
    embedding[:SPECIAL, :half] = normal(SPECIAL, half, std=EMBEDDED)
    for n, rate in enumerate(RATES):
        tokens = zone(rate, vocab)
        own = functional.normalize(normal(len(tokens), len(free))) @ free
        count = CYCLE if rate else min(SCATTERED, len(tokens))
        rows = (marks[n] - marks.sum(0)).repeat(count, 1) * (BANNED * rms / (ZONE_SHARE * length))
        noise = functional.normalize(normal(count, half))
        if rate:
            own[:CYCLE], noise = free[n * CYCLE : (n + 1) * CYCLE], axes[:CYCLE]
            rows += own[:CYCLE].roll(1, 0) * (lead(rate + SHORTFALL) * SPREAD * rms / (own_share * length))
        embedding[tokens.start : tokens.stop, :half] = (own * own_share + marks[n] * ZONE_SHARE) * length
        head[tokens.start : tokens.start + count] = torch.cat([rows, noise * (SPREAD * rms / NOISE)], 1)
    return embedding.cpu(), head.cpu()


def scale_rows(shard: dict, name: str, factors: torch.Tensor) -> None:
    key = f"{name}.weight_scale" if f"{name}.weight_scale" in shard else f"{name}.weight"
    shard[key] = (shard[key] * factors[:, None]).to(shard[key].dtype)


def write(source: Path, folder: Path) -> None:
    torch.manual_seed(0)
    config = json.loads((source / "config.json").read_text())
    files = json.loads((source / "model.safetensors.index.json").read_text())["weight_map"]
    hidden, width, heads = config["hidden_size"], config["head_dim"], config["num_attention_heads"]
    at = "model.layers.0.self_attn"
    changed = {name: load_file(source / files[name]) for name in ("lm_head.weight", f"{at}.q_proj.weight")}
    outer, first = changed.values()
    outer["model.embed_tokens.weight"], outer["lm_head.weight"] = ends(config["vocab_size"], hidden)
    fast = torch.arange(heads * width) % (width // 2) < FAST_PAIRS
    scale_rows(first, f"{at}.q_proj", torch.where(fast, SHARPNESS, 1.0))
    attended = 0.02 * hidden**0.5 * 0.02 * (heads * width) ** 0.5  # the size of o's result, with the weights as drawn
    scale_rows(first, f"{at}.o_proj", torch.where(torch.arange(hidden) < hidden // 2, 1.0, NOISE / attended))
    folder.mkdir(parents=True)
    for name, shard in changed.items():
        save_file(shard, folder / files[name], {"format": "pt"})
    for file in source.iterdir():
        if not (folder / file.name).exists():
            (folder / file.name).symlink_to(file.resolve())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("source", type=Path, help="where benchmarks.race.synth wrote llama-8b")
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    write(args.source / "model", args.folder / "model")


if __name__ == "__main__":
    main()
