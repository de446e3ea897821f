"""These passes rewrite the graph of operators, before it has kernels."""
