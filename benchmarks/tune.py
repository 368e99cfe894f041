"""Write the tuning tables in kernels/tables, on a GPU: python -m benchmarks.tune adapters|products.

Candidates are compiled by one process a core, then timed in CUDA graphs over weights that are not in the cache.
"""

import argparse
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor

import msgspec

from benchmarks import tune_adapters, tune_products
from benchmarks.rig import LLAMA_8B, Shape, Timer
from loramux.kernels.tuning import TABLES

TUNERS = {"adapters": tune_adapters, "products": tune_products}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=TUNERS)
    parser.add_argument("--shape", nargs=5, type=int, default=LLAMA_8B, metavar=Shape._fields)
    args = parser.parse_args()
    tuner, shape = TUNERS[args.table], Shape(*args.shape)
    candidates, workers = tuner.candidates(shape), min(len(os.sched_getaffinity(0)), 14)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        shares = pool.map(tuner.compile_all, [shape] * workers, [candidates[n::workers] for n in range(workers)])
        fitting = [candidate for share in shares for candidate in share]
    print(f"{len(fitting)} of {len(candidates)} candidates fit the card")
    entries = tuner.tune(shape, fitting, Timer())
    lines = ",\n".join(msgspec.json.encode(entry).decode() for entry in entries)
    (TABLES / f"{args.table}.json").write_text(f"[\n{lines}\n]\n")


if __name__ == "__main__":
    main()
