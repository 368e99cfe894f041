"""The steps that --speculate saves on three jobs, through a real server on the CPU.

python -m benchmarks.speculation FOLDER [--speculate 8] [--job NAME] [--plot docs/speculation.png]

For each job, an adapter for SmolLM2-360M is trained as the demo's are, and answers 200 other questions, 50 at a time.
Then it is asked the unseen ones, greedily and one at a time, and the server's steps are counted.
FOLDER keeps the adapters and the replies. Remove a job's JSON file from it to run its servers again.
It fails unless the replies are the same with the flag and without, and two jobs take at most half the steps.
"""

import argparse
import json
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from benchmarks.speculation.jobs import JOBS, UNSEEN, chat, turns
from benchmarks.speculation.plot import draw
from benchmarks.speculation.replay import MAX_NEW_TOKENS, Replay
from loramux.app.cli.demo_training import train_on
from loramux.base_model.loader.download import fetch_model
from tests.support.server.serving import scrape, serve

MODEL, STOP_IDS = "HuggingFaceTB/SmolLM2-360M-Instruct", [2]
TRAINED, SERVED, AT_ONCE = 400, 200, 50  # the trainer draws 96 times from the first
CURVE = 0, 2, 5, 10, 25, 50, 100, 150, SERVED
SIZES = "--kv-memory", "1GiB", "--max-context", 512, "--max-step-tokens", 512, "--max-queue-wait", "inf"
COUNTED = "steps", "guessed_tokens", "accepted_tokens"


def ask(server, job, questions, at_once):
    """The ids of each prompt and its reply."""

    def turn(question):
        messages = chat(job, question)
        prompt = server.http.post("/tokenize", json={"messages": messages}).raise_for_status().json()["tokens"]
        reply = server.generate(adapter_id=job, messages=messages, max_new_tokens=MAX_NEW_TOKENS, temperature=0)
        return prompt, reply["output_ids"]

    server.http.timeout = None
    with ThreadPoolExecutor(at_once) as pool:
        return list(pool.map(turn, questions))


def measure(job, adapter, speculate):
    model, made = fetch_model(MODEL), turns(job, TRAINED + SERVED)
    if not adapter.exists():
        train_on(MODEL, model, [(chat(job, question), answer) for question, answer in made[:TRAINED]], adapter)
    start = partial(serve, model, *SIZES, "--adapter-root", adapter, "--adapter", f"{job}={adapter}", "--speculate")
    with start(speculate) as server:
        served = ask(server, job, [question for question, _ in made[TRAINED:]], AT_ONCE)
        before, unseen, after = scrape(server), ask(server, job, UNSEEN[job], 1), scrape(server)
    with start(0) as server:
        plain = ask(server, job, UNSEEN[job], AT_ONCE)
    counts = {name: int(after(f"loramux_{name}_total") - before(f"loramux_{name}_total")) for name in COUNTED}
    return counts | {"served": served, "unseen": unseen, "plain": plain}


def summarize(run, speculate):
    """The server's counts, and the steps that its replies take in a replay with other memories."""
    unseen = run["unseen"]

    def replayed(asked, served):
        replay = Replay(speculate, STOP_IDS)
        replay.learn(run["served"][:served])
        return sum(replay.steps(asked))

    return {name: run[name] for name in COUNTED} | {
        "tokens": sum(len(reply) for _, reply in unseen),
        "same_text": unseen == run["plain"],
        "cut_short": sum(reply[-1] not in STOP_IDS for _, reply in unseen),  # one that loops is too easy to guess
        "distinct_replies": len({tuple(reply) for _, reply in unseen}),
        "replies_served_before": sum(reply in [old for _, old in run["served"]] for _, reply in unseen),
        "replayed_steps": replayed(unseen, SERVED),
        "own_text_steps": sum(Replay(speculate, STOP_IDS, remembers=False).steps(unseen)),
        "steps_after": {served: sum(replayed([turn], served) for turn in unseen) for served in CURVE},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=lambda text: Path(text).resolve())
    parser.add_argument("--speculate", type=int, default=8)
    parser.add_argument("--job", choices=JOBS, help="only this one")
    parser.add_argument("--plot", type=Path)
    args, figures = parser.parse_args(), {}
    for job in [args.job] if args.job else JOBS:
        if not (kept := args.folder / f"{job}-{args.speculate}.json").exists():
            kept.write_text(json.dumps(measure(job, args.folder / job, args.speculate)))
        figures[job] = summarize(json.loads(kept.read_text()), args.speculate)
        print(json.dumps({"job": job} | figures[job]), flush=True)
    if args.plot:
        draw(figures, args.plot)
    if not all(each["same_text"] for each in figures.values()):
        raise SystemExit("The replies differ.")
    if not args.job and sum(2 * each["steps"] <= each["tokens"] for each in figures.values()) < 2:
        raise SystemExit("Fewer than two jobs took at most half the steps.")


if __name__ == "__main__":
    main()
