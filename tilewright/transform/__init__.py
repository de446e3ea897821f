"""Passes from `IRModule` to `IRModule`, one to a file. `pipeline` lists them in order."""
