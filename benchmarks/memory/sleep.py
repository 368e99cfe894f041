"""Put a running server to sleep and wake it, and print a JSON line for each time.

    python -m benchmarks.memory.sleep --url http://127.0.0.1:30000

The memory is all that is in use on GPU 0, so the server should have the card alone. Only a server's first sleep
page-locks host memory. The exit status is 1 if a reply after waking differs from the one before.
"""

import argparse
import json
import subprocess
import time

import httpx

QUESTION = {"input_ids": list(range(2, 200)), "max_new_tokens": 16, "temperature": 0, "logprobs": True}


def used_mib() -> int:
    query = ["nvidia-smi", "--id=0", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return int(subprocess.check_output(query))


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
        awake, (_, sleep), asleep = used_mib(), timed("/sleep"), used_mib()
        (_, wake), (after, reply) = timed("/wake_up"), ask()
        figures = {"awake_mib": awake, "asleep_mib": asleep, "freed": round(1 - asleep / awake, 3)}
        figures |= {"sleep_s": sleep, "wake_s": wake, "first_reply_s": reply, "same_reply": after == before}
        print(json.dumps(figures), flush=True)
        status |= after != before
    return status


if __name__ == "__main__":
    raise SystemExit(main())
