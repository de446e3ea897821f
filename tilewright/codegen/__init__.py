"""Code generation turns loops into LLVM: kernels, the thread pool and the model's entry point."""
