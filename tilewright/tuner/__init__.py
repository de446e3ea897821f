"""Searches for the best knobs within a budget, with Optuna studies and measuring workers."""
