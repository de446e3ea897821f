"""The search for the best knobs: budget, Optuna studies and measuring workers."""
