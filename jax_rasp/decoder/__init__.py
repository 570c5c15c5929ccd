"""The small transformer that is trained on a task, and then read and edited."""
