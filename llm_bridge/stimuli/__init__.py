"""Labelled texts: what one is, and how a user's table is read and audited."""
