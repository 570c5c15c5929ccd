"""Probe, erase and swap a variable in any model, and judge the result against controls."""
