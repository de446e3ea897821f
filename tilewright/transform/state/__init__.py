"""These passes keep a model's state where it lies: its caches, its batch and its beams."""
