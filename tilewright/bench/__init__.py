"""Times kernels and built models: against one another, other runtimes, and the peaks."""
