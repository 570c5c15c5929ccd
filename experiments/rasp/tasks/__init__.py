"""Read a task from a user's Python file."""
