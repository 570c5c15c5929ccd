"""Directions in other tools' files: reading them, and writing ours."""
