"""Parses config files and dimensions, and resolves them into settings."""
