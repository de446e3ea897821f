"""Holds what every layer uses: element types, files, units, targets and worker processes."""
