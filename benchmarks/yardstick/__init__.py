"""Compares search strategies on recorded tables, where a trial costs nothing."""
