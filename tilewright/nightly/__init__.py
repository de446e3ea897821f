"""Tunes many models, checks each build, compares it with the last, and publishes it."""
