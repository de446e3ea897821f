"""Benchmarks. They need the `bench` extra, and a machine with nothing else to do."""
