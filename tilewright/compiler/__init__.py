"""From an optimised module and the best knobs to a built model."""
