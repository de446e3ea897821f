"""Measures built models: against other runtimes, and kernel by kernel."""
