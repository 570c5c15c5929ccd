"""How `jax_rasp.probe` fits its probes: their coordinates, their loss, and two solvers."""
