"""Steer a model along a subspace that a study found, and measure what that does."""
