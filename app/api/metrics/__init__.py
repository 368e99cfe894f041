"""Probes, /status and Prometheus metrics."""
