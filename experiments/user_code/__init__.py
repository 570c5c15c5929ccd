"""Run a user's Python file: a task, or a program for `ask`."""
