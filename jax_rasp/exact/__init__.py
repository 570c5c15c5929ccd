"""Integer arithmetic that never wraps: it is exact, or it is refused."""
