"""The engine process: scheduler, KV pages, step runner, graphs and sampler."""
