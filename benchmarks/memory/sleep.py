"""Put a running server to sleep and wake it, and print a JSON line for each time.

    python -m benchmarks.memory.sleep --url http://127.0.0.1:30000

The memory is that of the process on GPU 0 that frees the most, or the whole card's where nvidia-smi lists no process.
Only a server's first sleep page-locks host memory. The exit status is 1 if a reply after waking differs.
"""

import argparse
import json
import subprocess
import time

import httpx

QUESTION = {"input_ids": list(range(2, 200)), "max_new_tokens": 16, "temperature": 0, "logprobs": True}


def used_mib() -> dict[str, int]:
    """By process, or else for the card."""

    def query(fields: str) -> dict[str, int]:
        lines = subprocess.check_output(["nvidia-smi", "--id=0", fields, "--format=csv,noheader,nounits"], text=True)
        return {name: int(mib) for name, mib in (line.split(", ") for line in lines.splitlines()) if mib.isdigit()}

    return query("--query-compute-apps=pid,used_memory") or query("--query-gpu=index,memory.used")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--url", default="http://127.0.0.1:30000")
    parser.add_argument("--key", default="race")
    parser.add_argument("--adapter", help="the id of one that the server has, for the replies")
    parser.add_argument("--times", type=int, default=2)
    args = parser.parse_args()
    http = httpx.Client(base_url=args.url, headers={"Authorization": f"Bearer {args.key}"}, timeout=None)

    def timed(path: str, body: dict | None = None) -> tuple[dict, float]:
        started = time.perf_counter()
        if not (reply := http.post(path, json=body)).is_success:
            raise SystemExit(f"{path}: {reply.text}")
        return reply.json(), round(time.perf_counter() - started, 2)

    def ask() -> tuple[tuple[list[int], list[float]], float]:
        reply, seconds = timed("/generate", QUESTION | {"adapter_id": args.adapter, "cache_salt": str(time.time())})
        return (reply["output_ids"], reply["output_logprobs"]), seconds

    (before, _), status = ask(), 0
    for _ in range(args.times):
        earlier, (_, sleep), later = used_mib(), timed("/sleep"), used_mib()
        (_, wake), (after, reply) = timed("/wake_up"), ask()
        pairs = [(earlier[name], later[name]) for name in earlier.keys() & later.keys()]
        awake, asleep = max(pairs, key=lambda pair: pair[0] - pair[1])
        figures = {"awake_mib": awake, "asleep_mib": asleep, "freed": round(1 - asleep / awake, 3)}
        figures |= {"sleep_s": sleep, "wake_s": wake, "first_reply_s": reply, "same_reply": after == before}
        print(json.dumps(figures), flush=True)
        status |= after != before
    return status


if __name__ == "__main__":
    raise SystemExit(main())
