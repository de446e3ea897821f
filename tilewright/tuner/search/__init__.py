"""Proposes the schedules to try."""
