"""Schedules as data, the rules that open a space of them, and their lowering to loops."""
