"""Loops to LLVM: kernels, vector math, the thread pool and the model's entry point."""
