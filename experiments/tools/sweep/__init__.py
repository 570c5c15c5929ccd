"""Run a grid of commands, on this machine or on Slurm, and gather their results."""
