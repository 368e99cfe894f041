"""`loramux batch` on a large file, against a real server on a tiny model, with SIGKILL for each side on the way.

    python -m benchmarks.batch_scale [--lines 100000] [--adapters 1000]

It fails if a result is lost, repeated or misplaced, and prints each process's memory in each tenth of the work.
"""

import argparse
import json
import tempfile
from pathlib import Path

from tests.support.models.tiny import make_model
from tests.support.server.batch_files import survive_kills


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--lines", type=int, default=100_000)
    parser.add_argument("--adapters", type=int, default=1000)
    parser.add_argument("--concurrency", type=int, default=512)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model = make_model(Path(folder, "model"), num_hidden_layers=1)
        print(json.dumps(vars(args) | survive_kills(model, Path(folder), args.lines, args.adapters, args.concurrency)))


if __name__ == "__main__":
    main()
