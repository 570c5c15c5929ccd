"""Compare what `ask` found in several models, on one table."""
