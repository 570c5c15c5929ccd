"""The analyses that need only saved activations."""
