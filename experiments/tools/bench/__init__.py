"""Benchmarks: our code and its peers, in one run and on the same work."""
