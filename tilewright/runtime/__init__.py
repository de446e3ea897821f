"""Opens and runs a built model, with only NumPy and llvmlite."""
