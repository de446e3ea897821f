"""These passes keep narrow numbers narrow, and give layers their precision."""
