"""What a study needs of the machine and leaves for it: memory, weights, and a subspace to use."""
