"""Judges ways to search on recorded tables, where a trial costs nothing."""
