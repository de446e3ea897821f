"""These rules schedule a kernel for a CPU."""
