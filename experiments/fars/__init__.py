"""The studies of Yuan and Su, "Beyond Language: Format-Agnostic Reasoning Subspaces"."""
