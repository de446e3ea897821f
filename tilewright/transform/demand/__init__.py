"""These passes find what the outputs need, and leave the rest uncomputed."""
