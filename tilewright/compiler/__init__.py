"""Turns a module and the best knobs into a built model."""
