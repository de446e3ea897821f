"""These algorithms take fewer multiplications than a contraction's definition does."""
