"""RASP-L: its primitives, its library, and how a program is run."""
