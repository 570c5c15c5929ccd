"""A study's folder: its stages, its files, and when they are reused."""
