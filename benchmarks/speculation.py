"""The steps that --speculate saves on an editing task, through a real server on the CPU.

python -m benchmarks.speculation [--speculate 8] [--adapter FOLDER]

An adapter for SmolLM2 is trained as the demo's are, to take the names out of a note. FOLDER keeps it for the next run.
The notes that are asked have sentences and names that it was not trained on. They are sent one at a time, greedily.
It fails unless the replies are the same with the flag and without, in at most half the steps.
"""

import argparse
import json
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

from loramux.app.cli.demo import MODEL
from loramux.app.cli.demo_training import train_on
from loramux.base_model.loader.download import fetch_model
from tests.support.server.serving import scrape, serve

COUNTED = "steps", "generated_tokens", "guessed_tokens", "accepted_tokens"
TRAINED = [
    "{} called about a late parcel on Monday.",
    "The invoice was sent to {} last week.",
    "We asked {} to restart the router.",
    "{} wants a refund for the blue chair.",
    "A new key was left for {} at the desk.",
    "The meeting with {} moved to noon.",
    "The printer on the third floor is out of ink.",
    "Two boxes arrived wet and were sent back.",
    "{} forgot the password again.",
    "Nobody has signed the lease yet.",
    "The repair will cost about ninety dollars.",
    "Please thank {} for the quick reply.",
]
ASKED = [
    "Yesterday {} reported a leak under the kitchen sink.",
    "The plumber could not come before the end of the month.",
    "According to {}, the heating has been noisy since October.",
    "All visitors must wear a badge inside the warehouse.",
    "The spare parts that {} ordered are still held at customs.",
    "{} will cover the night shift during the holidays.",
    "Our supplier has raised the price of copper wire by a tenth.",
    "The van needs new tires before the next long trip.",
    "A customer praised {} for finding the lost suitcase.",
    "The budget for next spring is still under review.",
]
TRAINED_NAMES = ["Anna", "Tom Baker", "Priya", "Luis Ortega", "Mei", "John Smith", "Fatima", "Olga Petrov"]
ASKED_NAMES = ["Sarah Klein", "David", "Maria Rossi", "Ahmed", "Peter Novak", "Emma"]


def notes(sentences, names, count):
    """Questions, and the answers that they should get."""
    rng, turns = random.Random(0), []
    for _ in range(count):
        chosen = rng.sample(sentences, 3)
        note = " ".join(sentence.format(rng.choice(names)) for sentence in chosen)
        turns.append((f"Redact: {note}", " ".join(sentence.format("[NAME]") for sentence in chosen)))
    return turns


def measure(model, adapter, speculate, turns):
    """Each reply's tokens, and the steps of those that are as wanted: a reply that loops is too easy to guess."""
    flags = "--speculate", speculate, "--adapter-root", adapter, "--adapter", f"redact={adapter}"
    ids, totals = [], {"all": Counter(), "as_wanted": Counter()}
    with serve(model, *flags) as server:
        for question, answer in turns:
            before, started, messages = scrape(server), time.perf_counter(), [{"role": "user", "content": question}]
            reply = server.generate(adapter_id="redact", messages=messages, max_new_tokens=64)
            figures, after = {"replies": 1, "ms": round(1e3 * (time.perf_counter() - started))}, scrape(server)
            figures |= {name: int(after(f"loramux_{name}_total") - before(f"loramux_{name}_total")) for name in COUNTED}
            for kind in list(totals)[: 1 + (reply["text"] == answer)]:
                totals[kind].update(figures)
            ids.append(reply["output_ids"])
    print(json.dumps({"speculate": speculate} | totals), flush=True)
    return ids, totals["as_wanted"]["steps"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--speculate", type=int, default=8)
    parser.add_argument("--adapter", type=lambda text: Path(text).resolve())
    args = parser.parse_args()
    model, turns = fetch_model(MODEL), notes(ASKED, ASKED_NAMES, count=8)
    with tempfile.TemporaryDirectory() as folder:
        adapter = args.adapter or Path(folder, "redact")
        if not adapter.exists():
            train_on(model, notes(TRAINED, TRAINED_NAMES, count=200), adapter)
        (expected, plain_steps), (found, steps) = (measure(model, adapter, n, turns) for n in (0, args.speculate))
    if found != expected:
        raise SystemExit("The replies differ.")
    if not 0 < 2 * steps <= plain_steps:
        raise SystemExit(f"The replies that are as wanted took {steps} steps, against {plain_steps}.")


if __name__ == "__main__":
    main()
