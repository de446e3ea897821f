"""The commands: arguments, progress and tables. No logic."""
