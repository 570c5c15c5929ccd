"""The commands that are no study: they start from finished runs, or test subspan itself."""
