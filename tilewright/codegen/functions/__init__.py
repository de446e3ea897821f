"""These modules write the elementary functions in arithmetic that vectorises.

Each function serves float32 and float64 alike. It is within 2 units in the last place, with or
without fused multiply-adds, and treats denormals, zeros, infinities and NaN as the C library does.
"""
