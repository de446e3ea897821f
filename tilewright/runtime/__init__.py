"""Opens and runs a built model. Needs only NumPy and llvmlite."""
