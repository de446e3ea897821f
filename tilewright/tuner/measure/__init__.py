"""Checks and times schedules, alone and inside their model."""
