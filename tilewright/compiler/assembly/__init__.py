"""These modules compile a model's kernels, and put them together with its weights."""
