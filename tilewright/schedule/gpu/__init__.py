"""Rules for NVIDIA GPUs. A kernel becomes a few launches, each over a grid of blocks."""
