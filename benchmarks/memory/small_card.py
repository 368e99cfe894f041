"""Hold all of the GPU but so many GiB, start a server in those, and send it the heaviest valid requests.

    python -m benchmarks.memory.small_card 15 DIR/model --adapters DIR/adapters --race eight distinct

DIR is that of `benchmarks.race.synth llama-8b`. The server has default flags, and any that this command does not know.
Its log goes to the standard error. The exit status is 1 if it did not start, or if any request failed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import torch

from benchmarks.memory import heaviest
from benchmarks.race import race
from benchmarks.race.shapes import SHAPES

KEY = "race"


def await_ready(server: subprocess.Popen, url: str) -> None:
    while server.poll() is None:
        try:
            if httpx.get(f"{url}/ready", timeout=None).is_success:
                return
        except httpx.TransportError:
            pass
        time.sleep(0.2)
    raise SystemExit("The server did not start.")


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("gib", type=float, help="what the server finds free, before its CUDA context")
    parser.add_argument("model")
    parser.add_argument("--adapters", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--race", nargs="+", choices=race.WORKLOADS, metavar="WORKLOAD", help="to run afterwards")
    parser.add_argument("--port", type=int, default=30000)
    args, flags = parser.parse_known_args()
    heaviest.write_adapters(SHAPES["llama-8b"], args.adapters)
    torch.cuda.empty_cache()
    held = torch.empty(max(torch.cuda.mem_get_info()[0] - int(args.gib * 2**30), 0), dtype=torch.uint8, device="cuda")
    print(json.dumps({"held_mib": len(held) >> 20, "free_mib": torch.cuda.mem_get_info()[0] >> 20}), flush=True)
    url = f"http://127.0.0.1:{args.port}"
    with tempfile.TemporaryDirectory() as store:
        own = ["--port", str(args.port), "--admin-key", KEY, "--adapter-root", str(args.adapters), "--store", store]
        command = [sys.executable, "-m", "loramux", "serve", args.model, *own, "--log-requests", "none", *flags]
        with subprocess.Popen(command, stdout=sys.stderr) as server:
            try:
                await_ready(server, url)
                served = heaviest.send(url, KEY, args.adapters)
                raced = not (args.race and race.main(["--url", url, "--adapters", str(args.adapters), *args.race]))
            finally:
                server.terminate()
    return 0 if served and raced else 1


if __name__ == "__main__":
    raise SystemExit(main())
