"""These rules turn a kernel into a few launches on an NVIDIA GPU, each over a grid of blocks."""
