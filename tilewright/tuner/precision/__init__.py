"""Chooses each layer's precision: the fastest plan within an error that the user states."""
