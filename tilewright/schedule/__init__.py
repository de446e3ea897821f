"""This package has schedules as data, the rules that make them, and their lowering to loops."""
