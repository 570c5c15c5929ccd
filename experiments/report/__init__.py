"""A report: its page, and the look of its figures."""
