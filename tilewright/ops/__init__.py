"""Each operator is defined here once, as a function from tensors to tensor expressions.

Calling an operator on graph values gives a `Call`. Its `define` gives the expression itself.
"""
