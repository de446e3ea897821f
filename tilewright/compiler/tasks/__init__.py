"""These modules cut a model into tasks, name them, and find their records."""
