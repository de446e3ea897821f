"""These modules find whole builds in the cache. They import the compiler only after a miss."""
