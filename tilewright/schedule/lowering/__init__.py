"""Lowering turns a schedule into loops over flat buffers."""
