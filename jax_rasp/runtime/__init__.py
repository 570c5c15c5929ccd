"""Devices, hosts, the compiler's options, and an optimiser for many problems at once."""
