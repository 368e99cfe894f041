"""The load generator under `loramux bench` and the benchmarks."""
