"""What a command works on: a task, its settings and its stages' keys."""
