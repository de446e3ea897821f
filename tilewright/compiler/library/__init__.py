"""These modules write a built model as a C library."""
