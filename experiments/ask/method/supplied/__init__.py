"""What the test of use asks of a supplied subspace, beyond what it asks of the label's own."""
