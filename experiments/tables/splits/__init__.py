"""Which rows of a table stay together, and how they are dealt into the splits."""
