"""A night's work on many models: tune, check, compare with the last build, and publish."""
