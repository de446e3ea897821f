"""These modules decide which device holds each value."""
