"""The study of a user's table: its question, method, stages and report."""
